"""Brings a queued request's blocks from the later tiers into the first."""

import functools
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from kvconnector.backend import places
from kvconnector.backend.group_job import GroupJob
from kvconnector.backend.places import Places
from kvconnector.base.buffers import Buffers
from kvconnector.dispatch import cuts
from kvconnector.dispatch.copies import SLICE_BYTES, Route, Start, first_slice, size_of
from kvconnector.dispatch.guarded_backend import Operation, Step
from kvconnector.dispatch.span import Span
from kvconnector.dispatch.tiers import Tiers
from kvconnector.memory.gate import Gate
from kvconnector.settings import Settings


class Fetcher:
    """Copies a slice for every shard, has the first tier's own prefetch hold it, and goes on with the next.

    That prefetch waits while the tier has no room to hold more, so a long queue does not flood the tier.
    """

    def __init__(self, tiers: Tiers, start: Start, settings: Settings) -> None:
        self._route, self._start, self._settings = Route(tiers, tiers.backends[1:], tiers.backends[0]), start, settings
        self._buffers, self._lock = Buffers(SLICE_BYTES), threading.Lock()
        self._overtaken: dict[bytes, set[Future[None]]] = {}  # by prompt: done once a load has begun

    @contextmanager
    def step(self, span: Span) -> Iterator[Step]:
        """Give the step that fetches the blocks of `span`. A load of the same prompt that begins meanwhile ends it."""
        prompt, overtaken = span.jobs[0].prefix._prompt_key, Future[None]()
        with self._lock:
            self._overtaken.setdefault(prompt, set()).add(overtaken)
        try:
            work = functools.partial(self._fetch, span, overtaken)
            yield Step(self._route.target, "prefetch", (), extra_work=work)
        finally:
            with self._lock:
                self._overtaken[prompt].remove(overtaken)
                if not self._overtaken[prompt]:
                    del self._overtaken[prompt]

    def note_load(self, span: Span) -> None:
        """End the fetches for this load's prompt, or both would read the same blocks."""
        for overtaken in tuple(self._overtaken.get(span.jobs[0].prefix._prompt_key, ())):
            with suppress(InvalidStateError):
                overtaken.set_result(None)

    def close(self) -> None:
        self._buffers.close()

    def _fetch(self, span: Span, overtaken: Future[None], gate: Gate) -> None:
        hint, timeout = span.jobs[0].hint, self._settings.timeout
        assert hint is not None

        def run(operation: Operation[Any], seconds: float) -> Any:
            """Return the operation's result, or None once the prefetch has ended."""
            if gate.remaining and not overtaken.done():
                call = self._start(operation, seconds)
                wait([call.future, overtaken, hint.withdrawn], gate.remaining, FIRST_COMPLETED)
                return call.result() if call.end_by(time.monotonic()) else None
            return None

        lacking: dict[GroupJob, Places] = run(self._locate(span), timeout) or {}
        while any(lacking.values()):
            copied = []
            for number, (job, rest) in enumerate(lacking.items()):
                if rest:
                    wanted, sampled = first_slice(job, rest), span.sampled and span.sampled.of_job(number)
                    with self._buffers.lend(size_of(job, wanted), gate.remaining) as buffer:
                        outcome = run(self._route.copy(job, wanted, sampled, buffer), timeout)
                    if not outcome or outcome.done() != wanted:
                        return
                    lacking[job] = rest & ~wanted
                    copied.append(replace(job.only(wanted), hint=hint, start=places.first(wanted)))
            if not run(self._hold(copied), self._settings.prefetch_timeout):
                return

    def _locate(self, span: Span) -> Operation[dict[GroupJob, Places]]:
        """Return for each job the places that the request's hit needs, and that only a later tier has."""
        tiers, jobs = self._route.tiers, [job.as_copy(job.wanted, is_exact=False) for job in span.jobs]
        yield from tiers.read(self._route.target, "lookup", jobs, span.sampled)
        far = [job.lacking() for job in jobs]
        for source in self._route.sources if any(far) else ():
            yield from tiers.find_cut(source, span, jobs)
        cut = span.restorable(jobs)
        return {given: rest & cuts.needed_at(job, cut) for given, job, rest in zip(span.jobs, jobs, far, strict=True)}

    def _hold(self, jobs: Sequence[GroupJob]) -> Operation[bool]:
        yield Step(self._route.target, "prefetch", jobs)
        return not any(job.failures for job in jobs)
