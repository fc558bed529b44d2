"""Gives one tier, in the background, the blocks that it lacks and the tiers before it have."""

import math
import mmap
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from kvconnector.backend import places
from kvconnector.backend.group_job import GroupJob
from kvconnector.backend.places import Places
from kvconnector.base.buffers import Buffers
from kvconnector.base.threads import start_thread
from kvconnector.dispatch.adoption import Sampled
from kvconnector.dispatch.backlog import Backlog, Entry
from kvconnector.dispatch.copies import SLICE_BYTES, Route, Start, first_slice, size_of
from kvconnector.dispatch.guarded_backend import Operation
from kvconnector.telemetry.logs import Warnings
from kvconnector.telemetry.metrics import Metrics

_WORKERS = 8
_DELAY = 0.02  # lets the save's caller go on before any copying competes with it
_OUTPUT_DELAY = 2.0  # a request's generated blocks come a few at a time, and are worth sending together
_RETRY_PAUSE, _MOST_FAILURES = 1.0, 120
_IDLE_SECONDS = 5.0
_LEAST_SLICE = 16 << 20
_SLOW, _FULL, _FAILING, _LATE = "is not keeping up", "is full", "keeps failing", "was still behind at close"
_ADVICE = {
    _SLOW: "if this goes on, compare its speed in `kvconnector bench` with the traffic",
    _FULL: "give the store more room, or let it evict",
    _FAILING: "run `kvconnector doctor`",
    _LATE: "a program that must not lose them can give `close` a longer timeout",
}
_FOREVER = threading.TIMEOUT_MAX / 2


class Feed:
    """Works off the backlog of `route.target`, a slice at a time, on threads that end when there is nothing to do.

    Besides a save's own blocks, it sends those before them that the tier has lost or never had. Without these, no other
    machine could use the save.
    """

    def __init__(self, route: Route, start: Start, metrics: Metrics, timeout: float) -> None:
        self._route, self._start, self._metrics, self._timeout = route, start, metrics, timeout
        self._backlog, self._buffers, self._warnings = Backlog(), Buffers(SLICE_BYTES), Warnings()
        self._lock = threading.Lock()
        self._has_work, self._progressed = threading.Condition(self._lock), threading.Condition(self._lock)
        self._workers = self._busy = self._awaited = 0
        self._wakes_at, self._paused_until = math.inf, 0.0
        self._slice_bytes = SLICE_BYTES
        self._is_closing = self._is_closed = False
        self._dropped = metrics.backlog_dropped(route.target.name)
        metrics.backlog.labels(route.target.name).set_function(lambda: self._backlog.bytes)

    def add(self, job: GroupJob, unsent: Places, sampled: Sampled | None, checked: int) -> None:
        """Queue the `unsent` places of a call's `job`, and a check of its first `checked`. This never waits."""
        prefix = job.prefix
        is_output = prefix._first_block + job.start * job.ratio >= prefix._prompt_tokens // prefix.block_size
        due = time.monotonic() + (_OUTPUT_DELAY if unsent and is_output and not job.awaited else _DELAY)
        entry = Entry(job.as_copy(0), sampled, unsent, checked, due, job.awaited)
        with self._lock:
            dropped = 0 if self._is_closed else self._backlog.add(entry)
            if self._backlog and not self._is_closed:
                self._wake(due)
        self._count_dropped(dropped, _SLOW)

    def restore_head(self, job: GroupJob, sampled: Sampled | None) -> Operation[bool]:
        """Send at once what the tier lacks before `job.start`, and say whether that worked."""
        if not job.start:
            return True
        lacking = yield from self._route.lacking(job, job.start, sampled)
        while lacking:
            wanted = first_slice(job, lacking)
            try:  # not from `_buffers`, for which an operation may not wait
                buffer = memoryview(mmap.mmap(-1, size_of(job, wanted), flags=mmap.MAP_PRIVATE))
            except OSError:
                return False
            written = yield from self._route.copy(job, wanted, sampled, buffer)
            lacking = lacking & ~wanted if written.done() == wanted else None
        return lacking is not None

    @contextmanager
    def giving_way(self) -> Iterator[None]:
        """Begin no slice meanwhile, except for entries that have waited for KVC_TIMEOUT."""
        with self._lock:
            self._awaited += 1
        try:
            yield
        finally:
            with self._lock:
                self._awaited -= 1
                self._has_work.notify_all()

    def settle(self, seconds: float) -> None:
        """Make everything due, and wait up to `seconds` for it, unless the tier is down."""
        with self._lock:
            for entry in self._backlog:
                entry.due = 0
            if self._backlog:
                self._wake(0)
            self._progressed.wait_for(lambda: not (self._backlog and self._route.target.is_up("save")), seconds)

    def forget(self) -> None:
        """Drop the backlog and wait for the slices in flight, so that nothing arrives after the store is cleared."""
        with self._lock:
            self._backlog.clear()
            self._progressed.wait_for(lambda: not self._busy, 2 * self._timeout)

    def close(self, seconds: float) -> None:
        """Send what can be sent within `seconds`, without trying again after a failure, and drop the rest."""
        self._is_closing = True
        self.settle(seconds)
        with self._lock:
            self._is_closed, dropped = True, self._backlog.clear()
            self._has_work.notify_all()
        self._buffers.close()
        self._count_dropped(dropped, _LATE)

    def _wake(self, due: float) -> None:
        """See to it that a worker is free at `due`, if there can be one."""
        if self._workers == self._busy < _WORKERS:
            self._workers += start_thread("feed", self._work)
        elif due < self._wakes_at:
            self._has_work.notify()

    def _work(self) -> None:
        while entry := self._take():
            went_well = False
            try:
                went_well = self._check(entry) if entry.unchecked else self._send(entry)
            finally:
                self._put_back(entry, went_well)
            del entry

    def _take(self) -> Entry | None:
        """Wait for the first urgent entry that is due, or else the oldest. Returns None when the worker should end."""
        idle_until = time.monotonic() + _IDLE_SECONDS
        with self._lock:
            while not self._is_closed:
                now, wait = time.monotonic(), self._timeout if self._awaited else 0
                free = [
                    (max(each.due + wait * (not each.is_urgent), self._paused_until), each)
                    for each in self._backlog
                    if not each.is_taken
                ]
                if ready := [entry for due, entry in free if due <= now]:
                    entry = next((entry for entry in ready if entry.is_urgent), ready[0])
                    entry.is_taken, self._busy, self._wakes_at = True, self._busy + 1, math.inf
                    if not self._route.target.is_up("save"):  # one entry is enough to find out whether it is back
                        self._paused_until = now + _RETRY_PAUSE
                    if len(free) > 1:
                        self._wake(0)
                    return entry
                if not free and now >= idle_until:
                    break
                self._wakes_at = min((due for due, _ in free), default=idle_until)
                del free
                self._has_work.wait(self._wakes_at - now)
            self._workers, self._wakes_at = self._workers - 1, math.inf
            if not self._workers:
                self._buffers.close()
            return None

    def _check(self, entry: Entry) -> bool:
        operation = self._route.lacking(entry.job, entry.unchecked, entry.sampled)
        if (lacking := self._start(operation, self._timeout).result()) is None:
            return False
        with self._lock:
            entry.unchecked = 0
            self._backlog.set_unsent(entry, entry.unsent | lacking)
            dropped = self._backlog.trim()
        self._count_dropped(dropped, _SLOW)
        return True

    def _send(self, entry: Entry) -> bool:
        with self._lock:
            job = entry.job
            wanted = first_slice(job, entry.unsent, self._slice_bytes)
        try:
            with self._buffers.lend(size_of(job, wanted), _FOREVER) as buffer:
                if entry not in self._backlog:
                    return True
                operation = self._route.copy(job, wanted, entry.sampled, buffer)
                written = self._start(operation, self._timeout).result()
        except OSError:  # no memory could be mapped
            return False
        for tier, stored in written.tiers.items():
            self._metrics.saved(tier).inc(stored.bit_count() * job.scope.layout.block_size)
        # On a slow link, a smaller slice gets through before the deadline.
        factor = 0.5 if "timeout" in written.failures else 1.25
        self._slice_bytes = min(max(_LEAST_SLICE, int(self._slice_bytes * factor)), SLICE_BYTES)
        lost = wanted & ~written.wanted | written.pending() & written.failures.get("full", 0)
        with self._lock:
            if lost and job.window_blocks is None:
                lost = entry.unsent & -1 << places.first(lost) & ~written.done()
            self._backlog.set_unsent(entry, entry.unsent & ~written.done() & ~lost)
        self._count_dropped(size_of(job, lost), _FULL if "full" in written.failures else _SLOW)
        return bool(written.done() or lost)

    def _put_back(self, entry: Entry, went_well: bool) -> None:
        dropped = 0
        with self._lock:
            entry.is_taken, self._busy = False, self._busy - 1
            entry.failures = 0 if went_well else entry.failures + 1
            if not went_well:
                entry.due = time.monotonic() + _RETRY_PAUSE
            if not (entry.unsent or entry.unchecked) or entry.failures >= (1 if self._is_closing else _MOST_FAILURES):
                dropped = self._backlog.remove(entry)
            self._progressed.notify_all()
        self._count_dropped(dropped, _FAILING)

    def _count_dropped(self, size: int, cause: str) -> None:
        if size:
            self._dropped.inc(size)
            problem = f"{self._route.target.name} {cause}, so it lacks some blocks until a later request saves them"
            self._warnings.warn(cause, f"{problem}: {_ADVICE[cause]}")
