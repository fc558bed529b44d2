"""Opens the scheduler's connector once every worker has described its shard."""

from __future__ import annotations

import json
import socket
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from vllm.logger import init_logger

import kvconnector as kvc
from kvconnector.backend import printable
from kvconnector.engine import RequestTrace
from kvconnector.settings import Settings
from kvconnector_vllm.common.extra_config import UNTRACED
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
        self._served: kvc.ModelIdentity | None = None  # since the weights last changed
        self.trace = RequestTrace(self.settings)
        self._opening: Future[kvc.Connector] | None = None
        self._connector: kvc.Connector | None = None
        self._without_windows: kvc.Connector | None = None
        self.is_suspended = False
        """Whether it is unknown which keys fit the weights, so that nothing may be looked up or saved."""

    @property
    def awaits_workers(self) -> bool:
        return self._opening is None

    @property
    def will_open_soon(self) -> bool:
        """Whether to wait while `connector` is None. Not during the weights' digest, which can take minutes."""
        return not self.awaits_digest and (self.is_opening or self.is_suspended)

    @property
    def awaits_digest(self) -> bool:
        return self._opening is None and not all(shard.is_final for shard in self._shards.values())

    @property
    def is_opening(self) -> bool:
        return self._opening is None or not self._opening.done()

    @property
    def connector(self) -> kvc.Connector | None:
        """The connector, or None if it is not open yet, could not be opened, or is suspended."""
        if self._connector is None and self._opening and self._opening.done():
            if error := self._opening.exception():
                logger.error_once("kvconnector's scheduler cannot look anything up: %s", printable(error))
            else:
                self._connector = self._opening.result()
        return None if self.is_suspended else self._connector

    @property
    def checksums(self) -> list[str | None]:
        """Of each worker's weights, when the engine started."""
        return [shard.checksum for shard in self._shards.values()]

    def record(self, prefix: kvc.Prefix, seconds_ago: float) -> None:
        """Add a request that has ended to the trace."""
        if model := self._served or self._model:
            self.trace.add(model, prefix, seconds_ago)

    def without_windows(self) -> kvc.Connector:
        """Return a view of `connector` that asks only the cache groups that have no window."""
        assert self._connector is not None
        if self._without_windows is None:
            layouts = (layout for shard in self._shards.values() for layout in shard.layouts)
            self._without_windows = self._connector.with_cache([each for each in layouts if each.window is None])
        return self._without_windows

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

    def resume(self, version: str | None) -> kvc.ModelIdentity | None:
        """Go on under the weights' `version`, or None for the first weights. Returns the workers' new identity."""
        self.is_suspended, self._without_windows = False, None
        if (model := self._model) is not None and version is not None:
            model = kvc.ModelIdentity(json.dumps([model.weights, version]), model.config, model.name)
        if model is not None and self.connector:
            self.connector.switch_model(model)
        self._served = model
        return model

    def close(self) -> None:
        """Close the connector. One that is still opening is not waited for, and is closed as soon as it is open."""
        self.trace.close(_CLOSE_SECONDS)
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
        layouts = [layout for shard in shards for layout in shard.layouts]
        return kvc.connect(self._model, layouts, **{**self._overrides, **UNTRACED})

    def _check_hosts(self) -> None:
        hosts = {shard.host for shard in self._shards.values()}
        if self.settings.backend == "local" and hosts - {socket.gethostname()}:
            refuse(
                "the local backend alone with workers on other nodes",
                "add a shared tier, as in KVC_BACKEND=local,mooncake",
            )
