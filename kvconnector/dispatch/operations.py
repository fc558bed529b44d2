"""What a lookup, a load, a save and a prefetch each do across the tiers."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kvconnector import groups
from kvconnector.adoption import Adoptions, Sampled
from kvconnector.audit import Comparison, Reporter
from kvconnector.calls import Plan, Step
from kvconnector.metrics import Metrics
from kvconnector.part import Part
from kvconnector.request import Verb
from kvconnector.result import Reason, Transfer
from kvconnector.tier import Tier
from kvconnector.transfer.mover import Mover


@dataclass(frozen=True)
class Span:
    """Blocks `start` to `end` of a prefix, which every group can be cut within after each `step` blocks."""

    parts: Sequence[Part]
    start: int
    end: int
    step: int
    sampled: Sampled | None = None
    is_identified: bool = True  # else the model's digest is not known yet, and no tier may be asked

    def restorable(self, parts: Sequence[Part]) -> int:
        return groups.restorable(parts, self.start, self.end, self.step)


@dataclass(frozen=True)
class Plans:
    """The plans of one connector, whose tiers run from fast to slow."""

    tiers: Sequence[Tier]
    metrics: Metrics
    mover: Mover
    _adoptions: Adoptions = field(default_factory=Adoptions)
    _reporter: Reporter = field(default_factory=Reporter)

    def adopt(self, sampled: Sampled) -> Plan[None]:
        for tier in self.tiers:
            yield from self._adoptions.allows(tier, sampled, tier is not self.tiers[-1])

    def lookup(self, span: Span, counted: bool = True) -> Plan[int]:
        began = time.monotonic()
        for tier in self._tiers(span):
            yield from self._read(tier, "lookup", span.parts, span.sampled)
        cut = span.restorable(span.parts)
        if counted:
            block_size = span.parts[0].prefix.block_size
            self.metrics.asked.inc((span.end - span.start) * block_size)
            self.metrics.matched.inc((cut - span.start) * block_size)
            self._record("lookup", began, groups.first_failure(span.parts, cut, "miss") if cut < span.end else None)
        return cut - span.start

    def load(self, span: Span) -> Plan[Transfer]:
        began, parts, goal = time.monotonic(), span.parts, span.end
        reason: Reason = "miss"
        if any(part.window_blocks for part in parts):
            # Which blocks of a window group are needed depends on the cut, so that has to be found first.
            for tier in self._tiers(span):
                yield from self._read(tier, "lookup", parts, span.sampled)
            goal = span.restorable(parts)
            reason = groups.first_failure(parts, goal, reason)
            parts = [part.only(groups.needed_at(part, goal)) for part in parts]
        fills: list[Step] = []
        for tier in self._tiers(span):
            yield from self._read(tier, "load", parts, span.sampled)
            # A tier that has just failed to answer would keep the loaded blocks waiting for a second time.
            fills.append(Step(tier, "save", [part.only(part.lacking()) for part in parts]))
        cut = span.restorable(parts)
        reason = groups.first_failure(parts, cut, reason)
        loaded = groups.transfer(parts, span.start, cut, reason if cut < span.end else None)
        for fill in fills[:-1]:
            for lacking, part in zip(fill.parts, parts, strict=True):
                lacking.wanted &= groups.needed_at(part, cut)
            yield fill
        reused = loaded.head(max(0, parts[0].prefix.reusable(cut) - span.start))
        for counter, transfer in ((self.metrics.loaded, loaded), (self.metrics.reused, reused)):
            for name, blocks in transfer.by_tier.items():
                counter.labels(name).inc(blocks * parts[0].prefix.block_size)
        self._record("load", began, loaded.reason, parts)
        return loaded

    def save(self, span: Span, audit_seconds: float = 0) -> Plan[Transfer]:
        began, tiers = time.monotonic(), self._tiers(span)
        if audit_seconds and tiers:
            yield from self._audit(span, began + audit_seconds)
        visits = [self._step(tier, "save", [part.only(part.wanted) for part in span.parts]) for tier in tiers]
        yield from visits
        for visit in visits:
            for part, outcome in zip(span.parts, visit.parts, strict=True):
                part.tiers.update(outcome.tiers)
                for fault, places in outcome.failures.items():
                    part.fail(places, fault)
        cut = groups.stored(span.parts, span.start, span.end, span.step)
        reason = groups.first_failure(span.parts, cut, "unavailable") if cut < span.end else None
        saved = groups.transfer(span.parts, span.start, cut, reason)
        for name, blocks in saved.by_tier.items():
            self.metrics.saved.labels(name).inc(blocks * span.parts[0].prefix.block_size)
        self._record("save", began, reason, span.parts)
        return saved

    def prefetch(self, span: Span) -> Plan[None]:
        for tier in self._tiers(span):
            yield Step(tier, "prefetch", span.parts)

    def _tiers(self, span: Span) -> Sequence[Tier]:
        return self.tiers if span.is_identified else ()

    def _read(self, tier: Tier, verb: Verb, parts: Sequence[Part], sampled: Sampled | None) -> Plan[None]:
        """Look up or load from one tier, also among the blocks that this model has adopted there."""
        step, failed = self._step(tier, verb, parts), _count_failed(parts) if sampled else 0
        yield step
        if not (sampled and step.has_work) or _count_failed(parts) > failed:
            return
        if (yield from self._adoptions.allows(tier, sampled, step.has_fallback)):
            done = _count_done(parts)
            yield replace(step, parts=[sampled.view(number, part) for number, part in enumerate(parts)])
            if _count_done(parts) > done:
                yield step  # an adopted chain goes on under the full digest

    def _audit(self, span: Span, until: float) -> Plan[None]:
        """Compare the stored blocks with the engine's and, if any differs, remove them all for the save to replace."""
        comparisons = []
        for number, part in enumerate(span.parts):
            if (comparison := Comparison.of(part)) is None:
                self._reporter.cannot_compare(part)
                continue
            comparisons.append(comparison)
            sampled = span.sampled and replace(span.sampled, scopes=span.sampled.scopes[number:])
            for places in comparison.rounds:
                if time.monotonic() > until:
                    break
                stored = comparison.scratch_part(places)
                for tier in self.tiers:
                    yield from self._read(tier, "load", [stored], sampled)
                if stored.done().any():
                    compare = functools.partial(comparison.compare, stored, self.mover)
                    yield Step(self.tiers[0], "save", (), errand=compare)
                if stored.pending().any() and part.window_blocks is None:
                    break
        self.metrics.audited.inc(sum(comparison.compared for comparison in comparisons))
        self.metrics.mismatched.inc(sum(comparison.mismatched for comparison in comparisons))
        if not (wrong := [comparison for comparison in comparisons if comparison.mismatched]):
            return
        adopted = span.sampled.scopes[span.parts.index(wrong[0].part) :][:1] if span.sampled else ()
        self._reporter.mismatch(wrong[0], adopted, [tier.name for tier in self.tiers if not tier.can_remove])
        for tier in (tier for tier in self.tiers if tier.can_remove):
            # A window group's holes too: what is stored there belongs to the same wrong chain.
            parts = [part.only(np.arange(len(part.wanted)) >= part.start) for part in span.parts]
            if span.sampled and (yield from self._adoptions.allows(tier, span.sampled, False)):
                parts += [span.sampled.view(number, part.only(part.wanted)) for number, part in enumerate(parts)]
            yield Step(tier, "save", (), errand=functools.partial(tier.call, "remove", parts))

    def _step(self, tier: Tier, verb: Verb, parts: Sequence[Part]) -> Step:
        return Step(tier, verb, parts, has_fallback=tier is not self.tiers[-1])

    def _record(self, operation: str, began: float, reason: Reason | None, moved: Sequence[Part] = ()) -> None:
        self.metrics.seconds.labels(operation).observe(time.monotonic() - began)
        if reason:
            self.metrics.cut_short.labels(operation, reason).inc()
        for part in moved:
            self.metrics.bytes.labels(operation).inc(int(part.done().sum()) * part.scope.layout.block_bytes)


def _count_done(parts: Sequence[Part]) -> int:
    return sum(int(part.done().sum()) for part in parts)


def _count_failed(parts: Sequence[Part]) -> int:
    """Count the blocks that a tier has given no answer for."""
    return sum(int((part.pending() & ~part.lacking()).sum()) for part in parts)
