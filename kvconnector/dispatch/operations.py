"""Defines what a lookup, a load, a save and a prefetch each do across the tiers."""

import functools
import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from kvconnector.backend import places
from kvconnector.backend.group_job import GroupJob, count_pending, count_unanswered
from kvconnector.backend.request import Verb
from kvconnector.backend.result import Reason, Transfer
from kvconnector.dispatch import cuts
from kvconnector.dispatch.adoption import Adoptions, Sampled
from kvconnector.dispatch.audit import Comparison, Reporter
from kvconnector.dispatch.catalog import CatalogWriter
from kvconnector.dispatch.guarded_backend import GuardedBackend, Operation, Step
from kvconnector.memory.mover import Mover
from kvconnector.telemetry.metrics import Metrics

_FILL_SHARE = 0.02  # of KVC_TIMEOUT: the least time that a load allows for filling a faster tier


@dataclass
class Span:
    """Blocks `start` to `end` of a prefix, and their jobs. Every cache group allows a cut after each `step` blocks."""

    jobs: Sequence[GroupJob]
    start: int
    end: int
    step: int
    sampled: Sampled | None = None
    is_identified: bool = True  # False while the model's digest is being computed, when no backend may be asked

    def restorable(self, jobs: Sequence[GroupJob]) -> int:
        return cuts.restorable(jobs, self.start, self.end, self.step)


@dataclass(frozen=True)
class Operations:
    """The operations of one connector. `tiers` are its backends, fastest first.

    Each operation is a generator that yields the steps for the runner to take, and returns the call's result.
    """

    tiers: Sequence[GuardedBackend]
    metrics: Metrics
    mover: Mover
    catalogs: Mapping[GuardedBackend, CatalogWriter]
    timeout: float
    _adoptions: Adoptions = field(default_factory=Adoptions)
    _reporter: Reporter = field(default_factory=Reporter)

    def adopt(self, sampled: Sampled) -> Operation[None]:
        for tier in self.tiers:
            yield from self._adoptions.allows(tier, sampled, tier is not self.tiers[-1])

    def lookup(self, span: Span, counted: bool = True, stops_early: bool = True) -> Operation[int]:
        began = time.monotonic()
        for tier in self._tiers(span):
            yield from self._read(tier, "lookup", span.jobs, span.sampled, stops_early)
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
        if any(job.window_blocks for job in jobs):
            # Which blocks of a window group are needed depends on the cut, so that has to be found first.
            for tier in self._tiers(span):
                yield from self._read(tier, "lookup", jobs, span.sampled, stops_early=True)
            goal = span.restorable(jobs)
            reason = cuts.first_failure(jobs, goal, reason)
            jobs = [job.only(cuts.needed_at(job, goal)) for job in jobs]
        fills: list[Step] = []
        for tier in self._tiers(span):
            yield from self._read(tier, "load", jobs, span.sampled)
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
            yield from self._run_step(replace(fill, fill_seconds=seconds))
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
        for tier in tiers:
            # Every tier is given all the blocks. A fault in one does not count where another has stored the block.
            outcomes = [job.only(job.wanted) for job in span.jobs]
            yield from self._run_step(Step(tier, "save", outcomes, has_fallback=tier is not tiers[-1]))
            for job, outcome in zip(span.jobs, outcomes, strict=True):
                job.tiers.update(outcome.tiers)
                for fault, failed in outcome.failures.items():
                    job.fail(failed, fault)
        cut = cuts.stored(span.jobs, span.start, span.end, span.step)
        reason = cuts.first_failure(span.jobs, cut, "unavailable") if cut < span.end else None
        saved = cuts.transfer(span.jobs, span.start, cut, reason)
        for name, blocks in saved.by_tier.items():
            self.metrics.saved(name).inc(blocks * span.jobs[0].prefix.block_size)
        self._record("save", began, reason, span.jobs)
        return saved

    def prefetch(self, span: Span) -> Operation[None]:
        for tier in self._tiers(span):
            yield Step(tier, "prefetch", span.jobs)

    def _tiers(self, span: Span) -> Sequence[GuardedBackend]:
        return self.tiers if span.is_identified else ()

    def _read(
        self,
        tier: GuardedBackend,
        verb: Verb,
        jobs: Sequence[GroupJob],
        sampled: Sampled | None,
        stops_early: bool = False,
    ) -> Operation[None]:
        """Look up or load from one backend, including the blocks that this model has adopted there."""
        is_last, failed = tier is self.tiers[-1], count_unanswered(jobs) if sampled else 0
        yield from self._run_step(step := Step(tier, verb, jobs, not is_last, stops_early and is_last))
        if not (sampled and step.has_work()) or count_unanswered(jobs) > failed:
            return
        if (yield from self._adoptions.allows(tier, sampled, step.has_fallback)):
            # The chain's later blocks may be stored under the full digest again, and so on.
            views = [sampled.view(number, job) for number, job in enumerate(jobs)]
            for each in itertools.cycle((replace(step, jobs=views), step)):
                pending = count_pending(jobs)
                yield from self._run_step(each)
                if count_pending(jobs) == pending:
                    return

    def _run_step(self, step: Step) -> Operation[None]:
        """Take `step`, and add to the tier's catalog each scope for which it loaded or saved a block."""
        catalog = None if step.verb == "lookup" else self.catalogs.get(step.tier)
        due = [(job, job.done()) for job in step.jobs if catalog.is_due(job.scope)] if catalog else ()
        yield step
        for job, done_before in due:
            if catalog and job.done() != done_before:
                catalog.add(job.scope)

    def _audit(self, span: Span, until: float) -> Operation[None]:
        """Compare the stored blocks with the engine's and, if any differs, remove them all for the save to replace."""
        comparisons = []
        for number, job in enumerate(span.jobs):
            if (comparison := Comparison.of(job)) is None:
                self._reporter.cannot_compare(job)
                continue
            comparisons.append(comparison)
            sampled = span.sampled and replace(span.sampled, scopes=span.sampled.scopes[number:])
            for chosen in comparison.rounds:
                if time.monotonic() > until:
                    break
                stored = comparison.scratch_job(chosen)
                for tier in self.tiers:
                    yield from self._read(tier, "load", [stored], sampled)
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
            if span.sampled and (yield from self._adoptions.allows(tier, span.sampled, False)):
                jobs += [span.sampled.view(number, job.only(job.wanted)) for number, job in enumerate(jobs)]
            yield Step(tier, "save", (), extra_work=functools.partial(tier.call, "remove", jobs))

    def _record(self, operation: str, began: float, reason: Reason | None, moved: Sequence[GroupJob] = ()) -> None:
        self.metrics.seconds(operation).observe(time.monotonic() - began)
        if reason:
            self.metrics.cut_short(operation, reason).inc()
        for job in moved:
            self.metrics.bytes(operation).inc(job.done().bit_count() * job.scope.layout.block_bytes)
