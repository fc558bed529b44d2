"""The FastDeploy plugin, which puts kvconnector in the place of the Mooncake and AttentionStore backends."""

__all__ = ["register"]


def register() -> None:
    """Install the plugin, if FD_PLUGINS names `kvconnector`. FastDeploy calls this entry point in every process.

    Raises `ConfigError`, which stops the launch, for a configuration that is already known not to work.
    """
    # FastDeploy only logs an error in importing an entry point, and would then serve with its own backend.
    from kvconnector_fastdeploy.hook import install

    install()
