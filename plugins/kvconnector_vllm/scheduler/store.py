"""Opens the scheduler's connector once every worker has described its shard, and tracks the weights' version."""

from __future__ import annotations

import json
import secrets
import socket
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from vllm.logger import init_logger

import kvconnector as kvc
from kvconnector.backend import printable
from kvconnector.settings import Settings
from kvconnector_vllm.common.groups import refuse
from kvconnector_vllm.messages import Shard

logger = init_logger("vllm.kvconnector")

_CLOSE_SECONDS = 1.0


def _close_opened(opening: Future[kvc.Connector]) -> None:
    if not opening.exception():
        opening.result().close(timeout=_CLOSE_SECONDS)


class Store:
    """Owns a lookup-only connector over the layouts of every shard."""

    def __init__(self, workers: int, overrides: Mapping[str, Any]) -> None:
        self.settings = Settings.load(**overrides)
        self._workers, self._overrides = workers, overrides
        self._shards: dict[str, Shard] = {}
        self._model: kvc.ModelIdentity | None = None
        self._opening: Future[kvc.Connector] | None = None
        self._connector: kvc.Connector | None = None
        self._named_version = self.settings.weights_version
        self._new_version: str | None = None

    @property
    def awaits_workers(self) -> bool:
        return self._opening is None

    @property
    def will_open_soon(self) -> bool:
        """Whether to wait while `connector` is None. Not during the weights' digest, which can take minutes."""
        return not self.awaits_digest and (self._is_opening or self._new_version is not None)

    @property
    def awaits_digest(self) -> bool:
        return self._opening is None and not all(shard.is_final for shard in self._shards.values())

    @property
    def _is_opening(self) -> bool:
        return self._opening is None or not self._opening.done()

    @property
    def connector(self) -> kvc.Connector | None:
        """The connector, or None if it is not open yet, could not be opened, or still has the old weights' keys."""
        if self._connector is None and self._opening and self._opening.done():
            if error := self._opening.exception():
                logger.error_once("kvconnector's scheduler cannot look anything up: %s", printable(error))
            else:
                self._connector = self._opening.result()
        return None if self._new_version else self._connector

    def add_shards(self, shards: Sequence[Shard], *, wait: bool = False) -> None:
        """Record some workers' shards, and start opening the connector once all are known.

        With `wait`, this returns only after it has opened, and raises its errors.
        """
        if self._opening is not None:
            return
        self._shards.update((shard.worker, shard) for shard in shards)
        if wait:
            self._check_hosts()
        if len(self._shards) < self._workers or self.awaits_digest:
            return
        opener = ThreadPoolExecutor(1, "kvconnector-open")
        self._opening = opener.submit(self._open)
        opener.shutdown(wait=False)
        if wait:
            self._opening.result()

    def renew_version(self) -> None:
        """Choose the version for updated weights: KVC_WEIGHTS_VERSION if it has changed, or else a random one."""
        try:
            named = Settings.load(**self._overrides).weights_version
        except kvc.ConfigError as error:
            logger.warning("kvconnector could not read the weights' new version: %s", error)
            named = None
        if named is not None and named != self._named_version:
            self._new_version = self._named_version = named
        else:
            self._new_version = secrets.token_hex(16)

    def take_new_model(self) -> kvc.ModelIdentity | None:
        """Switch to the new version, if there is one, and return the new model identity to send to the workers."""
        if self._new_version is None or self._is_opening:
            return None
        first, version, self._new_version = self._model, self._new_version, None
        if first is None:
            return None
        model = kvc.ModelIdentity(json.dumps([first.weights, version]), first.config, first.name)
        if self.connector:
            self.connector.switch_model(model)
        return model

    def close(self) -> None:
        """Close the connector. One that is still opening is not waited for, and is closed as soon as it is open."""
        if self._opening:
            self._opening.add_done_callback(_close_opened)

    def _open(self) -> kvc.Connector:
        shards = list(self._shards.values())
        if problem := next((shard.problem for shard in shards if shard.problem), None):
            raise kvc.ConfigError(problem)
        if len({shard.model for shard in shards}) > 1:
            refuse("workers that loaded different weights or configurations", "give every node the same model files")
        self._check_hosts()
        self._model = shards[0].model
        assert self._model is not None
        return kvc.connect(self._model, [layout for shard in shards for layout in shard.layouts], **self._overrides)

    def _check_hosts(self) -> None:
        hosts = {shard.host for shard in self._shards.values()}
        if self.settings.backend == "local" and hosts - {socket.gethostname()}:
            refuse("the local backend alone with workers on other nodes", "set KVC_BACKEND=local,mooncake")
