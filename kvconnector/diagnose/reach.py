"""Finds how much of a prompt is stored in one scope, and why the stored prefix stops where it does."""

import itertools
import time
from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass, field

from kvconnector.backend import Status, places
from kvconnector.backend.group_job import GroupJob
from kvconnector.base import units
from kvconnector.base.errors import BackendUnavailable
from kvconnector.base.threads import in_background
from kvconnector.diagnose import engines
from kvconnector.diagnose.prompts import Tokens
from kvconnector.diagnose.stores import Coverage, Store
from kvconnector.dispatch import cuts
from kvconnector.engine import KeyRule, RequestOptions
from kvconnector.keys.prefix import Prefix
from kvconnector.keys.scope import Scope
from kvconnector.memory.gate import Gate
from kvconnector.settings import Settings

_PROBE_BLOCKS = 8
_LONGEST_QUOTE = 120


@dataclass(frozen=True)
class Reach:
    """How far a prompt is stored in one scope.

    `reason` is one word for programs, and `explanation` says the same for people. `stored_tokens` is None if the keys
    cannot be derived. `by_tier` counts the tokens that a load would read from each tier.
    """

    reason: str
    explanation: str
    stored_tokens: int | None = None
    by_tier: dict[str, int] = field(default_factory=dict)


def why_underivable(scope: Scope, request: RequestOptions) -> str | None:
    """Return why the keys of `request` in `scope` cannot be derived from a prompt, or None if they can."""
    try:
        engines.rules(scope, request)
    except NotImplementedError as error:
        return _underivable(error)
    return None


def _underivable(error: NotImplementedError) -> str:
    return f"{str(error) or 'the plugin gives no rule'}, so the keys cannot be derived from a prompt"


@dataclass
class Search:
    """Looks for one prompt in the stores, fastest first. A store that gives no answer is noted in `coverage`."""

    tokens: Tokens
    request: RequestOptions
    stores: Sequence[Store]
    settings: Settings
    coverage: Coverage
    _silent: set[Store] = field(default_factory=set)  # the stores that failed to answer, and are not asked again

    def reach(self, scope: Scope) -> Reach:
        """Return how far the prompt is stored in `scope`. Raises `ConfigError` for a bad option of the request."""
        if scope.layout._key_id:
            return Reach("unknown", "these blocks cannot be found with the present KVC_ENCRYPTION_KEY_FILE")
        try:
            rule, job = self.find(scope)
        except NotImplementedError as error:
            return Reach("unknown", _underivable(error))
        size = scope.layout.block_size
        cut = cuts.restorable([job], 0, job.length * job.ratio, job.ratio)
        needed = cuts.needed_at(job, cut)
        by_tier = {tier: (held & needed).bit_count() * size for tier, held in job.tiers.items() if held & needed}
        blocks = cut // job.ratio
        return Reach(*self._why(job, blocks, rule.lookahead), blocks * size, by_tier)

    def find(self, scope: Scope) -> tuple[KeyRule, GroupJob]:
        """Return the prompt's rule in `scope`, and a job with its stored blocks. Raises what `engines.rules` does."""
        rule, block_size = self._rule_in_use(scope)
        self._find(job := _job(scope, rule, rule.prefix(self.tokens.ids, block_size)))
        return rule, job

    def _rule_in_use(self, scope: Scope) -> tuple[KeyRule, int]:
        """Return the first rule and prefix block size that find a block of the prompt, or else the likeliest ones.

        A model with several cache groups makes its prefix of blocks whose size divides that of every group. A scope
        does not record that size, so each divisor is tried.
        """
        rules, own = engines.rules(scope, self.request), scope.layout.block_size
        sizes = [size for size in range(min(own, len(self.tokens.ids)), 0, -1) if own % size == 0]
        for size, rule in itertools.product(sizes, rules):
            # A group with a window need not have stored the first blocks, so all of the prompt is tried.
            end = None if scope.layout.window else _PROBE_BLOCKS * own + rule.lookahead
            self._find(probe := _job(scope, rule, rule.prefix(self.tokens.ids[:end], size)))
            if probe.done() or probe.failures:
                return rule, size
        return rules[0], own

    def _find(self, job: GroupJob) -> None:
        for store in self.stores:
            if store not in self._silent and job.pending():
                self._silent.add(store)
                with self.coverage.asking(store):
                    can_verify = store.keeps_dates or not self.settings.max_age
                    if not (can_verify and _verify(store, job)) and job.scope.namespace == self.settings.namespace:
                        _look_up(store, job, self.settings.timeout)
                    self._silent.remove(store)

    def _why(self, job: GroupJob, blocks: int, lookahead: int) -> tuple[str, str]:
        """Return the reason and the explanation for a stored prefix that ends after `blocks` blocks."""
        size, total = job.scope.layout.block_size, len(self.tokens.ids)
        if not job.length:
            return "too_short", f"only full blocks are stored, and one takes {size + lookahead} tokens"
        if blocks == job.length:
            if rest := total - blocks * size:
                return "complete", f"every full block is stored, which leaves {units.counted(rest, 'token')}"
            return "complete", "all of it is stored, though an engine computes the last token or block again"
        first, end = blocks * size, (blocks + 1) * size + lookahead
        block = f"tokens {first:,} to {end - 1:,}"
        if (text := self.tokens.text(first, end)) is not None:
            block += f" ({text[:_LONGEST_QUOTE]!r})"
        if job.fault(blocks) == "corrupt":
            return "corrupt", f"the block of {block} is damaged, and will be stored afresh when it is next computed"
        if later := (job.done() >> blocks).bit_count():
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
        lost = "has expired or been evicted" if self.settings.max_age else "has been evicted"
        return "ends", f"the block of {block} was never saved, or {lost}"


def _job(scope: Scope, rule: KeyRule, prefix: Prefix) -> GroupJob:
    blocks = len(prefix.keys) * prefix.block_size // scope.layout.block_size
    job = GroupJob(scope, prefix, blocks, places.between(0, blocks))
    if rule.window is not None:  # the engine's plugin knows the real window, where the stored layout does not have it
        job.window_blocks = -(-rule.window // scope.layout.block_size)
    return job


def _verify(store: Store, job: GroupJob) -> bool:
    """Verify the pending blocks' checksums as a load would, and return False if the store cannot do that.

    This is preferred to a lookup, which also counts a damaged block as stored.
    """
    try:
        for tier in store.inventories:
            pending = places.listed(job.pending())
            statuses = dict(zip(pending, tier.verify_keys(job.scope, [job.keys[at] for at in pending]), strict=True))
            job.succeed(sum(1 << place for place in pending if statuses[place] is Status.OK), tier.tier)
            job.fail(sum(1 << place for place in pending if statuses[place] is Status.CORRUPT), "corrupt")
        return bool(store.inventories)
    except NotImplementedError:
        return False


def _look_up(store: Store, job: GroupJob, seconds: float) -> None:
    """Look the pending blocks up in the backend. Raises `BackendUnavailable` if it does not answer in `seconds`."""
    backend, gate, asked = store.backend, Gate(time.monotonic() + seconds), job.only(job.pending())
    finished = futures.wait([in_background("explain", lambda: backend.call("lookup", [asked], gate))], seconds).done
    gate.shut()
    job.succeed(asked.done(), store.name)
    if not finished or asked.failures:
        raise BackendUnavailable("it did not answer a lookup")
