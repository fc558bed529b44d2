"""How far a prompt's stored prefix reaches within one scope, and why it stops there."""

import json
import time
from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass, field

import numpy as np

from kvconnector.backend.group_job import GroupJob
from kvconnector.base.threads import in_background
from kvconnector.cli import terminal
from kvconnector.diagnose import engines
from kvconnector.diagnose.prompts import Tokens
from kvconnector.dispatch import cuts
from kvconnector.dispatch.guarded_backend import GuardedBackend
from kvconnector.keys.prefix import Prefix
from kvconnector.keys.scope import Scope
from kvconnector.local.inventory import Inventory
from kvconnector.local.maintenance import Upkeep
from kvconnector.memory.gate import Gate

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
    """One prompt's search through this machine's tiers and then through `remote`, which can only be asked for keys."""

    tokens: Tokens
    salt: str | None
    local: Sequence[Inventory]
    remote: Sequence[GuardedBackend]
    remote_namespace: str
    seconds: float
    silent: set[str] = field(default_factory=set)  # the backends that gave no answer
    _prefixes: dict[tuple[int, int, int | None], Prefix] = field(default_factory=dict)

    def reach(self, scope: Scope) -> Reach:
        size, ahead = scope.layout.block_size, engines.lookahead(scope)
        job = self._job(scope, self._prefix_block_size(scope, ahead), ahead, None)
        for tier in self.local:
            self._check(tier, job)
        for backend in self.remote if scope.namespace == self.remote_namespace else ():
            self._ask(backend, job)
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
            keys = self._job(scope, size, ahead, end).keys
            if any(tier.present(keys) for tier in self.local):
                return size
        return own

    def _check(self, tier: Inventory, job: GroupJob) -> None:
        """Read the blocks as a load would, since a lookup counts a damaged one too."""
        pending = np.flatnonzero(job.pending()).tolist()
        listed = (pending[at] for at in tier.present([job.keys[place] for place in pending]))
        places = {job.keys[place]: place for place in listed}
        for checked in Upkeep(tier).check_keys(job.scope, list(places)):
            job.succeed([places[key] for key in checked.good], tier.tier)
            job.fail([places[key] for key in checked.bad], "corrupt")

    def _ask(self, backend: GuardedBackend, job: GroupJob) -> None:
        gate, asked = Gate(time.monotonic() + self.seconds), job.only(job.pending())
        try:
            in_background("explain", lambda: backend.call("lookup", [asked], gate)).result(self.seconds)
        except futures.TimeoutError:
            self.silent.add(backend.name)
        finally:
            gate.shut()
        if asked.failures:
            self.silent.add(backend.name)
        job.succeed(np.flatnonzero(asked.done()).tolist(), backend.name)

    def _why(self, job: GroupJob, blocks: int, ahead: int) -> tuple[str, str]:
        size, total = job.scope.layout.block_size, len(self.tokens.ids)
        if not len(job.wanted):
            return "too_short", f"only full blocks are stored, and one takes {size + ahead} tokens"
        if blocks == len(job.wanted):
            if rest := total - blocks * size:
                return "complete", f"every full block is stored, which leaves {terminal.counted(rest, 'token')}"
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
        if any(tier.continuations(job.scope, blocks, parent) for tier in self.local):
            if blocks:
                return "diverges", f"it departs from a stored prompt within {block}"
            return "diverges", (
                f"the stored prompts all differ from it within {block}, "
                "or had another chat template, a salt, an adapter or media"
            )
        return "ends", f"the block of {block} was never saved, or has been evicted"
