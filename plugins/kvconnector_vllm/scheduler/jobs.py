"""Plans the loads and saves of requests' blocks, and tracks each job until every worker has reported its end."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import kvconnector as kvc
from kvconnector.settings import Settings
from kvconnector_vllm.common.groups import Group, Groups
from kvconnector_vllm.common.metrics import EventBuffer
from kvconnector_vllm.messages import Job, Outcome
from kvconnector_vllm.scheduler.request_state import RequestState
from kvconnector_vllm.scheduler.retained_blocks import RetainedBlocks
from kvconnector_vllm.scheduler.speeds import LoadSpeeds

# Part of a save's cost is fixed, and part grows with the whole sequence. Generated tokens are therefore saved in
# batches, once they have made the sequence longer by one part in this many.
_OUTPUT_SHARE = 32
_TIERS = {"local": ["dram", "disk"]}  # any other backend is one tier of its own name


@dataclass
class _Open:
    job: Job
    tracked: RequestState
    is_load: bool
    prefetch: kvc.Prefetch | None = None  # keeps the blocks in DRAM until every worker has read them
    outcomes: list[Outcome] = field(default_factory=list)


class Jobs:
    """One engine's loads and saves that have been planned and have not ended on every worker."""

    def __init__(self, config: Any, groups: Groups, blocks: Any, settings: Settings, events: EventBuffer) -> None:
        self._groups, self._blocks, self._cache_output, self._events = groups, blocks, settings.cache_output, events
        self._tier_order = [tier for name in settings.backend.split(",") for tier in _TIERS.get(name, [name])]
        # A sliding-window group's blocks must be saved before the window moves past them and vLLM frees them.
        self._largest_batch = min((g.window - groups.stride for g in groups.members if g.window), default=math.inf)
        self._workers: int = config.parallel_config.world_size
        self._drafted: int = config.num_speculative_tokens
        self._numbers = itertools.count()
        self._open: dict[int, _Open] = {}
        self._loads: list[Job] = []
        self._saves: list[Job] = []
        self._ended: list[RequestState] = []
        self._is_over_limit: bool | None = None
        self.speeds = LoadSpeeds()
        self.retained = RetainedBlocks(blocks.block_pool)

    def __bool__(self) -> bool:
        return bool(self._open)

    def load(self, tracked: RequestState, end: int) -> None:
        """Plan a load of the request's blocks, from the end of its hit in vLLM's own cache up to token `end`."""
        job = self._job(tracked, tracked.local, end, self._tables(tracked, tracked.local, end))
        self._open[job.number] = _Open(job, tracked, True, tracked.prefetch)
        tracked.prefetch = None
        self._loads.append(job)

    def save(self, tracked: RequestState, computed: int, *, last: bool = False, needed: bool = False) -> None:
        """Plan a save of the blocks that are not stored yet among the request's first `computed` tokens.

        The save may be postponed, unless this is the `last` chance. It may be dropped when saves retain too many
        blocks, unless it is `needed` by a decode instance.
        """
        request, inputs, stride = tracked.request, tracked.inputs, self._groups.stride
        if not tracked.may_save or inputs is None:
            return
        # Positions past `num_tokens` hold drafts or placeholders. With speculative decoding the last known token is not
        # final either: its step may run past a block's end, and then move a recurrent state back.
        known = request.num_tokens - (1 if self._drafted and not inputs.lookahead else 0)
        end = min(computed, inputs.covered(known if self._cache_output else min(known, request.num_prompt_tokens)))
        start, end = tracked.saved, end // stride * stride
        if end <= start or not (last or self._is_due(tracked, computed, end)):
            return
        if not tracked.has_keys():
            return
        if not needed and self._retains_too_much():
            self._events.add("saves_dropped", int(last))
            return
        tables = self._tables(tracked, start, end)
        for group, table in zip(self._groups.members, tables, strict=True):
            if group.is_state:
                places = enumerate(table, start // group.block_size)
                table[:] = [block if _holds_state(block, place, group) else None for place, block in places]
        job = self._job(tracked, start, end, tables, awaited=needed)
        tracked.saved = end
        if all(table[-1] is not None for table in tables):
            tracked.restorable = end
        self.retained.retain(job.number, [block for table in tables for block in table if block is not None])
        self._open[job.number] = _Open(job, tracked, False)
        self._saves.append(job)

    def next_due(self, tracked: RequestState) -> float:
        """Return the position that a request which is past its prompt must reach before `save` can have work."""
        request, stride = tracked.request, self._groups.stride
        if not tracked.may_save:
            return math.inf
        if tracked.saved + stride <= request.num_prompt_tokens:
            return 0
        if not self._cache_output:
            return math.inf
        return max(tracked.saved + stride, min(tracked.saved + self._batch(tracked), self.last_step_from(request)))

    def last_step_from(self, request: Any) -> int:
        """Return the position from which a step may take the request to its greatest length."""
        return int(request.num_prompt_tokens + request.max_tokens - 1 - self._drafted)

    def forget(self, tracked: RequestState) -> None:
        """Have the workers drop the prefix of a request that has ended, once they have all its jobs."""
        self._ended.append(tracked)

    def take(self) -> tuple[list[Job], list[Job], dict[int, tuple[int, kvc.Prefix]], list[int]]:
        """Return what the workers have not been given yet: the first four fields of a `Step`."""
        loads, saves, self._loads, self._saves = self._loads, self._saves, [], []
        self._is_over_limit = None
        ends: dict[RequestState, int] = {}
        for job in (*loads, *saves):
            tracked = self._open[job.number].tracked
            ends[tracked] = max(job.end, ends.get(tracked, tracked.sent))
        tails = {}
        for tracked, end in ends.items():
            tails[tracked.serial] = tracked.sent, tracked.prefix().head(end).tail(tracked.sent)
            tracked.sent = end
        ended, self._ended = [tracked.serial for tracked in self._ended if tracked.sent], []
        return loads, saves, tails, ended

    def slowest(self, tiers: Iterable[str]) -> str:
        """Return the one of `tiers` that comes last in KVC_BACKEND. A tier that is not named there counts as later."""
        order = self._tier_order
        return max(tiers, key=lambda tier: order.index(tier) if tier in order else len(order))

    def drop_unsent_saves(self) -> None:
        while self._saves:
            number = self._saves.pop().number
            del self._open[number]
            self.retained.release(number)

    def settle(self, outcomes: Iterable[Outcome]) -> None:
        """Record the workers' outcomes, and finish each job that every worker has now reported."""
        for outcome in outcomes:
            self._is_over_limit = None
            entry = self._open[outcome.job]
            entry.outcomes.append(outcome)
            if len(entry.outcomes) == self._workers:
                del self._open[outcome.job]
                if entry.prefetch:
                    entry.prefetch.withdraw()
                if entry.is_load:
                    self._end_load(entry.tracked, entry.job, entry.outcomes)
                else:
                    self.retained.release(outcome.job)

    def _end_load(self, tracked: RequestState, job: Job, outcomes: list[Outcome]) -> None:
        size, request = self._groups.block_size, tracked.request
        by_tier = min((o.by_tier for o in outcomes if o.by_tier is not None), key=lambda tiers: sum(tiers.values()))
        for tier, blocks in by_tier.items():
            self._events.add("tokens_loaded", blocks * size, tier)
        loaded = sum(by_tier.values())
        self._record_speed(tracked, outcomes, is_whole=loaded == job.end - job.start)
        if loaded < job.end - job.start:
            # Load no more for this request: vLLM may ask again, and the same hit could fail the same way for ever. The
            # recomputed blocks are all saved, which replaces any that were damaged.
            tracked.may_load, tracked.saved, tracked.restorable = False, 0, 0
            if request.prefill_stats is not None and not request.num_preemptions:
                request.prefill_stats.set(request.num_prompt_tokens, job.start * size, loaded * size)

    def _record_speed(self, tracked: RequestState, outcomes: list[Outcome], *, is_whole: bool) -> None:
        """Count the slowest rank's time against the slowest tier that was read or, after a timeout, was to be read."""
        seconds = [outcome.seconds for outcome in outcomes if outcome.seconds is not None]
        tiers = {tier for outcome in outcomes for tier in outcome.by_tier or ()}
        if not is_whole:
            tiers.update(tracked.offered_by_tier)
        if tiers and len(seconds) == len(outcomes):
            tier = self.slowest(tiers)
            self.speeds.record(tier, tracked.offered + tracked.queued_by_tier.get(tier, 0), max(seconds))

    def _retains_too_much(self) -> bool:
        if self._is_over_limit is None:  # counted at most once a step
            self._is_over_limit = self.retained.take_half_the_pool()
        return self._is_over_limit

    def _is_due(self, tracked: RequestState, computed: int, end: int) -> bool:
        """Return whether to save up to token `end` now, and not wait for more generated tokens."""
        request = tracked.request
        in_prompt = tracked.saved + self._groups.stride <= request.num_prompt_tokens
        return bool(
            in_prompt or computed >= self.last_step_from(request) or end - tracked.saved >= self._batch(tracked)
        )

    def _batch(self, tracked: RequestState) -> float:
        return min(tracked.saved // _OUTPUT_SHARE, self._largest_batch)

    def _tables(self, tracked: RequestState, start: int, end: int) -> list[list[Any]]:
        """Return each group's blocks from token `start` to `end`, with None where vLLM keeps none."""
        held = self._blocks.get_blocks(tracked.request.request_id).blocks
        return [
            [None if block.is_null else block for block in blocks[start // group.block_size : end // group.block_size]]
            for group, blocks in zip(self._groups.members, held, strict=True)
        ]

    def _job(self, tracked: RequestState, start: int, end: int, tables: list[list[Any]], awaited: bool = False) -> Job:
        assert tracked.inputs is not None
        ids = tuple([None if block is None else block.block_id for block in table] for table in tables)
        number, name, size = next(self._numbers), tracked.request.request_id, self._groups.block_size
        audit = start < (tracked.audit_until or 0)
        return Job(
            number, name, tracked.serial, start // size, end // size, ids, tracked.inputs.adapter, audit, awaited
        )


def _holds_state(block: Any, place: int, group: Group) -> bool:
    """Return whether vLLM has cached `block` as the state at its end, so it is not a running or speculative state."""
    return block is not None and block.block_hash_num_tokens == (place + 1) * group.block_size
