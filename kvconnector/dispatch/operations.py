"""Defines what a lookup, a load, a save and a prefetch each do across the tiers."""

import functools
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from kvconnector.backend import places
from kvconnector.backend.group_job import GroupJob
from kvconnector.backend.places import Places
from kvconnector.backend.result import Reason, Transfer
from kvconnector.dispatch import cuts
from kvconnector.dispatch.adoption import Sampled
from kvconnector.dispatch.audit import Comparison, Reporter
from kvconnector.dispatch.feed import Feed
from kvconnector.dispatch.fetch import Fetcher
from kvconnector.dispatch.guarded_backend import GuardedBackend, Operation, Step
from kvconnector.dispatch.span import Span
from kvconnector.dispatch.tiers import Tiers
from kvconnector.memory.mover import Mover
from kvconnector.telemetry.metrics import Metrics

_FILL_SHARE = 0.02  # of KVC_TIMEOUT: the least time that a load allows for filling a faster tier


@dataclass(frozen=True)
class Operations:
    """The operations of one connector. Every tier but the first has one of `feeds`.

    Each operation is a generator that yields the steps for the runner to take, and returns the call's result.
    """

    _steps: Tiers
    feeds: Mapping[GuardedBackend, Feed]
    fetcher: Fetcher | None
    metrics: Metrics
    mover: Mover
    timeout: float
    _reporter: Reporter = field(default_factory=Reporter)

    @property
    def tiers(self) -> Sequence[GuardedBackend]:
        """The backends, fastest first."""
        return self._steps.backends

    def adopt(self, sampled: Sampled) -> Operation[None]:
        for tier in self.tiers:
            yield from self._steps.adoptions.allows(tier, sampled, tier is not self.tiers[-1])

    def lookup(self, span: Span, counted: bool = True, stops_early: bool = True) -> Operation[int]:
        began = time.monotonic()
        for tier in self._tiers(span):
            if stops_early:
                yield from self._steps.find_cut(tier, span, span.jobs)
            else:
                yield from self._steps.read(tier, "lookup", span.jobs, span.sampled)
        cut = span.restorable(span.jobs)
        if counted:
            block_size = span.jobs[0].prefix.block_size
            self.metrics.asked.inc((span.end - span.start) * block_size)
            if cut > span.start:
                self.metrics.matched.inc((cut - span.start) * block_size)
            self._record("lookup", began, cuts.first_failure(span.jobs, cut, "miss") if cut < span.end else None)
        return cut - span.start

    def locate(self, span: Span) -> Operation[Transfer]:
        cut = span.start + (yield from self.lookup(span))
        reason = cuts.first_failure(span.jobs, cut, "miss") if cut < span.end else None
        return cuts.transfer(span.jobs, span.start, cut, reason)

    def load(self, span: Span) -> Operation[Transfer]:
        began, jobs, goal = time.monotonic(), span.jobs, span.end
        reason: Reason = "miss"
        for job in jobs:
            job.dates.is_loaded = True
        if self.fetcher:
            self.fetcher.note_load(span)
        if any(job.window_blocks for job in jobs):
            # Which blocks of a window group are needed depends on the cut, so that has to be found first.
            for tier in self._tiers(span):
                yield from self._steps.find_cut(tier, span, jobs)
            goal = span.restorable(jobs)
            reason = cuts.first_failure(jobs, goal, reason)
            jobs = [job.only(cuts.needed_at(job, goal)) for job in jobs]
        fills: list[Step] = []
        for tier in self._tiers(span):
            yield from self._steps.read(tier, "load", jobs, span.sampled)
            # Only blocks that this tier answered for are copied into it. If it just timed out, it would do so again.
            if tier is not self.tiers[-1]:
                fills.append(Step(tier, "save", [job.only(job.lacking()) for job in jobs]))
        cut = span.restorable(jobs)
        reason = cuts.first_failure(jobs, cut, reason)
        loaded = cuts.transfer(jobs, span.start, cut, reason if cut < span.end else None)
        # A fill reads the engine's blocks, so the result has to wait for it. It may take as long as the load did.
        seconds = max(time.monotonic() - began, self.timeout * _FILL_SHARE)
        for fill in fills:
            for lacking, job in zip(fill.jobs, jobs, strict=True):
                lacking.wanted &= cuts.needed_at(job, cut)
            yield from self._steps.take(replace(fill, fill_seconds=seconds))
        if jobs[0].prefix._is_hashed and cut > span.start and not jobs[0].prefix._limits:
            self._check_later_tiers(span, jobs, cut)
        reused = loaded.head(max(0, jobs[0].prefix.reusable(cut) - span.start))
        for counter, transfer in ((self.metrics.loaded, loaded), (self.metrics.reused, reused)):
            for name, blocks in transfer.by_tier.items():
                counter(name).inc(blocks * jobs[0].prefix.block_size)
        self._record("load", began, loaded.reason, jobs)
        return loaded

    def save(self, span: Span, audit_seconds: float = 0) -> Operation[Transfer]:
        began, tiers = time.monotonic(), self._tiers(span)
        if audit_seconds and tiers:
            yield from self._audit(span, began + audit_seconds)
        for tier in tiers[:1]:
            yield from self._save_to(tier, span, [job.wanted for job in span.jobs])
        for tier in tiers[1:]:
            yield from self._save_to_later(tier, span)
        cut = cuts.stored(span.jobs, span.start, span.end, span.step)
        reason = cuts.first_failure(span.jobs, cut, "unavailable") if cut < span.end else None
        saved = cuts.transfer(span.jobs, span.start, cut, reason)
        for name, blocks in saved.by_tier.items():
            self.metrics.saved(name).inc(blocks * span.jobs[0].prefix.block_size)
        self._record("save", began, reason, span.jobs)
        return saved

    def prefetch(self, span: Span) -> Operation[None]:
        with self.fetcher.step(span) if self.fetcher and span.is_identified else nullcontext() as fetch:
            for tier in self._tiers(span):
                yield Step(tier, "prefetch", span.jobs)
            if fetch:
                yield fetch

    def _tiers(self, span: Span) -> Sequence[GuardedBackend]:
        return self.tiers if span.is_identified else ()

    def _save_to(self, tier: GuardedBackend, span: Span, wanted: Sequence[Places]) -> Operation[list[Places]]:
        """Save each job's `wanted` places in one tier, and return those that it stored."""
        # A fault in one tier does not count where another has stored the block.
        outcomes = [job.only(some) for job, some in zip(span.jobs, wanted, strict=True)]
        yield from self._steps.take(Step(tier, "save", outcomes, has_fallback=tier is not self.tiers[-1]))
        for job, outcome in zip(span.jobs, outcomes, strict=True):
            job.tiers.update(outcome.tiers)
            for fault, failed in outcome.failures.items():
                job.fail(failed, fault)
        return [outcome.done() for outcome in outcomes]

    def _save_to_later(self, tier: GuardedBackend, span: Span) -> Operation[None]:
        """Save to a tier after the first, or leave to its feed what the earlier tiers have and nobody waits for."""
        feed, is_awaited = self.feeds[tier], span.jobs[0].awaited
        sampled = [span.sampled and span.sampled.of_job(number) for number in range(len(span.jobs))]
        later = [job.done() if tier.backend_class.write_behind else 0 for job in span.jobs]
        unchecked = [job.start for job in span.jobs]
        with feed.giving_way() if is_awaited else nullcontext():
            for number, job in enumerate(span.jobs if is_awaited else ()):
                if (yield from feed.restore_head(job, sampled[number])):
                    unchecked[number] = 0
            now = [job.wanted & ~(0 if is_awaited else rest) for job, rest in zip(span.jobs, later, strict=True)]
            stored = yield from self._save_to(tier, span, now)
        for number, job in enumerate(span.jobs):
            unsent = later[number] & ~stored[number]
            # Some stores refuse the blocks of a chain whose head they lack, so the check covers those too.
            feed.add(job, unsent, sampled[number], unchecked[number] and (job.start if unsent else job.length))

    def _check_later_tiers(self, span: Span, jobs: Sequence[GroupJob], cut: int) -> None:
        """Have the feeds check a loaded chain of hashes. A later save would not name these blocks, but needs them."""
        for tier, feed in self.feeds.items():
            for number, job in enumerate(jobs):
                if job.done() != job.tiers.get(tier.name):
                    feed.add(job, 0, span.sampled and span.sampled.of_job(number), cut // job.ratio)

    def _audit(self, span: Span, until: float) -> Operation[None]:
        """Compare the stored blocks with the engine's and, if any differs, remove them all for the save to replace."""
        comparisons = []
        for number, job in enumerate(span.jobs):
            if (comparison := Comparison.of(job)) is None:
                self._reporter.cannot_compare(job)
                continue
            comparisons.append(comparison)
            sampled = span.sampled and span.sampled.of_job(number)
            for chosen in comparison.rounds:
                if time.monotonic() > until:
                    break
                stored = comparison.scratch_job(chosen)
                for tier in self.tiers:
                    yield from self._steps.read(tier, "load", [stored], sampled)
                if stored.done():
                    compare = functools.partial(comparison.compare, stored, self.mover)
                    yield Step(self.tiers[0], "save", (), extra_work=compare)
                if stored.pending() and job.window_blocks is None:
                    break
        self.metrics.audited.inc(sum(comparison.compared for comparison in comparisons))
        self.metrics.mismatched.inc(sum(comparison.mismatched for comparison in comparisons))
        if not (wrong := [comparison for comparison in comparisons if comparison.mismatched]):
            return
        adopted = span.sampled.scopes[span.jobs.index(wrong[0].job) :][:1] if span.sampled else ()
        self._reporter.mismatch(wrong[0], adopted, [tier.name for tier in self.tiers if not tier.can_remove])
        for tier in (tier for tier in self.tiers if tier.can_remove):
            # This includes a window group's holes, as any block stored there belongs to the same wrong chain.
            jobs = [job.only(places.between(job.start, job.length)) for job in span.jobs]
            if span.sampled and (yield from self._steps.adoptions.allows(tier, span.sampled, False)):
                jobs += [span.sampled.view(number, job.only(job.wanted)) for number, job in enumerate(jobs)]
            yield Step(tier, "save", (), extra_work=functools.partial(tier.call, "remove", jobs))

    def _record(self, operation: str, began: float, reason: Reason | None, moved: Sequence[GroupJob] = ()) -> None:
        self.metrics.seconds(operation).observe(time.monotonic() - began)
        if reason:
            self.metrics.cut_short(operation, reason).inc()
        for job in moved:
            self.metrics.bytes(operation).inc(job.done().bit_count() * job.scope.layout.block_bytes)
