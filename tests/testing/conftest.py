from tests.plugins.attentionstore.fixtures import sdk

__all__ = ["sdk"]
