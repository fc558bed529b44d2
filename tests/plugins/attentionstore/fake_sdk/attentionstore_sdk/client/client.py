import enum

from attentionstore_sdk import service


class _AttentionType(enum.Enum):
    MHA = 1


def __getattr__(name):
    if name == "AttentionType" and service.shape() != "plain":
        return _AttentionType
    raise AttributeError(name)
