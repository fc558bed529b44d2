"""Plans the loads and saves of requests' blocks, and tracks each job until every worker has reported its end."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import kvconnector as kvc
from kvconnector_vllm.common.groups import Group, Groups
from kvconnector_vllm.common.metrics import EventBuffer
from kvconnector_vllm.messages import Job, Outcome
from kvconnector_vllm.scheduler.request_state import RequestState
from kvconnector_vllm.scheduler.retained_blocks import RetainedBlocks

# A save's cost grows with the length of the whole sequence. Generated tokens are therefore saved in batches, once they
# have made the sequence longer by one part in this many.
_OUTPUT_SHARE = 32


@dataclass
class _Open:
    job: Job
    loading: RequestState | None
    prefetch: kvc.Prefetch | None = None  # keeps the blocks in DRAM until every worker has read them
    outcomes: list[Outcome] = field(default_factory=list)


class Jobs:
    """One engine's loads and saves that have been planned and have not ended on every worker."""

    def __init__(self, config: Any, groups: Groups, blocks: Any, cache_output: bool, events: EventBuffer) -> None:
        self._groups, self._blocks, self._cache_output, self._events = groups, blocks, cache_output, events
        self._workers: int = config.parallel_config.world_size
        self._drafted: int = config.num_speculative_tokens
        self._numbers = itertools.count()
        self._open: dict[int, _Open] = {}
        self._loads: list[Job] = []
        self._saves: list[Job] = []
        self._is_over_limit: bool | None = None
        self.retained = RetainedBlocks(blocks.block_pool)

    def __bool__(self) -> bool:
        return bool(self._open)

    def load(self, tracked: RequestState, end: int) -> None:
        """Plan a load of the request's blocks, from the end of its hit in vLLM's own cache up to token `end`."""
        job = self._job(tracked, tracked.local, end, self._tables(tracked, tracked.local, end))
        self._open[job.number] = _Open(job, tracked, tracked.prefetch)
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
        if not needed and self._retains_too_much():
            self._events.add("saves_dropped", int(last))
            return
        tables = self._tables(tracked, start, end)
        for group, table in zip(self._groups.members, tables, strict=True):
            if group.is_state:
                table[:] = [block if _holds_state(block, place, group) else None for place, block in enumerate(table)]
        job = self._job(tracked, start, end, tables)
        tracked.saved = end
        if all(table[-1] is not None for table in tables):
            tracked.restorable = end
        self.retained.retain(job.number, [block for table in tables for block in table if block is not None])
        self._open[job.number] = _Open(job, None)
        self._saves.append(job)

    def take(self) -> tuple[list[Job], list[Job]]:
        """Return the loads and the saves that the workers have not been given yet."""
        loads, saves, self._loads, self._saves = self._loads, self._saves, [], []
        self._is_over_limit = None
        return loads, saves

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
                if entry.loading:
                    self._end_load(entry.loading, entry.job, entry.outcomes)
                else:
                    self.retained.release(outcome.job)

    def _end_load(self, tracked: RequestState, job: Job, outcomes: list[Outcome]) -> None:
        size, request = job.prefix.block_size, tracked.request
        by_tier = min((o.by_tier for o in outcomes if o.by_tier is not None), key=lambda tiers: sum(tiers.values()))
        for tier, blocks in by_tier.items():
            self._events.add("tokens_loaded", blocks * size, tier)
        if (loaded := sum(by_tier.values())) < len(job.prefix.keys) - job.start:
            # Load no more for this request: vLLM may ask again, and the same hit could fail the same way for ever. The
            # recomputed blocks are all saved, which replaces any that were damaged.
            tracked.may_load, tracked.saved, tracked.restorable = False, 0, 0
            if request.prefill_stats is not None and not request.num_preemptions:
                request.prefill_stats.set(request.num_prompt_tokens, job.start * size, loaded * size)

    def _retains_too_much(self) -> bool:
        if self._is_over_limit is None:  # counted at most once a step
            self._is_over_limit = self.retained.take_half_the_pool()
        return self._is_over_limit

    def _is_due(self, tracked: RequestState, computed: int, end: int) -> bool:
        """Return whether to save up to token `end` now, and not wait for more generated tokens."""
        request = tracked.request
        may_be_last = computed + 1 + self._drafted >= request.num_prompt_tokens + request.max_tokens
        # A sliding-window group's blocks must be saved before the window moves past them and vLLM frees them.
        windows = (group.window - self._groups.stride for group in self._groups.members if group.window)
        batch = min([tracked.saved // _OUTPUT_SHARE, *windows])
        in_prompt = tracked.saved + self._groups.stride <= request.num_prompt_tokens
        return bool(may_be_last or in_prompt or end - tracked.saved >= batch)

    def _tables(self, tracked: RequestState, start: int, end: int) -> list[list[Any]]:
        """Return each group's blocks up to token `end`, with None before `start` and where vLLM keeps none."""
        held = self._blocks.get_blocks(tracked.request.request_id).blocks
        tables = []
        for group, blocks in zip(self._groups.members, held, strict=True):
            first, last = start // group.block_size, end // group.block_size
            tables.append([None] * first + [None if block.is_null else block for block in blocks[first:last]])
        return tables

    def _job(self, tracked: RequestState, start: int, end: int, tables: list[list[Any]]) -> Job:
        assert tracked.inputs is not None
        ids = tuple([None if block is None else block.block_id for block in table] for table in tables)
        prefix, first = tracked.prefix(end), start // self._groups.block_size
        audit = start < (tracked.audit_until or 0)
        return Job(next(self._numbers), tracked.request.request_id, prefix, first, ids, tracked.inputs.adapter, audit)


def _holds_state(block: Any, place: int, group: Group) -> bool:
    """Return whether vLLM has cached `block` as the state at its end, so it is not a running or speculative state."""
    return block is not None and block.block_hash_num_tokens == (place + 1) * group.block_size
