"""Runs operations on thread pools, one step at a time, and makes sure that each has a result by its deadline."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from kvconnector.backend.group_job import GroupJob
from kvconnector.backend.request import Verb
from kvconnector.backend.result import Reason
from kvconnector.base.threads import Alarm, Task, ThreadPool
from kvconnector.dispatch.guarded_backend import GuardedBackend, give_up
from kvconnector.memory.gate import Gate

_T = TypeVar("_T")
_GRACE = 0.25
_AMPLE = 1.0  # seconds in which a working backend makes some progress

# Threads and queue length. Each tier has a pool for each kind of call, so that a hung tier blocks no other,
# and no load waits behind a save.
_POOLS: dict[Verb, tuple[int, int]] = {"lookup": (4, 4096), "load": (4, 4096), "save": (2, 256), "prefetch": (1, 1024)}


@dataclass(frozen=True)
class Step:
    """One stage of an operation: a call to one tier's backend, for the blocks that `jobs` still lack."""

    tier: GuardedBackend
    verb: Verb
    jobs: Sequence[GroupJob]
    has_fallback: bool = False  # a later tier could do the work, so this one may not hang for the whole deadline
    extra_work: Callable[[Gate], None] | None = None  # runs in the backend's place, on the same threads and deadline

    @property
    def has_work(self) -> bool:
        return self.extra_work is not None or any(job.pending().any() for job in self.jobs)


Operation = Generator[Step, None, _T]
"""A generator that yields the steps to run, reads each one's outcome from its jobs, and returns the call's result."""


class Runner:
    """Owns one connector's thread pools and its deadline timer, and starts operations on them."""

    def __init__(self, tiers: Sequence[GuardedBackend], on_drop: Callable[[Verb], None]) -> None:
        self.on_drop = on_drop
        self.alarm = Alarm()
        self.pools = {(tier, verb): ThreadPool(verb, *size) for tier in tiers for verb, size in _POOLS.items()}
        self.live: set[Call[Any]] = set()

    def start(self, operation: Operation[_T], seconds: float, timeout: float | None) -> Call[_T]:
        """Start `operation` with `seconds` in all. Each step gets `timeout`, or else its tier's own time limit."""
        call = Call(self, operation, time.monotonic() + seconds, timeout)
        self.live.add(call)
        call.advance()
        return call

    def close(self) -> None:
        """Wait for the calls in flight, none of which outlasts its deadline, and let the threads end."""
        for call in list(self.live):
            if call.is_hint:
                call.abandon()
        for call in list(self.live):
            call.settle()
        for pool in self.pools.values():
            pool.close()
        self.alarm.close()


@dataclass(eq=False)
class _ActiveStep:
    step: Step
    gate: Gate
    pool: ThreadPool
    is_trial: bool
    ticket: int = -1
    seconds: float | None = None  # what was left when the backend got it
    pending: int = 0

    def count_pending(self) -> int:
        return sum(int(job.pending().sum()) for job in self.step.jobs)

    def stalled(self) -> bool:
        """Say whether a timeout was the backend's fault, and not caused by a queue, a lock or the size of the job."""
        had_time = (self.seconds or 0) >= min(self.step.tier.time_limit(self.step.verb) / 2, _AMPLE)
        return had_time and not self.gate.held_up and self.count_pending() == self.pending


class Call(Generic[_T]):
    """A running operation. Its future gets the result only after the gate of its last step has been shut."""

    def __init__(self, runner: Runner, operation: Operation[_T], deadline: float, timeout: float | None) -> None:
        self.future: Future[_T] = Future()
        self._runner, self._operation, self._deadline, self._timeout = runner, operation, deadline, timeout
        self._lock = threading.Lock()
        self._active: _ActiveStep | None = None
        self._task: Task = _nothing
        self._begun = self._abandoned = self._over = False
        self.is_hint = False  # a prefetch: nobody waits for it, and it may spend all its time waiting for room

    def result(self) -> _T:
        """Wait for the result. If the wait is interrupted, the call ends with it."""
        self.settle()
        return self.future.result()

    def finishes_by(self, when: float) -> bool:
        return bool(wait([self.future], max(0.0, when - time.monotonic())).done)

    def settle(self) -> None:
        """Return once the call is over. This ends it at the deadline even if the timer's thread is busy."""
        try:
            self.finishes_by(self._deadline + _GRACE)
        finally:
            self.abandon()

    def abandon(self) -> None:
        """End the call now. When this returns, nothing of it touches the engine's memory."""
        with self._lock:
            self._abandoned, active = True, self._active
        if active:
            self._end(active, "timeout")
        self.advance()

    def advance(self) -> None:
        """Queue the operation's next step, or finish. A step that cannot be queued fails at once."""
        with self._lock:
            if self._over or self._active:
                return
            try:
                while not self._active:
                    step = next(self._operation)
                    if step.has_work and (refusal := self._queue(step)):
                        give_up(step.jobs, refusal)
                return
            except StopIteration as end:
                result, self._over, self._task = end.value, True, _nothing
                self._begin()
        self._runner.live.discard(self)
        if not self.future.cancelled():
            self.future.set_result(result)

    def _begin(self) -> None:
        """Make the future impossible to cancel, so that a cancelled call has never touched the engine's memory."""
        if not self._begun:
            self._begun = True
            self._abandoned |= not self.future.set_running_or_notify_cancel()

    def _queue(self, step: Step) -> Reason | None:
        self.is_hint = step.verb == "prefetch"
        gate = Gate(min(self._deadline, time.monotonic() + (self._timeout or step.tier.time_limit(step.verb))))
        if self._abandoned or not gate.remaining:
            return "timeout"
        if not (step.extra_work or step.tier.admits(step.verb, gate)):
            return "unavailable"
        active = _ActiveStep(step, gate, self._runner.pools[step.tier, step.verb], step.tier.is_circuit_open(step.verb))
        self._task = functools.partial(self._run, active)
        if not active.pool.submit(self._task):
            self._runner.on_drop(step.verb)
            return "full"
        self._active = active
        halfway = (time.monotonic() + self._deadline) / 2
        if step.has_fallback and halfway < gate.deadline:
            active.ticket = self._runner.alarm.set(halfway, lambda: self._end_unless_moving(active))
        else:
            self._end_at_deadline(active)
        return None

    def _end_at_deadline(self, active: _ActiveStep) -> None:
        active.ticket = self._runner.alarm.set(active.gate.deadline, lambda: self._end(active, "timeout"))

    def _end_unless_moving(self, active: _ActiveStep) -> None:
        with self._lock:
            if self._active is active and (active.gate.held_up or active.count_pending() < active.pending):
                self._end_at_deadline(active)
                return
        self._end(active, "timeout")

    def _run(self, active: _ActiveStep) -> None:
        step = active.step
        with self._lock:
            if self._active is not active:
                return
            self._begin()
            pointless = self._abandoned or (step.tier.is_circuit_open(step.verb) and not active.is_trial)
            if not pointless:
                active.seconds, active.pending = active.gate.remaining, active.count_pending()
        if step.extra_work and not pointless:
            step.tier.run_extra_work(step.extra_work, active.gate)
        elif not pointless:
            step.tier.call(step.verb, step.jobs, active.gate)
        self._end(active, "unavailable" if pointless else None if active.gate.remaining else "timeout")

    def _end(self, active: _ActiveStep, reason: Reason | None) -> None:
        active.gate.shut()
        step = active.step
        with self._lock:
            if self._active is not active:
                return
            self._active = None
            self._runner.alarm.cancel(active.ticket)
            if reason:
                active.pool.abandon(self._task)
                give_up(step.jobs, reason)
            if reason == "timeout" and not (self._abandoned or self.is_hint or step.extra_work) and active.stalled():
                step.tier.count_failure(step.verb, reason, f"a {step.verb} had no answer in time")
        self.advance()


def _nothing() -> None:
    """Replace a finished call's task, whose reference cycle would keep the call alive."""
