"""Checks the configuration in the server's own process, where an error reaches the console and stops the launch."""

import logging
from pathlib import Path

import kvconnector as kvc
from kvconnector.settings import EnvSettings, Flag, Settings
from kvconnector_fastdeploy.launch import Facts
from kvconnector_fastdeploy.model_config import media_sign
from kvconnector_fastdeploy.server import NO_ROUTING_REPLAY, Server
from kvconnector_fastdeploy.tokens import check_token_store


class _Variables(EnvSettings):
    fd_pd_transfer_via_storage: Flag = False


def warn_of_ignored_settings() -> None:
    if Settings.load().audit:
        logging.getLogger("kvconnector").warning(
            "KVC_AUDIT is ignored, as only vLLM and transformers can audit: unset it"
        )


def check(server: Server) -> None:
    """Raise `ConfigError` if it is clear, before the model is loaded, that kvconnector cannot serve `server`."""
    settings, folder = Settings.load(), Path(server.model).expanduser()
    Facts.load()
    if server.replays_routing:
        raise kvc.ConfigError(NO_ROUTING_REPLAY)
    if (server.has_dynamic_weights or server.loader == "dummy") and settings.weights_version is None:
        flag = "--dynamic-load-weight" if server.has_dynamic_weights else "--load-choices dummy"
        raise kvc.ConfigError(
            f"with {flag} the weights are not those in the model's files, so they cannot be fingerprinted: "
            "set KVC_WEIGHTS_VERSION to a name that no other weights or training run have"
        )
    if server.backend == "attention_store":
        check_token_store(folder)
    elif _Variables.load().fd_pd_transfer_via_storage and (sign := media_sign(folder)):
        raise kvc.ConfigError(
            f"this model is multimodal (it has {sign!r}), and FastDeploy's key for a partial block names no image: "
            "unset FD_PD_TRANSFER_VIA_STORAGE"
        )
