"""What a lookup, a load, a save and a prefetch each do across the tiers."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from kvconnector import groups
from kvconnector.calls import Plan, Step
from kvconnector.metrics import Metrics
from kvconnector.part import Part
from kvconnector.request import Verb
from kvconnector.result import Reason, Transfer
from kvconnector.tier import Tier


@dataclass(frozen=True)
class Span:
    """Blocks `start` to `end` of a prefix, which every group can be cut within after each `step` blocks."""

    parts: Sequence[Part]
    start: int
    end: int
    step: int

    def restorable(self, parts: Sequence[Part]) -> int:
        return groups.restorable(parts, self.start, self.end, self.step)


@dataclass(frozen=True)
class Plans:
    """The plans of one connector, whose tiers run from fast to slow."""

    tiers: Sequence[Tier]
    metrics: Metrics

    def lookup(self, span: Span, counted: bool = True) -> Plan[int]:
        began = time.monotonic()
        for tier in self.tiers:
            yield self._step(tier, "lookup", span.parts)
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
            for tier in self.tiers:
                yield self._step(tier, "lookup", parts)
            goal = span.restorable(parts)
            reason = groups.first_failure(parts, goal, reason)
            parts = [part.only(groups.needed_at(part, goal)) for part in parts]
        fills: list[Step] = []
        for tier in self.tiers:
            yield self._step(tier, "load", parts)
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

    def save(self, span: Span) -> Plan[Transfer]:
        began = time.monotonic()
        visits = [self._step(tier, "save", [part.only(part.wanted) for part in span.parts]) for tier in self.tiers]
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
        for tier in self.tiers:
            yield Step(tier, "prefetch", span.parts)

    def _step(self, tier: Tier, verb: Verb, parts: Sequence[Part]) -> Step:
        return Step(tier, verb, parts, has_fallback=tier is not self.tiers[-1])

    def _record(self, operation: str, began: float, reason: Reason | None, moved: Sequence[Part] = ()) -> None:
        self.metrics.seconds.labels(operation).observe(time.monotonic() - began)
        if reason:
            self.metrics.cut_short.labels(operation, reason).inc()
        for part in moved:
            self.metrics.bytes.labels(operation).inc(int(part.done().sum()) * part.scope.layout.block_bytes)
