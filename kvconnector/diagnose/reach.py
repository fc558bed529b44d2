"""How far a prompt's stored prefix reaches within one scope, and why it stops there."""

import json
import time
from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass, field

import numpy as np

from kvconnector.backend import Status
from kvconnector.backend.group_job import GroupJob
from kvconnector.base import units
from kvconnector.base.errors import BackendUnavailable
from kvconnector.base.threads import in_background
from kvconnector.diagnose import engines
from kvconnector.diagnose.prompts import Tokens
from kvconnector.diagnose.stores import Coverage, Store
from kvconnector.dispatch import cuts
from kvconnector.keys.prefix import Prefix
from kvconnector.keys.scope import Scope
from kvconnector.memory.gate import Gate
from kvconnector.settings import Settings

_PROBE_BLOCKS = 8
_LONGEST_QUOTE = 120


@dataclass(frozen=True)
class Reach:
    """`by_tier` counts the tokens that a load would read from each tier."""

    reason: str
    explanation: str
    stored_tokens: int | None = None
    by_tier: dict[str, int] = field(default_factory=dict)


def underivable(scope: Scope) -> Reach | None:
    cause = engines.why_underivable(scope)
    return Reach("unknown", f"{cause}, so the keys cannot be derived from a prompt") if cause else None


@dataclass
class Search:
    """Looks for one prompt in the stores, fastest first. Those that give no answer are noted in `coverage`."""

    tokens: Tokens
    salt: str | None
    stores: Sequence[Store]
    settings: Settings
    coverage: Coverage
    _prefixes: dict[tuple[int, int, int | None], Prefix] = field(default_factory=dict)
    _silent: set[Store] = field(default_factory=set)

    def reach(self, scope: Scope) -> Reach:
        size, ahead = scope.layout.block_size, engines.lookahead(scope)
        job = self._job(scope, self._prefix_block_size(scope, ahead), ahead, None)
        self._find(job)
        cut = cuts.restorable([job], 0, len(job.wanted) * job.ratio, job.ratio)
        needed = cuts.needed_at(job, cut)
        by_tier = {tier: int((held & needed).sum()) * size for tier, held in job.tiers.items() if (held & needed).any()}
        blocks = cut // job.ratio
        return Reach(*self._why(job, blocks, ahead), blocks * size, by_tier)

    def _job(self, scope: Scope, block_size: int, ahead: int, end: int | None) -> GroupJob:
        if (key := (block_size, ahead, end)) not in self._prefixes:
            salt = json.dumps([self.salt, self.tokens.ids[:ahead]]) if ahead else self.salt
            self._prefixes[key] = Prefix.from_tokens(self.tokens.ids[ahead:][:end], block_size, salt=salt)
        blocks = len(self._prefixes[key].keys) * block_size // scope.layout.block_size
        return GroupJob(scope, self._prefixes[key], np.ones(blocks, dtype=np.bool_))

    def _prefix_block_size(self, scope: Scope, ahead: int) -> int:
        """A model with several cache groups chains blocks that divide every group's, and the index omits their size."""
        own = scope.layout.block_size
        end = None if scope.layout.window else _PROBE_BLOCKS * own
        for size in (size for size in range(min(own, len(self.tokens.ids)), 0, -1) if own % size == 0):
            self._find(probe := self._job(scope, size, ahead, end))
            if probe.done().any() or probe.failures:
                return size
        return own

    def _find(self, job: GroupJob) -> None:
        for store in self.stores:
            if store not in self._silent and job.pending().any():
                self._silent.add(store)
                with self.coverage.asking(store):
                    if not _verify(store, job) and job.scope.namespace == self.settings.namespace:
                        _look_up(store, job, self.settings.timeout)
                    self._silent.remove(store)

    def _why(self, job: GroupJob, blocks: int, ahead: int) -> tuple[str, str]:
        size, total = job.scope.layout.block_size, len(self.tokens.ids)
        if not len(job.wanted):
            return "too_short", f"only full blocks are stored, and one takes {size + ahead} tokens"
        if blocks == len(job.wanted):
            if rest := total - blocks * size:
                return "complete", f"every full block is stored, which leaves {units.counted(rest, 'token')}"
            return "complete", "all of it is stored, though an engine computes the last token or block again"
        done = job.done()
        first, end = blocks * size, (blocks + 1) * size + ahead
        block = f"tokens {first:,} to {end - 1:,}"
        if (text := self.tokens.text(first, end)) is not None:
            block += f" ({text[:_LONGEST_QUOTE]!r})"
        if job.fault(blocks) == "corrupt":
            return "corrupt", f"the block of {block} is damaged, and will be stored afresh when it is next computed"
        if later := int(done[blocks:].sum()):
            cause = "too few in a row for the window" if job.window_blocks else "of no use without it"
            return "gap", f"the block of {block} is gone, and what is stored after it ({later:,} more) is {cause}"
        parent = job.keys[blocks - 1] if blocks else None
        tiers = (tier for store in self.stores if store not in self._silent for tier in store.inventories)
        if any(tier.has_successor(job.scope, blocks, parent) for tier in tiers):
            if blocks:
                return "diverges", f"it departs from a stored prompt within {block}"
            return "diverges", (
                f"the stored prompts all differ from it within {block}, "
                "or had another chat template, a salt, an adapter or media"
            )
        return "ends", f"the block of {block} was never saved, or has been evicted"


def _verify(store: Store, job: GroupJob) -> bool:
    """Read the pending blocks as a load would, since a lookup also counts a damaged one. False if the store cannot."""
    try:
        for tier in store.inventories:
            pending = np.flatnonzero(job.pending()).tolist()
            statuses = dict(zip(pending, tier.verify_keys(job.scope, [job.keys[at] for at in pending]), strict=True))
            job.succeed([place for place in pending if statuses[place] is Status.OK], tier.tier)
            if corrupt := [place for place in pending if statuses[place] is Status.CORRUPT]:
                job.fail(corrupt, "corrupt")
        return bool(store.inventories)
    except NotImplementedError:
        return False


def _look_up(store: Store, job: GroupJob, seconds: float) -> None:
    """Ask the backend itself for the pending blocks. Raises `BackendUnavailable` if it gives no answer."""
    backend, gate, asked = store.backend, Gate(time.monotonic() + seconds), job.only(job.pending())
    finished = futures.wait([in_background("explain", lambda: backend.call("lookup", [asked], gate))], seconds).done
    gate.shut()
    job.succeed(np.flatnonzero(asked.done()).tolist(), store.name)
    if not finished or asked.failures:
        raise BackendUnavailable("it did not answer a lookup")
