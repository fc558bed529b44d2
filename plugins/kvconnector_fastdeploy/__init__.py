"""The FastDeploy plugin, which puts kvconnector in the place of the Mooncake and AttentionStore backends."""

from kvconnector_fastdeploy.hook import register

__all__ = ["register"]
