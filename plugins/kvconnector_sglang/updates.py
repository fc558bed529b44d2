"""Detects that SGLang has updated its weights, which it does not report to a storage backend."""

import functools
from dataclasses import dataclass
from typing import Any

from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.runtime_context import get_context, get_serving

import kvconnector as kvc
from kvconnector.settings import Settings
from kvconnector_sglang.identity import Served

# These calls each carry one part of an update that spans several calls, which SGLang calls a session.
_BUCKETS = ("update_weights_from_distributed", "update_weights_from_tensor")


@dataclass(frozen=True, eq=False)
class _Update:
    in_memory: bool  # also after a failed update: in both cases no files hold these weights
    used_versions: frozenset[str | None] = frozenset()  # the weight versions that earlier weights have used


def _overrides(field: str) -> int:
    return sum(field in fields for _, fields in get_context().overrides_log())


class _Updates:
    """Tracks the latest weight update in this process.

    It wraps two methods of SGLang's updater: the check before every kind of update, and the call after a successful
    one.
    """

    def __init__(self) -> None:
        # The backend may be attached to a running server. A changed version is then the only trace of an earlier
        # update.
        self.latest = _Update(_overrides("weight_version") > 0)
        self._if_successful = self.latest
        self._updater: Any = None
        check = SchedulerWeightUpdaterManager._weight_update_error
        record = SchedulerWeightUpdaterManager.record_weight_version_after_update

        @functools.wraps(check)
        def check_and_notice(updater: Any, op: str, *more: Any, **named: Any) -> Any:
            if not (error := check(updater, op, *more, **named)):
                self._updater = updater
                self.latest = _Update(True, self._if_successful.used_versions | {get_serving().weight_version})
                if op not in _BUCKETS:
                    self._if_successful = _Update(op != "update_weights_from_disk", self.latest.used_versions)
            return error

        @functools.wraps(record)
        def record_and_notice(updater: Any, weight_version: str | None) -> None:
            self._updater = updater
            self.latest = _Update(self._if_successful.in_memory or self.in_session(), self._if_successful.used_versions)
            record(updater, weight_version)

        SchedulerWeightUpdaterManager._weight_update_error = check_and_notice
        SchedulerWeightUpdaterManager.record_weight_version_after_update = record_and_notice

    def in_session(self) -> bool:
        """Return whether an update that spans several calls is under way."""
        return self._updater is not None and self._updater._session is not None


_updates = functools.cache(_Updates)


@dataclass(frozen=True)
class Weights:
    """The identity of the weights at one moment, which can tell whether they have been updated since."""

    model: kvc.ModelIdentity
    served: Served
    _update: _Update
    _version: str | None

    @classmethod
    def now(cls, earlier: "Weights | None" = None) -> "Weights":
        """Identify the weights in use, which replace `earlier` if that is given.

        Raises `ConfigError` if no files hold them and no version tells them from other weights.
        """
        update, version = _updates().latest, get_serving().weight_version
        if update.in_memory and (version in update.used_versions or Settings.load().weights_version is None):
            raise kvc.ConfigError(
                "weights cannot be fingerprinted after an update in memory or one that failed: give each update a "
                "weight_version of its own, and set KVC_WEIGHTS_VERSION to a name that no other training run has"
            )
        name = version if update.in_memory or _overrides("weight_version") else None
        served = earlier.served.updated(_overrides("model_path") > 0) if earlier else Served.at_launch()
        return cls(served.identity(name), served, update, version)

    def are_current(self) -> bool:
        """Return whether these are still the weights in use, and no update is under way."""
        updates = _updates()
        unchanged = updates.latest is self._update and get_serving().weight_version == self._version
        return unchanged and not updates.in_session()
