"""Notices that SGLang has changed its weights, of which it tells a storage backend nothing."""

import functools
from dataclasses import dataclass
from typing import Any

from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.runtime_context import get_context, get_serving

import kvconnector as kvc
from kvconnector.settings import Settings
from kvconnector_sglang.identity import served_model


@dataclass(frozen=True, eq=False)
class _Update:
    disk_loads: int  # how many there had been by its end
    in_memory: bool = False
    name: str | None = None


def _overrides(field: str) -> int:
    return sum(field in fields for _, fields in get_context().overrides_log())


class _Updates:
    """Wraps the one method that SGLang calls after every kind of update, whether or not it has a name."""

    def __init__(self) -> None:
        # The backend may be attached to a running server, where a changed version is all that an update has left.
        renamed = _overrides("weight_version") > 0
        self.latest = _Update(_overrides("model_path"), renamed, get_serving().weight_version if renamed else None)
        record = SchedulerWeightUpdaterManager.record_weight_version_after_update

        @functools.wraps(record)
        def record_and_notice(updater: Any, weight_version: str | None) -> None:
            disk_loads = _overrides("model_path")
            self.latest = _Update(disk_loads, disk_loads == self.latest.disk_loads, weight_version)
            record(updater, weight_version)

        SchedulerWeightUpdaterManager.record_weight_version_after_update = record_and_notice


_updates = functools.cache(_Updates)


@dataclass(frozen=True)
class Weights:
    """The weights as they were at one moment."""

    model: kvc.ModelIdentity
    _update: _Update
    _version: str | None

    @classmethod
    def now(cls) -> "Weights":
        """Identify the weights in use. Raises `ConfigError` if nothing tells them from others."""
        update, version = _updates().latest, get_serving().weight_version
        named = update.name is not None or not update.in_memory
        if not named or (update.in_memory and Settings.load().weights_version is None):
            raise kvc.ConfigError(
                "weights updated in memory cannot be fingerprinted: give each update a weight_version, "
                "and set KVC_WEIGHTS_VERSION to a name that no other training run has"
            )
        return cls(served_model(version if update.in_memory or _overrides("weight_version") else None), update, version)

    def are_current(self) -> bool:
        """Say whether there has been no update since."""
        return _updates().latest is self._update and get_serving().weight_version == self._version
