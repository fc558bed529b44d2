"""kvconnector in place of FastDeploy's Mooncake and AttentionStore backends."""

from kvconnector_fastdeploy.hook import register
from kvconnector_fastdeploy.keys import KeyStore
from kvconnector_fastdeploy.tokens import TokenStore

__all__ = ["KeyStore", "TokenStore", "register"]
