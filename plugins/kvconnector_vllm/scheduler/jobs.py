"""Jobs: plans loads and saves over a request's blocks, and follows each until every worker has reported it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import kvconnector as kvc
from kvconnector_vllm.common.groups import Group, Groups
from kvconnector_vllm.common.metrics import Tally
from kvconnector_vllm.messages import Job, Outcome
from kvconnector_vllm.scheduler.request_state import Tracked
from kvconnector_vllm.scheduler.retained_blocks import Pins

# A save costs in proportion to the whole sequence, so generated tokens are saved once they add this share to it.
_OUTPUT_SHARE = 32


@dataclass
class _Open:
    job: Job
    loading: Tracked | None
    prefetch: kvc.Prefetch | None = None  # keeps the blocks in DRAM until every worker has read them
    outcomes: list[Outcome] = field(default_factory=list)


class Jobs:
    """The transfers of one engine, from their planning to their last report."""

    def __init__(self, config: Any, groups: Groups, blocks: Any, cache_output: bool, tally: Tally) -> None:
        self._groups, self._blocks, self._cache_output, self._tally = groups, blocks, cache_output, tally
        self._workers: int = config.parallel_config.world_size
        self._drafted: int = config.num_speculative_tokens
        self._numbers = itertools.count()
        self._open: dict[int, _Open] = {}
        self._loads: list[Job] = []
        self._saves: list[Job] = []
        self._crowded: bool | None = None
        self.pins = Pins(blocks.block_pool)

    def __bool__(self) -> bool:
        return bool(self._open)

    def load(self, tracked: Tracked, end: int) -> None:
        """Plan to fill the request's blocks from its local hit to token `end`."""
        job = self._job(tracked, tracked.local, end, self._tables(tracked, tracked.local, end))
        self._open[job.number] = _Open(job, tracked, tracked.prefetch)
        tracked.prefetch = None
        self._loads.append(job)

    def save(self, tracked: Tracked, computed: int, *, last: bool = False, needed: bool = False) -> None:
        """Plan to save what is new among the first `computed` tokens.

        That may be put off unless this is the `last` chance, and dropped unless it is `needed` by a decode instance.
        """
        request, recipe, stride = tracked.request, tracked.recipe, self._groups.stride
        if not tracked.may_save or recipe is None:
            return
        # Tokens not yet known are drafts or placeholders. Under speculation the last known one is not settled either:
        # its step may run past a block's end and move a recurrent state back afterwards.
        known = request.num_tokens - (1 if self._drafted and not recipe.lookahead else 0)
        end = min(computed, recipe.covered(known if self._cache_output else min(known, request.num_prompt_tokens)))
        start, end = tracked.saved, end // stride * stride
        if end <= start or not (last or self._is_due(tracked, computed, end)):
            return
        if not needed and self._is_crowded():
            self._tally.add("saves_dropped", int(last))
            return
        tables = self._tables(tracked, start, end)
        for group, table in zip(self._groups.members, tables, strict=True):
            if group.is_state:
                table[:] = [block if _holds_state(block, place, group) else None for place, block in enumerate(table)]
        job = self._job(tracked, start, end, tables)
        tracked.saved = end
        if all(table[-1] is not None for table in tables):
            tracked.restorable = end
        self.pins.hold(job.number, [block for table in tables for block in table if block is not None])
        self._open[job.number] = _Open(job, None)
        self._saves.append(job)

    def take(self) -> tuple[list[Job], list[Job]]:
        """Return the loads and the saves that the workers have not been given yet."""
        loads, saves, self._loads, self._saves = self._loads, self._saves, [], []
        self._crowded = None
        return loads, saves

    def drop_unsent_saves(self) -> None:
        while self._saves:
            number = self._saves.pop().number
            del self._open[number]
            self.pins.release(number)

    def settle(self, outcomes: Iterable[Outcome]) -> None:
        """Take the workers' reports."""
        for outcome in outcomes:
            self._crowded = None
            entry = self._open[outcome.job]
            entry.outcomes.append(outcome)
            if len(entry.outcomes) == self._workers:
                del self._open[outcome.job]
                if entry.prefetch:
                    entry.prefetch.withdraw()
                if entry.loading:
                    self._end_load(entry.loading, entry.job, entry.outcomes)
                else:
                    self.pins.release(outcome.job)

    def _end_load(self, tracked: Tracked, job: Job, outcomes: list[Outcome]) -> None:
        size, request = job.prefix.block_size, tracked.request
        by_tier = min((o.by_tier for o in outcomes if o.by_tier is not None), key=lambda tiers: sum(tiers.values()))
        for tier, blocks in by_tier.items():
            self._tally.add("tokens_loaded", blocks * size, tier)
        if (loaded := sum(by_tier.values())) < len(job.prefix.keys) - job.start:
            # vLLM may ask again, and a second hit could fail the same way for ever. What is recomputed is saved, which
            # replaces whatever was damaged.
            tracked.may_load, tracked.saved, tracked.restorable = False, 0, 0
            if request.prefill_stats is not None and not request.num_preemptions:
                request.prefill_stats.set(request.num_prompt_tokens, job.start * size, loaded * size)

    def _is_crowded(self) -> bool:
        if self._crowded is None:  # counted at most once a step
            self._crowded = self.pins.crowd_the_pool()
        return self._crowded

    def _is_due(self, tracked: Tracked, computed: int, end: int) -> bool:
        request = tracked.request
        may_be_last = computed + 1 + self._drafted >= request.num_prompt_tokens + request.max_tokens
        # A window group's blocks have to be taken before the window moves past them.
        windows = (group.window - self._groups.stride for group in self._groups.members if group.window)
        batch = min([tracked.saved // _OUTPUT_SHARE, *windows])
        in_prompt = tracked.saved + self._groups.stride <= request.num_prompt_tokens
        return bool(may_be_last or in_prompt or end - tracked.saved >= batch)

    def _tables(self, tracked: Tracked, start: int, end: int) -> list[list[Any]]:
        """Return each group's blocks up to token `end`, with None before `start` and where vLLM keeps none."""
        held = self._blocks.get_blocks(tracked.request.request_id).blocks
        tables = []
        for group, blocks in zip(self._groups.members, held, strict=True):
            first, last = start // group.block_size, end // group.block_size
            tables.append([None] * first + [None if block.is_null else block for block in blocks[first:last]])
        return tables

    def _job(self, tracked: Tracked, start: int, end: int, tables: list[list[Any]]) -> Job:
        assert tracked.recipe is not None
        ids = tuple([None if block is None else block.block_id for block in table] for table in tables)
        prefix, first = tracked.prefix(end), start // self._groups.block_size
        audit = start < (tracked.audit_until or 0)
        return Job(next(self._numbers), tracked.request.request_id, prefix, first, ids, tracked.recipe.adapter, audit)


def _holds_state(block: Any, place: int, group: Group) -> bool:
    """Say whether vLLM vouches that a block has the state at its end, and not a running one or a draft's."""
    return block is not None and block.block_hash_num_tokens == (place + 1) * group.block_size
