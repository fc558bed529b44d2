"""Runs operations on thread pools, one step at a time, and makes sure that each has a result by its deadline."""

from __future__ import annotations

import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from kvconnector.backend import Backend, StoreMetrics
from kvconnector.backend.group_job import count_pending, give_up
from kvconnector.backend.request import Verb
from kvconnector.base.threads import Alarm, Task, ThreadPool
from kvconnector.dispatch.catalog import CatalogWriter
from kvconnector.dispatch.copies import Route
from kvconnector.dispatch.feed import Feed
from kvconnector.dispatch.fetch import Fetcher
from kvconnector.dispatch.guarded_backend import MAIN, GuardedBackend, Operation, Step, open_tiers
from kvconnector.dispatch.model_scopes import ModelScopes
from kvconnector.dispatch.operations import Operations
from kvconnector.dispatch.tiers import Tiers
from kvconnector.dispatch.watch.follower import Watch
from kvconnector.engine import Change
from kvconnector.memory import engine_lock
from kvconnector.memory.gate import Gate
from kvconnector.memory.mover import Mover
from kvconnector.recording.calls import CallTrace
from kvconnector.settings import Settings
from kvconnector.telemetry import exporter
from kvconnector.telemetry.logs import Warnings
from kvconnector.telemetry.metrics import Metrics

_T = TypeVar("_T")
_GRACE = 0.25
_LEAST_TO_CLOSE = 2.0
_AMPLE = 1.0  # seconds in which a working backend makes some progress

# Threads and queue length. Each part of each tier has a pool for each kind of call, so that one that hangs blocks no
# other, and no load waits behind a save.
_POOLS = {"lookup": (4, 4096), "load": (4, 4096), "save": (2, 256), "fill": (4, 256), "prefetch": (1, 1024)}
_POOLS |= {"copy": (16, 1024), "fetch": (4, 1024)}
_STEPS_OF_A_COPY = 4


def _checked(timeout: float | None) -> float | None:
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout <= 86400):
        raise ValueError(f"timeout must be more than 0 and at most 86400 seconds, not {timeout!r}")
    return timeout


class Session:
    """The open backends, threads and calls that a connector shares with those made by its `with_cache`."""

    def __init__(self, settings: Settings, lookup_only: bool) -> None:
        if settings.lock_file:
            engine_lock.check(settings.lock_file)
        self.settings, self.metrics, self.warnings = settings, Metrics(), Warnings()
        self._pid, self._closed, self._lock = os.getpid(), False, threading.Lock()
        self.mover = Mover(settings, self.metrics)
        self._tiers = open_tiers(settings, self.mover, self.metrics, lookup_only)
        self._pools: dict[tuple[GuardedBackend, str, str], ThreadPool] = {}
        self.alarm = Alarm(tick=max(self._tiers[0].time_limit("lookup") / 2, _GRACE))
        self.live: dict[Call[Any], None] = {}  # in order of arrival
        self._watches: weakref.WeakSet[Watch] = weakref.WeakSet()
        self.trace: CallTrace | None = None
        self.catalogs = {
            tier: CatalogWriter(tier, settings.timeout) for tier in self._tiers if not tier.backend_class.lists_scopes
        }
        tiers = Tiers(self._tiers, self.catalogs)
        self.feeds = {
            tier: Feed(Route(tiers, self._tiers[:number], tier), self._start_copy, self.metrics, settings.timeout)
            for number, tier in enumerate(self._tiers)
            if number
        }
        fetches = self.feeds and self._tiers[0].backend_class.prefetch is not Backend.prefetch
        self._fetcher = Fetcher(tiers, self._start_copy, settings) if fetches else None
        self.operations = Operations(tiers, self.feeds, self._fetcher, self.metrics, self.mover, settings.timeout)
        if settings.metrics_address:
            exporter.serve(self.metrics.registry, StoreMetrics(settings).collect, settings.metrics_address)
        atexit.register(self.close)

    def start(self, verb: Verb, operation: Operation[_T], timeout: float | None = None) -> Call[_T]:
        """Start `operation`, with `timeout` seconds or else the longest timeout that any backend has for `verb`.

        Raises `ValueError` for a bad timeout, after `close`, and in a forked process.
        """
        seconds = _checked(timeout) or max([tier.time_limit(verb) for tier in self._tiers])
        self._check_usable()  # before the lock, which a fork may have copied while it was held
        with self._lock:
            self._check_usable()
            return Call(self, operation, seconds, timeout, verb)

    def pool(self, step: Step, part: str) -> ThreadPool:
        key = step.tier, part, (kind := step.kind)
        return self._pools.get(key) or self._pools.setdefault(key, ThreadPool(kind, *_POOLS[kind]))

    def watch(self, model: Callable[[], ModelScopes], report: Callable[[Sequence[Change]], None]) -> Watch:
        self._check_usable()
        with self._lock:
            self._check_usable()
            self._watches.add(watch := Watch(self._tiers, model, report))
        return watch

    def clear(self) -> bool:
        self._check_usable()
        until = time.monotonic() + _AMPLE
        for call in self.live.copy():
            if call.verb == "save":
                call.end_by(until)
        for feed in self.feeds.values():
            feed.forget()
        for catalog in self.catalogs.values():
            catalog.settle()  # or an entry could arrive after the store has been cleared
        # The first tier is cleared before the others, so that no process can copy from it to them, and again after
        # them, as one may have copied the other way.
        first, *later = self._tiers
        cleared = [tier.clear() for tier in (first, *reversed(later), *[first] * bool(later))]
        for catalog in self.catalogs.values():
            catalog.forget()
        return all(cleared)

    def close(self, seconds: float | None = None) -> None:
        """Close everything within `seconds`, by default KVC_TIMEOUT. The calls in flight get the first half of that."""
        began, seconds = time.monotonic(), _checked(seconds) or max(self.settings.timeout, _LEAST_TO_CLOSE)
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._closed:
                return
            self._closed = True
        atexit.unregister(self.close)
        for watch in list(self._watches):
            watch._end(0.1 * seconds)
        if self.trace:
            self.trace.close(0.25 * seconds)
        for call in sorted(self.live.copy(), key=lambda call: not call.is_hint):
            if not call.is_copy:
                call.end_by(0 if call.is_hint else began + 0.5 * seconds)
        for feed in self.feeds.values():
            feed.close(began + 0.7 * seconds - time.monotonic())
        for call in self.live.copy():
            call.end_by(0)
        if self._fetcher:
            self._fetcher.close()
        for catalog in self.catalogs.values():
            catalog.close(min(0.6 * seconds, began + 0.75 * seconds - time.monotonic()))
        # The fastest tier comes last and gets the time that the others leave, as it has the most to write back.
        for number, tier in reversed(list(enumerate(self._tiers, 1))):
            tier.close((began + seconds - time.monotonic()) / number)
        for pool in self._pools.values():
            pool.close()
        self.alarm.close()
        self.mover.close()
        exporter.retire(self.metrics.registry)

    def _start_copy(self, operation: Operation[_T], seconds: float) -> Call[_T]:
        """Start background work between the tiers, which goes on while the session closes."""
        return Call(self, operation, _STEPS_OF_A_COPY * seconds, seconds, None)

    def _check_usable(self) -> None:
        if os.getpid() != self._pid:
            raise ValueError("a connector does not survive a fork: call connect again in the child process")
        if self._closed:
            raise ValueError("this connector is closed")


class Call(Generic[_T]):
    """An operation that runs for at most `seconds`. Each step gets `timeout`, or else its tier's own time limit.

    The future gets the result only after the gate of the last step has been shut.
    """

    def __init__(
        self, session: Session, operation: Operation[_T], seconds: float, timeout: float | None, verb: Verb | None
    ) -> None:
        self.verb, self.is_copy = verb, verb is None
        self.future: futures.Future[_T] = futures.Future()
        self._session, self._operation, self._timeout = session, operation, timeout
        self._deadline = time.monotonic() + seconds
        self._lock = threading.Lock()
        self._begun = self._abandoned = self._over = False
        self.is_hint = False  # a prefetch: nobody waits for it, and it may spend all its time waiting for room
        # The step that is running, if any. A thread or a timer with another gate than this one has come too late.
        self._gate: Gate | None = None
        session.live[self] = None
        self._advance()

    def result(self) -> _T:
        """Wait for the result. If the wait is interrupted, the call ends with it."""
        self.end_by(self._deadline + _GRACE)
        return self.future.result()

    def end_by(self, when: float) -> bool:
        """Wait until `when` at most, and then end the call even if the timer's thread is busy. Says if it had finished.

        When this returns, nothing of the call touches the engine's memory.
        """
        try:
            with suppress(futures.TimeoutError, futures.CancelledError):
                self.future.exception(max(0.0, min(when, self._deadline + _GRACE) - time.monotonic()))
            return self._over
        finally:
            with self._lock:
                self._abandoned, gate = True, self._gate
            if gate:
                self._end_step(gate)
            self._advance()

    def _advance(self) -> None:
        """Queue the operation's next step, or finish. A step that cannot be queued fails at once."""
        with self._lock:
            try:
                while not (self._over or self._gate):
                    self._start_step(next(self._operation))
                return
            except StopIteration as end:
                result, self._over = end.value, True
                self._begin()
        self._session.live.pop(self, None)
        if not self.future.cancelled():
            self.future.set_result(result)

    def _begin(self) -> None:
        """Make the future impossible to cancel, so that a cancelled call has never touched the engine's memory."""
        if not self._begun:
            self._begun = True
            self._abandoned |= not self.future.set_running_or_notify_cancel()

    def _start_step(self, step: Step) -> None:
        if not step.has_work():
            return
        now, self._step, self.is_hint = time.monotonic(), step, step.verb == "prefetch"
        gate = Gate(min(self._deadline, now + (step.fill_seconds or self._timeout or step.tier.time_limit(step.verb))))
        if self._abandoned or not gate.remaining:
            give_up(step.jobs, "timeout")
        elif next(work := step.tier.serve(step, gate), None) is not None and self._queue(gate, work, MAIN):
            self._gate, halfway = gate, (now + self._deadline) / 2
            when = min(halfway, gate.deadline) if step.has_fallback else gate.deadline
            self._ticket = self._session.alarm.set(when, partial(self._on_alarm, gate))

    def _queue(self, gate: Gate, work: Iterator[str], part: str, may_stay: bool = False) -> bool:
        """Queue the rest of `work` for the threads of `part`. With `may_stay`, just take a free place among them."""
        self._part, self._pool = part, self._session.pool(self._step, part)
        self._seconds, self._pending = 0.0, 0  # the time and the blocks that were left when the part began to work
        self._task: Task = partial(self._run, gate, work)
        self._stays = may_stay and self._pool.enter(self._task)
        if not (queued := self._stays or self._pool.submit(self._task)):
            self._step.tier.drop(self._step)
        return queued

    def _run(self, gate: Gate, work: Iterator[str]) -> None:
        """Do a step's work. This thread goes along to another part if that has room, which saves waking a thread."""
        leave: Callable[[], None] | None = None
        while self._may_work(gate) and (part := next(work, None)) is not None:
            with self._lock:
                if self._gate is gate and part != self._part:
                    self._pool.leave(self._task)
                    if not self._queue(gate, work, part, may_stay=True):
                        break
                    if not self._stays:
                        return
                    leave = partial(self._pool.leave, self._task)
        if leave:
            leave()
        self._end_step(gate, timed_out=not gate.remaining)

    def _may_work(self, gate: Gate) -> bool:
        with self._lock:
            if self._gate is gate:
                self._begin()
                self._seconds, self._pending = gate.remaining, count_pending(self._step.jobs)
            return self._gate is gate and self._seconds > 0 and not self._abandoned

    def _on_alarm(self, gate: Gate) -> None:
        """End the step at its deadline, or halfway if it has made no progress and a later tier could do the work."""
        with self._lock:
            if self._gate is gate and gate.remaining and self._is_moving(gate):
                self._ticket = self._session.alarm.set(gate.deadline, partial(self._on_alarm, gate))
                return
        self._end_step(gate)

    def _is_moving(self, gate: Gate) -> bool:
        """Say whether the step has made progress, or has spent most of its time waiting for the engine."""
        return count_pending(self._step.jobs) < self._pending or 2 * gate.held_up > self._seconds - gate.remaining

    def _end_step(self, gate: Gate, timed_out: bool = True) -> None:
        gate.shut()
        with self._lock:
            if self._gate is not gate:
                return
            step, task, self._gate = self._step, self._task, None
            self._session.alarm.cancel(self._ticket)
            if timed_out or self._abandoned:
                self._pool.abandon(task)
                give_up(step.jobs, "timeout")
                # It is not the backend's fault if a queue, a lock or the size of the job used up the time.
                had_time = self._seconds >= min(step.tier.time_limit(step.verb) / 2, _AMPLE)
                if had_time and not (self._abandoned or self.is_hint or step.extra_work or self._is_moving(gate)):
                    step.tier.count_failure(step.verb, self._part, "timeout", f"a {step.verb} had no answer in time")
            del self._task  # its reference cycle would keep the engine's tensors alive
        self._advance()
