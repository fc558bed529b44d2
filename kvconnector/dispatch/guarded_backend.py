"""Wraps one backend so that its exceptions become results and metrics, and never reach the engine."""

import random
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from functools import partial

import tenacity

from kvconnector.backend import Backend
from kvconnector.backend.group_job import GroupJob
from kvconnector.backend.registry import backend_class
from kvconnector.backend.request import Request, Verb
from kvconnector.backend.result import Reason
from kvconnector.base.errors import BackendUnavailable, ConfigError
from kvconnector.base.threads import in_background
from kvconnector.dispatch import warmup
from kvconnector.dispatch.breaker import Breaker
from kvconnector.keys.scope import Scope
from kvconnector.memory.gate import Gate
from kvconnector.memory.mover import Mover
from kvconnector.settings import Settings
from kvconnector.telemetry.logs import Warnings, logger, printable
from kvconnector.telemetry.metrics import Metrics

_TRANSIENT = (ConnectionError, InterruptedError, BlockingIOError)
_ATTEMPTS = 3
_LOOKUP_SHARE = 0.1  # of KVC_TIMEOUT
_SHORTEST_LOOKUP = 0.25
_TO_CLEAR = 300.0
_LEAST_TO_SET_UP = 5.0  # warming up and closing get this long, however short KVC_TIMEOUT is


class GuardedBackend:
    """Adds retries, a circuit breaker and warm-up to a backend, and opens it again if it was down at the start."""

    def __init__(self, name: str, settings: Settings, mover: Mover, metrics: Metrics, lookup_only: bool) -> None:
        self.name = name
        self.backend_class = backend_class(name)
        self._settings, self._mover, self._metrics, self._lookup_only = settings, mover, metrics, lookup_only
        self._backend: Backend | None = None
        self._opening: Future[None] | None = None
        self._closed = False
        self._lock = threading.Lock()
        self._breaker = Breaker()
        self._warnings = Warnings()
        metrics.breaker.labels(name).set_function(self._breaker.is_open)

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

    def round_trip(self) -> dict[Verb, float]:
        """Warm up again, and return the seconds that each step took. A full store gets no load."""
        return self._warm_up(self.unguarded())

    def time_limit(self, verb: Verb) -> float:
        """Return the seconds that this backend gets for a call."""
        timeout = self._settings.timeout
        if self._backend and (own := self._backend.time_limit(verb)):
            return own
        return max(timeout * _LOOKUP_SHARE, min(timeout, _SHORTEST_LOOKUP)) if verb == "lookup" else timeout

    def is_circuit_open(self, verb: Verb) -> bool:
        """Say whether the breaker is open."""
        return self._breaker.is_open(verb)

    def is_up(self) -> bool:
        """Say whether the backend is open and answers reads."""
        return self._backend is not None and not self.is_circuit_open("load")

    @property
    def can_remove(self) -> bool:
        return bool((backend := self._backend) and backend.can_remove)

    def admits(self, verb: Verb, gate: Gate) -> bool:
        """Say whether to call the backend. One that never opened is tried again in the background."""
        if (verb == "prefetch" and self.is_circuit_open("load")) or not self._breaker.admits(verb, gate.remaining):
            return False
        with self._lock:
            if self._backend is None and not self._closed and (self._opening is None or self._opening.done()):
                self._opening = in_background("open", self.open)
            return self._backend is not None

    def call(self, verb: Verb, jobs: Sequence[GroupJob], gate: Gate, *, own: bool = False) -> None:
        """Have the backend work on the pending blocks of `jobs`. `own` marks the core's own blocks. Never raises."""
        transient = own and self._lookup_only  # or the backend would take it that the engine moves blocks after all
        backend, corrupt_before = self._backend, sum(_corrupt(job) for job in jobs)
        if backend is None:  # closed meanwhile
            return
        try:
            for job in jobs:
                _retried(partial(self._attempt, backend, verb, job, gate, transient), gate)
        except Exception as error:  # noqa: BLE001 - the backend boundary
            if gate.remaining:  # once time is up, the runner records the timeout
                reason: Reason = "timeout" if isinstance(error, TimeoutError) else "unavailable"
                give_up(jobs, reason)
                self.count_failure(verb, reason, f"a {verb} failed: {_explain(error)}")
            traceback.clear_frames(error.__traceback__)  # tenacity's cycle would keep the engine's tensors alive
            return
        if sum(_corrupt(job) for job in jobs) > corrupt_before:
            self._count("corrupt", "a stored block was damaged, and will be recomputed")
        if gate.remaining and verb != "prefetch":
            if self.is_circuit_open(verb):
                logger.info("the %s backend is back", self.name)
            self._breaker.succeeded(_circuit(verb))

    def record_claims(self, claims: Mapping[str, str], scopes: Sequence[Scope], gate: Gate) -> bool | None:
        """Call `Backend.record_claims`, which may raise."""
        return backend.record_claims(claims, scopes, gate.remaining) if (backend := self._backend) else None

    def run_extra_work(self, extra_work: Callable[[Gate], None], gate: Gate) -> None:
        """Run a step's optional work. A failure is counted, but neither raised nor held against the circuit breaker."""
        try:
            extra_work(gate)
        except Exception as error:  # noqa: BLE001 - the backend boundary
            if gate.remaining:
                self._count("unavailable", _explain(error))

    def count_failure(self, verb: Verb, reason: Reason, message: str) -> None:
        """Count a failed call in the metrics and the circuit breaker."""
        if verb != "prefetch":
            self._breaker.failed(_circuit(verb))
        self._count(reason, message)

    def clear(self) -> bool:
        """Empty the namespace, and say whether that worked."""
        backend = self._backend
        return backend is not None and self._finish("clear", backend.clear, max(self._settings.timeout, _TO_CLEAR))

    def close(self) -> None:
        """Drain and close the backend. Each step has a time limit, after which it is abandoned."""
        with self._lock:
            self._closed = True
            backend, self._backend = self._backend, None
        if backend is None:
            return
        limit = max(self._settings.timeout, _LEAST_TO_SET_UP)
        while not self.is_circuit_open("lookup") and self._finish("drain", lambda: backend.drain(limit / 4), limit):
            pass
        self._finish("close", backend.close, limit)

    def _count(self, kind: str, message: str) -> None:
        self._metrics.faults.labels(self.name, kind).inc()
        self._warnings.warn(kind, f"{self.name}: {message}")

    def _finish(self, name: str, work: Callable[[], bool | None], limit: float) -> bool:
        """Give `work` up to `limit` seconds, and say whether it returned True."""
        future = in_background(name, work)
        error = future.exception() if wait([future], limit).done else TimeoutError(f"no answer in {limit:g} s")
        if error:
            self._count("unavailable", f"a {name} failed: {_explain(error)}")
        return not error and bool(future.result())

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
        logger.info("the %s backend opened and warmed up in %.0f ms", self.name, 1000 * (time.monotonic() - began))

    def _warm_up(self, backend: Backend) -> dict[Verb, float]:
        limit = max(self._settings.timeout, _LEAST_TO_SET_UP)
        gate = Gate(time.monotonic() + limit)
        seconds: dict[Verb, float] = {}

        def ask(verb: Verb, job: GroupJob) -> None:
            began = time.perf_counter()
            _retried(partial(self._attempt, backend, verb, job, gate, True), gate)
            seconds[verb] = time.perf_counter() - began

        try:
            warming = in_background("warm-up", lambda: warmup.run(ask, self._settings.namespace, backend.can_remove))
            if not wait([warming], limit).done:
                raise TimeoutError(f"its warm-up did not finish in {limit:g} s")
            warming.result()
        finally:
            gate.shut()
        return seconds

    def _attempt(self, backend: Backend, verb: Verb, job: GroupJob, gate: Gate, transient: bool = False) -> None:
        request = Request(verb, job, gate, self._mover, self.name, transient)
        if request.wanted:
            gate.check()
            getattr(backend, verb)(request)
            request._finish_here()


def _retried(attempt: Callable[[], None], gate: Gate) -> None:
    """Run `attempt`, retrying transient errors. The first try skips tenacity, which costs as much as a lookup."""
    try:
        return attempt()
    except _TRANSIENT:
        if not gate.remaining:
            raise
    time.sleep(min(gate.remaining, random.uniform(0, 0.01)))
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(_TRANSIENT),
        wait=tenacity.wait_random_exponential(multiplier=0.02, max=0.1),
        stop=tenacity.stop_after_attempt(_ATTEMPTS - 1) | tenacity.stop_before_delay(gate.remaining),
        reraise=True,
    )(attempt)


def open_tiers(settings: Settings, mover: Mover, metrics: Metrics, lookup_only: bool) -> list[GuardedBackend]:
    """Open the backends in KVC_BACKEND. Raises `BackendUnavailable` if all are down. Any other is retried later."""
    tiers = [GuardedBackend(name, settings, mover, metrics, lookup_only) for name in settings.backend.split(",")]
    down = []
    with ExitStack() as undo:
        for tier in tiers:
            undo.callback(tier.close)
            try:
                tier.open()
            except BackendUnavailable as error:
                down.append(error)
        if len(down) == len(tiers):
            raise BackendUnavailable("; ".join(map(str, down))) from down[0].__cause__
        undo.pop_all()
    for problem in down:
        logger.warning("%s; going on without it until it answers", problem)
    return tiers


def give_up(jobs: Sequence[GroupJob], reason: Reason) -> None:
    """Record `reason` as the failure of every block that is still pending."""
    for job in jobs:
        job.fail(job.pending(), reason)


def _circuit(verb: Verb) -> Verb:
    """Return the circuit for a kind of call. Removals share that of saves, being too rare to close one of their own."""
    return "save" if verb == "remove" else verb


def _corrupt(job: GroupJob) -> int:
    return int(job.failures["corrupt"].sum()) if "corrupt" in job.failures else 0


def _explain(error: BaseException) -> str:
    text = printable(error)
    return text if text and isinstance(error, OSError) else f"{type(error).__name__}: {text}"
