"""kvconnector in place of FastDeploy's Mooncake and AttentionStore backends."""

from kvconnector_fastdeploy.hook import register

__all__ = ["register"]
