"""Detects that SGLang has changed its weights, which it does not report to a storage backend."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from sglang.srt.managers.scheduler_components import weight_updater
from sglang.srt.runtime_context import get_context, get_exec, get_model, get_serving

import kvconnector as kvc
from kvconnector.settings import Settings
from kvconnector_sglang.checkpoints import Checkpoint
from kvconnector_sglang.identity import Served

# These calls each carry one part of an update that spans several calls, which SGLang calls a session.
_BUCKETS = ("update_weights_from_distributed", "update_weights_from_tensor")


class UnnamedWeightsError(kvc.ConfigError):
    """No files hold the weights in use, and no version tells them from other weights."""


@dataclass(frozen=True, eq=False)
class _Update:
    in_memory: bool  # also after a failed or partial update: in each case no files hold these weights
    used_versions: frozenset[str | None] = frozenset()  # the weight versions that earlier weights have used
    reloaded: kvc.ModelIdentity | None = None  # what the last update from disk has loaded
    unreadable: str | None = None  # why this update's files could not be identified


class State(NamedTuple):
    """Stands for the weights at one moment. Two states are equal only if the weights are."""

    update: _Update
    version: str | None
    in_session: bool


def _overrides(field: str) -> int:
    return sum(field in fields for _, fields in get_context().overrides_log())


def _call_before(owner: Any, name: str, notice: Callable[..., None]) -> None:
    """Have `notice` called with the arguments of every call of `owner`'s function `name`."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def notice_and_call(*arguments: Any, **named: Any) -> Any:
        notice(*arguments, **named)
        return function(*arguments, **named)

    setattr(owner, name, notice_and_call)


class _Updates:
    """Tracks the latest weight update in this process, and which weights have made the KV in SGLang's caches.

    It wraps the helpers of SGLang's request handlers. The scheduler may have bound the handlers themselves already.
    """

    def __init__(self) -> None:
        # The backend may be attached to a running server. A changed version is then the only trace of an earlier
        # update.
        self.latest = _Update(_overrides("weight_version") > 0)
        self._if_successful = self.latest
        self._updater: Any = None
        self.cached = {self.state()}  # the states in which KV has entered a cache since the last flush
        self.keyed_versions: set[str | None] = set()  # the versions that have been in keys
        self.served: Served | None = None  # for a backend that is attached again
        manager = weight_updater.SchedulerWeightUpdaterManager
        check = manager._weight_update_error

        @functools.wraps(check)
        def check_and_notice(updater: Any, op: str, *more: Any, **named: Any) -> Any:
            if not (error := check(updater, op, *more, **named)):
                self._updater = updater
                self._on_write()
                if op not in _BUCKETS:
                    self._if_successful = _Update(op != "update_weights_from_disk", self.latest.used_versions)
            return error

        manager._weight_update_error = check_and_notice
        _call_before(manager, "_observe_weight_load", self._on_write)  # a platform's own transport skips the check
        _call_before(manager, "record_weight_version_after_update", self._on_success)
        _call_before(weight_updater, "_import_static_state", self._on_resume)
        if module := sys.modules.get("sglang.srt.model_executor.model_runner"):
            _call_before(module.ModelRunner, "forward", lambda *_, **__: self.cached.add(self.state()))
            _call_before(module.ModelRunner, "check_weights", self._on_check)

    def state(self) -> State:
        in_session = self._updater is not None and self._updater._session is not None
        return State(self.latest, get_serving().weight_version, in_session)

    def _on_write(self, *_: Any) -> None:
        used = self._if_successful.used_versions | self.keyed_versions | {get_serving().weight_version}
        self.latest = _Update(True, used, self.latest.reloaded)

    def _on_success(self, updater: Any, *_: Any, **__: Any) -> None:
        self._updater = updater
        in_memory = self._if_successful.in_memory or self.state().in_session
        update = _Update(in_memory, self._if_successful.used_versions, self.latest.reloaded)
        if not in_memory:
            # The files are read now, since a trainer may replace or delete them as soon as the update returns.
            try:
                files = Checkpoint.reloaded_from(get_model().model_path)
                # SGLang keeps the tensors that the files lack, so the files alone would not describe the weights.
                is_whole = not self.served or files.tensors >= self.served.target.tensors
                update = replace(update, reloaded=files.content) if is_whole else replace(update, in_memory=True)
            except (OSError, ValueError) as error:
                update = replace(update, unreadable=str(error))
        self.latest = update

    def _on_resume(self, *_: Any) -> None:
        """Without a backup, the memory that was released comes back with arbitrary content."""
        if get_exec().features.enable_memory_saver and not get_exec().features.enable_weights_cpu_backup:
            self._on_write()

    def _on_check(self, _runner: Any, action: str, *_: Any, **__: Any) -> None:
        if action == "reset_tensors":  # this fills the weights with random numbers
            self._on_write()


_updates = functools.cache(_Updates)


def current_state() -> State:
    return _updates().state()


def note_kv(state: State) -> None:
    """Record that KV made with the weights of `state` enters SGLang's caches."""
    _updates().cached.add(state)


def note_flush() -> None:
    _updates().cached.clear()


def is_cache_of(state: State) -> bool:
    """Return whether all the KV in SGLang's caches, if there is any, was made with the weights of `state`."""
    return _updates().cached <= {state}


@dataclass(frozen=True)
class Weights:
    """The identity of the weights in one state."""

    model: kvc.ModelIdentity
    served: Served
    state: State

    @classmethod
    def of(cls, state: State, earlier: "Weights | None" = None) -> "Weights":
        """Identify the weights in use, which replace `earlier` if that is given.

        Raises `UnnamedWeightsError`, or another `ConfigError` if their files could not be read.
        """
        update = state.update
        if update.in_memory and (state.version in update.used_versions or Settings.load().weights_version is None):
            raise UnnamedWeightsError(
                "weights cannot be fingerprinted after an update in memory, a partial one or one that failed: "
                "give each update a weight_version of its own, and set KVC_WEIGHTS_VERSION to a name that no other "
                "training run has"
            )
        if update.unreadable:
            raise kvc.ConfigError(f"{update.unreadable}; update the weights again, from files that it can read")
        name = state.version if update.in_memory or _overrides("weight_version") else None
        _updates().keyed_versions.add(state.version)
        # After an update from disk, the model path leads to files whose configuration SGLang has not read.
        known = earlier.served if earlier else _updates().served if _overrides("model_path") else None
        served = _updates().served = known or Served.at_launch()
        if known and update.reloaded:
            served = served.reloaded(update.reloaded)
        return cls(served.identity(name), served, state)
