"""Chooses a GPU's copy path: the fastest that passes its proof, and the next simpler one if that later fails."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial

from kvconnector.base.threads import in_background
from kvconnector.memory.gate import Gate
from kvconnector.memory.gpu import proof
from kvconnector.memory.gpu.device import DeviceMemory, Runtime
from kvconnector.memory.gpu.driver import DriverError
from kvconnector.memory.gpu.route import CopyPath, Route
from kvconnector.memory.host import Batch, HostCopy
from kvconnector.memory.kernel import Int64s, Mask
from kvconnector.settings import Settings
from kvconnector.telemetry.logs import logger, printable
from kvconnector.telemetry.metrics import Metrics

PROOF_SECONDS = 30.0  # for each path, with compiling
_RETRY_SECONDS = 60.0  # before the paths are tried again when none worked; it doubles each time
_POLL_SECONDS = 0.05
_CLOSE_SECONDS = 0.5


class Gpu:
    """The copies of one connector to and from one device."""

    def __init__(self, runtime: Runtime, host: HostCopy, settings: Settings, metrics: Metrics) -> None:
        self._new_route = partial(Route, runtime=runtime, host=host, settings=settings)
        self._name, self._metrics = str(runtime.device), metrics
        is_ring = settings.gpu_path == "direct" and not settings.gpu_registered_size
        self._first = CopyPath.RING if is_ring else CopyPath(settings.gpu_path)
        self._route = self._new_route(self._first)
        self._retry_at, self._retry_seconds = math.inf, _RETRY_SECONDS
        self._gave_wrong_results = False
        self._proofs: dict[tuple[Route, int], tuple[Future[None], float]] = {}  # by unit, each with its deadline
        self._announced: Route | None = None
        self._lock = threading.Lock()
        self.failures: dict[CopyPath, str] = {}
        """Why each path that was given up failed."""

    def warm_up(self, memory: DeviceMemory | None = None) -> CopyPath:
        """Wait until a path has been proved for `memory`, or for a usual cache, and return it."""
        route = self._proved(Gate(math.inf), memory.unit if memory else 4)
        if memory:
            with suppress(RuntimeError):  # such as a lack of memory; the first transfer tries again
                route.lay_out(memory)
        return route.path

    def move(
        self,
        gate: Gate,
        memory: DeviceMemory,
        blocks: Int64s,
        batch: Batch,
        inside: Callable[[Callable[[], Mask]], Mask],
    ) -> Mask:
        """Copy between `blocks` and the batch, and return which succeeded. `inside` runs a copy inside the gate."""
        while (route := self._proved(gate, memory.unit)).path is not CopyPath.OFF:
            route.lay_out(memory)
            try:
                with route.turn(gate, batch.expected is not None):
                    if route is self._route:
                        return inside(partial(route.run, gate, memory, blocks, batch))
            except DriverError as error:
                self._step_down(route, str(error))
        raise RuntimeError(f"no way to copy to or from {self._name} works")

    def close(self) -> None:
        with self._lock:
            route, self._route = self._route, self._new_route(CopyPath.OFF)
            self._announced, self._retry_at = self._route, math.inf
        wait([in_background("gpu-close", route.close)], _CLOSE_SECONDS)

    def _proved(self, gate: Gate, unit: int) -> Route:
        with self._lock:
            if time.monotonic() >= self._retry_at:
                self._route, self._retry_at, self.failures = self._new_route(self._first), math.inf, {}
        while (route := self._route).path is not CopyPath.OFF:
            with self._lock:
                if route is not self._route:
                    continue
                if (route, unit) not in self._proofs:
                    deadline, work = time.monotonic() + PROOF_SECONDS, partial(proof.run, route, unit, PROOF_SECONDS)
                    self._proofs[route, unit] = in_background("gpu-proof", work), deadline
                result, deadline = self._proofs[route, unit]
            while not result.done() and not wait([result], _POLL_SECONDS).done and time.monotonic() < deadline:
                gate.check()
            if not result.done():
                self._step_down(route, f"its warm-up did not finish in {PROOF_SECONDS:g} s")
            elif error := result.exception():
                self._gave_wrong_results |= isinstance(error, proof.WrongResult)
                self._step_down(route, f"{type(error).__name__}: {str(error).strip()[-300:]}")
            else:
                break
        if route is not self._announced:
            self._announce(route)
        return route

    def _step_down(self, route: Route, reason: str) -> None:
        """Give `route` up. The next one has buffers of its own, because a proof that hangs keeps those of this one."""
        with self._lock:
            if route is not self._route:
                return
            self.failures[route.path] = printable(reason)
            self._route = self._new_route(list(CopyPath)[list(CopyPath).index(route.path) + 1])
            self._proofs.clear()  # an error's traceback holds the scratch memory
            if self._route.path is CopyPath.OFF and not self._gave_wrong_results:  # a lack of memory or time may pass
                self._retry_at, self._retry_seconds = time.monotonic() + self._retry_seconds, 2 * self._retry_seconds
        in_background("gpu-close", route.close)

    def _announce(self, route: Route) -> None:
        with self._lock:
            if route is self._announced or route is not self._route:
                return
            self._announced = route
        for path in CopyPath:
            self._metrics.gpu_path.labels(self._name, path.value).set(path is route.path)
        registered = self._metrics.gpu_registered.labels(self._name)
        registered.set_function(lambda: route.registrations.bytes if route.registrations else 0)
        if self.failures:
            logger.warning("%s", describe(self._name, route.path, self.failures))
        else:
            logger.info("%s", describe(self._name, route.path, self.failures))


def describe(device: str, path: CopyPath, failures: dict[CopyPath, str]) -> str:
    """Return a sentence that says which path `device` uses, and why no faster one."""
    by_reason: dict[str, list[str]] = {}
    for failed, reason in failures.items():
        by_reason.setdefault(reason, []).append(failed.value)
    why = "".join(f"; {' and '.join(names)} failed ({reason})" for reason, names in by_reason.items())
    if path is CopyPath.OFF:
        return f"no copy path works on {device}, so nothing is saved or loaded{why}"
    return f"{device} uses the {path.value} copy path{why}"
