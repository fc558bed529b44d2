from tests.attentionstore.fixtures import sdk

__all__ = ["sdk"]
