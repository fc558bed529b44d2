"""Wraps one backend so that its exceptions become results and metrics, and never reach the engine."""

from __future__ import annotations

import contextvars
import logging
import math
import random
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from kvconnector.backend import Backend, encryption
from kvconnector.backend.erasure import Erasure
from kvconnector.backend.group_job import GroupJob, count_corrupt, enclosing_save, give_up
from kvconnector.backend.places import Places
from kvconnector.backend.registry import backend_class
from kvconnector.backend.request import Request, Verb
from kvconnector.backend.result import Reason
from kvconnector.base.errors import BackendUnavailable, ConfigError
from kvconnector.base.parallel import for_each
from kvconnector.base.threads import ThreadPool, in_background
from kvconnector.dispatch import cuts, encrypted, warmup
from kvconnector.dispatch.breaker import Breaker
from kvconnector.dispatch.dated import Dated
from kvconnector.memory.gate import Gate
from kvconnector.memory.mover import Mover
from kvconnector.settings import Settings
from kvconnector.telemetry.logs import Warnings, logger, printable
from kvconnector.telemetry.metrics import Metrics

MAIN = ""
"""The part of a backend in which every request starts. `Request.continue_in` names the others."""

_T = TypeVar("_T")
_TRANSIENT = (ConnectionError, InterruptedError, BlockingIOError)
_RETRY_PAUSES = (0.01, 0.02)  # the longest before each further attempt
_LOOKUP_SHARE = 0.1  # of KVC_TIMEOUT
_SHORTEST_LOOKUP = 0.25
_ADVICE = {
    "unavailable": "run `kvconnector doctor` if this goes on",
    "timeout": "if this goes on, run `kvconnector doctor`, or raise KVC_TIMEOUT",
    "corrupt": "run `kvconnector verify` if this goes on, as the hardware may be failing",
    "damaged": "if nobody changed its files, check that file system",
    "full": "give the store more room, or lower its size",
}
_SLOW = "if this goes on, compare its speed in `kvconnector bench` with the traffic"
_SHARDS_AT_ONCE = 16
_TO_CLEAR = 300.0
_LEAST_TO_SET_UP = 5.0  # warming up gets this long, however short KVC_TIMEOUT is


@dataclass
class Step:
    """One stage of an operation: a call to one tier's backend, for the blocks that `jobs` still lack."""

    tier: GuardedBackend
    verb: Verb
    jobs: Sequence[GroupJob]
    has_fallback: bool = False  # a later tier could do the work, so this one may not hang for the whole deadline
    stops_early: bool = False  # once a job without a window lacks a block, no job is asked for a later one
    fill_seconds: float = 0  # for a save that is part of a load, and so has its own threads and this time limit
    extra_work: Callable[[Gate], None] | None = None  # runs in the backend's place, on the same threads and deadline

    @property
    def kind(self) -> str:
        """Which of its tier's thread pools the step runs on."""
        if self.verb == "prefetch":
            return "fetch" if self.extra_work else "prefetch"
        return "fill" if self.fill_seconds else "copy" if self.jobs and self.jobs[0].is_copy else self.verb

    def has_work(self) -> bool:
        if self.jobs and (limits := self.jobs[0].prefix._limits) and not limits.reads(self.tier.name):
            return False
        return self.extra_work is not None or any(map(GroupJob.pending, self.jobs))


Operation = Generator[Step, None, _T]
"""A generator that yields the steps to run, reads each one's outcome from its jobs, and returns the call's result."""


class GuardedBackend:
    """Adds retries, circuit breakers and warm-up to a backend, and opens it again if it was down at the start."""

    def __init__(self, name: str, settings: Settings, mover: Mover, metrics: Metrics, lookup_only: bool) -> None:
        self.name = name
        self.backend_class = backend_class(name)
        self._settings, self._mover, self._metrics, self._lookup_only = settings, mover, metrics, lookup_only
        self.keys = () if self.backend_class._encrypts else encryption.keys_of(settings)
        """The keys under which the core encrypts this backend's blocks."""
        self._max_age = None if self.backend_class._keeps_dates else settings.max_age
        self._backend: Backend | None = None
        self._opening: Future[None] | None = None
        self._closed = False
        self._lock = threading.Lock()
        self._breakers: dict[str, Breaker] = {}
        self._breaker = self._breaker_of(MAIN)
        self._warnings = Warnings()
        self._copier = Mover()
        self._shards = ThreadPool("shards", 4 * _SHARDS_AT_ONCE, 4 * _SHARDS_AT_ONCE)
        self._chores = ThreadPool("setup", 4, 64)  # its thread is there for `close`, even at exit, when none can start

    def open(self) -> None:
        """Open and warm up the backend. Raises `ConfigError` or `BackendUnavailable`, and later calls try again."""
        try:
            self._open()
        except ConfigError:
            raise
        except Exception as error:
            self._breaker.trip()
            raise BackendUnavailable(f"the {self.name} backend is unavailable: {_explain(error)}") from error

    def unguarded(self) -> Backend:
        """Return the open backend itself, for a command. Raises `BackendUnavailable` if it is not open."""
        if (backend := self._backend) is None:
            raise BackendUnavailable(f"the {self.name} backend is not open")
        return backend

    def describe(self) -> str:
        """Return the backend's name, with what it says of itself."""
        try:
            details = backend.describe() if (backend := self._backend) else "down"
        except Exception:  # noqa: BLE001 - the backend boundary
            details = ""
        said = [details] if details and isinstance(details, str) else []
        said += [f"encrypted with key {key.id}" for key in self.keys[:1]]
        return f"{self.name} ({', '.join(said)})" if said else self.name

    def round_trip(self) -> dict[Verb, float]:
        """Warm up again, and return the seconds that each step took. A full store gets no load."""
        return self._warm_up(self.unguarded())

    def time_limit(self, verb: Verb) -> float:
        """Return the seconds that this backend gets for a call."""
        timeout = self._settings.timeout
        try:
            if (backend := self._backend) and (own := backend.time_limit(verb)) and 0 < own < math.inf:
                return own
        except Exception as error:  # noqa: BLE001 - the backend boundary
            self._count("unavailable", f"its time_limit failed: {_explain(error)}")
        return max(timeout * _LOOKUP_SHARE, min(timeout, _SHORTEST_LOOKUP)) if verb == "lookup" else timeout

    def is_up(self, verb: Verb = "load") -> bool:
        """Say whether the backend is open, and answers reads and calls of `verb`."""
        return self._backend is not None and not (self._breaker.is_open("load") or self._breaker.is_open(verb))

    @property
    def can_remove(self) -> bool:
        return bool((backend := self._backend) and backend.can_remove)

    def serve(self, step: Step, gate: Gate) -> Iterator[str]:
        """Do `step`, or record why not. Before it calls a part of the backend, this yields that part's name.

        So the runner can go on from there on the part's own threads. This never raises.
        """
        if step.extra_work:
            yield MAIN
            self._guarded(partial(step.extra_work, gate), (), gate, None)
        elif (yield from self._admitted(step.verb, MAIN, step.jobs, gate)):
            yield from self._ask(step, gate, transient=False)

    def call(self, verb: Verb, jobs: Sequence[GroupJob], gate: Gate, *, own: bool = False) -> None:
        """Do a step on this thread, whatever the circuit breaker says. `own` marks the core's own blocks."""
        transient = own and self._lookup_only  # or the backend would take it that the engine moves blocks after all
        for _ in self._ask(Step(self, verb, jobs), gate, transient):
            pass

    def drop(self, step: Step) -> None:
        """Fail a step for which the queue has no room."""
        give_up(step.jobs, "full")
        if step.verb == "save":
            self._metrics.dropped.inc()
        self._warnings.warn(step.verb, f"{self.name} is not keeping up, so a {step.verb} was dropped: {_SLOW}")

    def count_failure(self, verb: Verb, part: str, reason: Reason, message: str) -> None:
        """Count a failed call in the metrics and in the circuit breaker of `part`."""
        self._breaker_of(part).failed(verb)
        self._count(reason, f"{part}: {message}" if part else message)

    def clear(self) -> bool:
        """Empty the namespace, and say whether that worked."""

        def clear() -> bool:
            (backend := self.unguarded())._announce(Erasure(self._settings.namespace), ())
            return backend.clear()

        return self._backend is not None and self._finish("clear", clear, max(self._settings.timeout, _TO_CLEAR))

    def close(self, seconds: float = _LEAST_TO_SET_UP) -> None:
        """Drain the backend and close it, and abandon whatever is not over within `seconds`."""
        began = time.monotonic()
        with self._lock:
            self._closed = True
            backend, self._backend = self._backend, None
        if backend:
            if not self._breaker.is_open("lookup"):
                self._finish("drain", partial(_drain, backend, Gate(began + 0.6 * seconds)), 0.7 * seconds)
            self._finish("close", backend.close, began + seconds - time.monotonic())
        self._chores.close()
        self._shards.close()
        self._copier.close()

    def _admitted(self, verb: Verb, part: str, jobs: Sequence[GroupJob], gate: Gate) -> Generator[str, None, bool]:
        """Go to `part` and return True, unless its breaker is open, or opens while the step is queued."""
        breaker = self._breaker_of(part)
        if breaker.admits(verb, gate.remaining) and self._is_open():
            is_trial = breaker.is_open(verb)
            yield part
            if is_trial or not breaker.is_open(verb):
                return True
        with gate.lock:
            give_up(jobs if gate.remaining else (), "unavailable")
        return False

    def _ask(self, step: Step, gate: Gate, transient: bool) -> Iterator[str]:
        """Ask the main part for every job before any other part, so that one that hangs costs only its own blocks."""
        verb, corrupt_before = step.verb, count_corrupt(step.jobs)
        unasked = cuts.Unasked(step.jobs, step.stops_early)
        left: list[Request] = []  # those that continue in another part

        def send(work: tuple[GroupJob, Places], follows: bool = False) -> None:
            if (request := self._send(self.unguarded(), verb, work[0], gate, transient, work[1], follows))._rest:
                left.append(request)

        def send_all() -> None:
            for work in unasked.take():
                send(work)
                if verb == "lookup" and self.backend_class._is_packed:
                    for_each(self._shards, unasked.take_rest(work[0]), partial(send, follows=True), _SHARDS_AT_ONCE)
                    return

        while self._guarded(send_all, step.jobs, gate, verb) and left:
            for request in left:
                part, jobs = request._rest_in, [request._job]
                if (yield from self._admitted(verb, part, jobs, gate)):
                    self._guarded(request._finish_here, jobs, gate, verb, part)
            left.clear()
            if not unasked.any_left():
                break
            yield MAIN  # the other part has filled the gap at which some jobs were stopped
        if count_corrupt(step.jobs) > corrupt_before:
            self._count("corrupt", "a stored block was damaged, and will be recomputed")

    def _send(
        self,
        backend: Backend,
        verb: Verb,
        job: GroupJob,
        gate: Gate,
        transient: bool,
        among: Places,
        follows: bool,
    ) -> Request:
        """Call the backend for one job, and try again after a transient error."""
        pauses, mover = iter(_RETRY_PAUSES), self._copier if job.is_copy else self._mover
        transient |= job.is_copy and verb == "load"  # reading a block to copy it is no use of it
        while True:
            request = Request(verb, job, gate, mover, self.name, transient, among)
            request._follows = follows
            try:
                if request.wanted:
                    gate.check()
                    if verb == "save" and not backend._keeps_dates:
                        (context := contextvars.copy_context()).run(enclosing_save.set, request._began)
                        context.run(self._pass_on, backend, request)
                    else:
                        self._pass_on(backend, request)
                if verb not in ("lookup", "load"):
                    request._finish_here()
                return request
            except _TRANSIENT:
                if not (gate.remaining and (pause := next(pauses, 0))):
                    raise
            time.sleep(min(gate.remaining, random.uniform(0, pause)))

    def _pass_on(self, backend: Backend, request: Request) -> None:
        """Call the backend's method for `request`, with encryption and expiry where it does not have its own."""
        if request._job.is_own or not (self.keys or self._max_age):
            getattr(backend, request._verb)(request)
            return

        def directly(each: Request) -> None:
            each._gate.check()
            getattr(backend, each._verb)(each)
            each._finish_here()

        call = Dated(directly, self._max_age, backend.can_remove, self._copier) if self._max_age else directly
        if self.keys:
            encrypted.serve(self.keys, call, request)
        else:
            call(request)

    def _guarded(
        self, work: Callable[[], None], jobs: Sequence[GroupJob], gate: Gate, verb: Verb | None, part: str = MAIN
    ) -> bool:
        """Run `work`, and say whether it returned. With a `verb`, the circuit breaker of `part` is told which."""
        try:
            work()
        except BaseException as error:  # noqa: BLE001 - the backend boundary
            reason: Reason = "timeout" if isinstance(error, TimeoutError) else "unavailable"
            with gate.lock:
                if not gate.remaining:  # once time is up, the runner records the timeout
                    return False
                give_up(jobs, reason)
            if verb:
                self.count_failure(verb, part, reason, f"a {verb} failed: {_explain(error)}")
            else:
                self._count("unavailable", _explain(error))
            return False
        if verb and gate.remaining and self._breakers[part].succeeded(verb):
            logger.info("the %s backend is back", self._label(part))
        return True

    def _breaker_of(self, part: str) -> Breaker:
        if not (breaker := self._breakers.get(part)):
            breaker = self._breakers.setdefault(part, Breaker())
            self._metrics.breaker.labels(self._label(part)).set_function(breaker.is_open)
        return breaker

    def _label(self, part: str) -> str:
        return f"{self.name}/{part}" if part else self.name

    def _count(self, kind: str, message: str) -> None:
        self._metrics.faults(self.name, kind).inc()
        self._warnings.warn(kind, "; ".join(filter(None, (f"{self.name}: {message}", _ADVICE.get(kind)))))

    def _finish(self, name: str, work: Callable[[], bool | None], seconds: float) -> bool:
        """Give `work` up to `seconds`, and say whether it returned True."""
        try:
            return bool(self._chores.call_within(seconds, work))
        except Exception as error:  # noqa: BLE001 - the backend boundary
            self._count("unavailable", f"a {name} failed: {_explain(error)}")
            return False

    def _is_open(self) -> bool:
        """Say whether the backend is open. One that never opened is tried again in the background."""
        with self._lock:
            if not (self._backend or self._closed) and (self._opening is None or self._opening.done()):
                self._opening = in_background("open", self.open)
            return self._backend is not None

    def _open(self) -> None:
        began = time.monotonic()
        backend = self.backend_class.__new__(self.backend_class)
        backend._on_fault, backend.lookup_only = self._count, self._lookup_only  # __init__ may need both
        backend.__init__(self._settings)  # type: ignore[misc]
        adopted = False
        try:
            self._warm_up(backend)
            with self._lock:
                if adopted := not self._closed:
                    self._backend = backend
        finally:
            if not adopted:
                self._finish("close", backend.close, 1.0)
        self._breaker.succeeded()
        level = logging.INFO if self._opening else logging.DEBUG  # otherwise the start-up line says it
        logger.log(level, "%s opened and warmed up in %.0f ms", self.describe(), 1000 * (time.monotonic() - began))

    def _warm_up(self, backend: Backend) -> dict[Verb, float]:
        limit = max(self._settings.timeout, _LEAST_TO_SET_UP)
        gate = Gate(time.monotonic() + limit)

        def ask(verb: Verb, job: GroupJob) -> None:
            self._send(backend, verb, job, gate, True, job.wanted, False)._finish_here()

        try:
            run = partial(warmup.run, ask, self._settings.namespace, backend.can_remove)
            return self._chores.call_within(limit, run)
        except TimeoutError as error:
            raise TimeoutError(f"its warm-up did not finish ({printable(error)})") from error
        finally:
            gate.shut()


def open_tiers(settings: Settings, mover: Mover, metrics: Metrics, lookup_only: bool) -> list[GuardedBackend]:
    """Open the backends in KVC_BACKEND. Raises `BackendUnavailable` if all are down. Any other is retried later."""
    tiers = [GuardedBackend(name, settings, mover, metrics, lookup_only) for name in settings.backend.split(",")]
    down = []
    with ExitStack() as undo:
        for tier in list(tiers):
            undo.callback(tier.close)
            try:
                tier.open()
            except BackendUnavailable as error:
                down.append(error)
            except ConfigError as error:
                if "backend" in settings.model_fields_set or tier is tiers[0]:
                    raise
                # Nobody named this backend: it was added for settings that may be meant for something else.
                logger.warning("going on without %s: %s; or set KVC_BACKEND=local", tier.name, printable(error))
                tiers.remove(tier)
                tier.close()
        if len(down) == len(tiers):
            raise BackendUnavailable("; ".join(map(str, down))) from down[0].__cause__
        undo.pop_all()
    for problem in down:
        logger.warning("%s; going on without it until it answers: run `kvconnector doctor`", problem)
    return tiers


def _drain(backend: Backend, gate: Gate) -> None:
    while (seconds := gate.remaining) and backend.drain(seconds):
        pass


def _explain(error: BaseException) -> str:
    text = printable(error)
    return text if text and isinstance(error, OSError) else f"{type(error).__name__}: {text}"
