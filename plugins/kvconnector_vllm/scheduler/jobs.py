"""Plans the loads and saves of requests' blocks, and tracks each job until every worker has reported its end."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import kvconnector as kvc
from kvconnector.settings import Settings
from kvconnector_vllm.common.groups import Groups
from kvconnector_vllm.common.metrics import EventBuffer
from kvconnector_vllm.messages import Job, Outcome
from kvconnector_vllm.scheduler.block_tables import BlockTables
from kvconnector_vllm.scheduler.lookup import Lookup
from kvconnector_vllm.scheduler.request_state import RequestState
from kvconnector_vllm.scheduler.retained_blocks import RetainedBlocks
from kvconnector_vllm.scheduler.roles import Role
from kvconnector_vllm.scheduler.speeds import LoadSpeeds, PrefillSpeed

# Part of a save's cost is fixed, and part grows with the whole sequence. Generated tokens are therefore saved in
# batches, once they have made the sequence longer by one part in this many.
_OUTPUT_SHARE = 32
# How often a request's failed blocks go with its next save. After that they wait for its end, or a store that is down
# would be sent the whole prompt with each batch of output.
_RETRIES = 2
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

    def __init__(
        self, config: Any, groups: Groups, blocks: Any, settings: Settings, events: EventBuffer, prefill: PrefillSpeed
    ) -> None:
        self._prefill, self._chunk = prefill, config.scheduler_config.max_num_batched_tokens
        self._groups, self._cache_output, self._events = groups, settings.cache_output, events
        self.tables = BlockTables(groups, blocks, config.cache_config.prefix_cache_retention_interval)
        self._tier_order = [tier for name in settings.backend.split(",") for tier in _TIERS.get(name, [name])]
        # A sliding-window group's blocks must be saved before the window moves past them and vLLM frees them.
        windows = (group.window - groups.stride for group in groups.members if group.window and not group.is_chunked)
        self._largest_batch = min(windows, default=math.inf)
        self._workers: int = config.parallel_config.world_size
        self._drafted: int = config.num_speculative_tokens
        self._numbers = itertools.count()
        self._open: dict[int, _Open] = {}
        self._loads: list[Job] = []
        self._saves: list[Job] = []
        self._unconfirmed: dict[int, Lookup] = {}  # by job: the saves that are sent only if this finds too little
        self._ended: list[RequestState] = []
        self._is_over_limit: bool | None = None
        self.speeds = LoadSpeeds()
        self.retained = RetainedBlocks(blocks.block_pool)

    def __bool__(self) -> bool:
        return bool(self._open)

    def load(self, tracked: RequestState, end: int) -> None:
        """Plan a load of the request's blocks, from the end of its hit in vLLM's own cache up to token `end`."""
        job = self._job(tracked, tracked.local, end, self.tables.held(tracked, tracked.local, end))
        job = replace(job, is_in_dram=tracked.offered_by_tier.keys() == {"dram"})
        if tracked.prefetch and tracked.offered_by_tier.keys() - _TIERS["local"]:
            tracked.prefetch.withdraw()  # or it would go on reading from the shared tier what the workers now read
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
        most = tracked.opt_outs.max_offload_tokens
        start, end, is_at_limit = tracked.saved, int(min(end, most)) // stride * stride, end >= most
        is_due = last or (end > start and (is_at_limit or self._is_due(tracked, computed, end)))
        if is_retry := tracked.failed_from < start and (last or needed or tracked.retries < _RETRIES):
            start = int(tracked.failed_from)
        if end <= start or not is_due:
            return
        if not tracked.has_keys():
            return
        if not needed and self._retains_too_much():
            self._events.add("saves_dropped", int(last))
            return
        self._saves.append(job := self._plan_save(tracked, start, end, awaited=needed))
        tracked.saved = max(tracked.saved, end)
        if is_retry:
            tracked.failed_from, tracked.retries = math.inf, tracked.retries + 1
        if all(table[-1] is not None for table in job.tables):
            tracked.restorable = end

    def save_if_missing(self, tracked: RequestState, lookup: Lookup) -> None:
        """Plan a save of the request's hit in vLLM's own cache, which is given up if `lookup` finds it all stored.

        The request does not wait for the answer, and may have ended by then.
        """
        end = int(min(lookup.most, tracked.opt_outs.max_offload_tokens)) // self._groups.stride * self._groups.stride
        if tracked.may_save and (lookup.poll() or 0) < end and not self._retains_too_much():
            self._unconfirmed[self._plan_save(tracked, 0, end).number] = lookup

    def next_due(self, tracked: RequestState) -> float:
        """Return the position that a request which is past its prompt must reach before `save` can have work."""
        request, stride = tracked.request, self._groups.stride
        if not tracked.may_save or tracked.saved + stride > tracked.opt_outs.max_offload_tokens:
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
        self._confirm()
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
        kept = {self._open[number].tracked for number in self._unconfirmed}
        ended = [tracked.serial for tracked in self._ended if tracked.sent and tracked not in kept]
        self._ended = [tracked for tracked in self._ended if tracked in kept]
        return loads, saves, tails, ended

    def slowest(self, tiers: Iterable[str]) -> str:
        """Return the one of `tiers` that comes last in KVC_BACKEND. A tier that is not named there counts as later."""
        order = self._tier_order
        return max(tiers, key=lambda tier: order.index(tier) if tier in order else len(order))

    def drop_unsent_saves(self) -> None:
        for number in (*self._unconfirmed, *(job.number for job in self._saves)):
            self._drop(number)
        self._unconfirmed, self._saves = {}, []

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
                    self._end_save(entry.tracked, entry.job, self._count_worst("tokens_saved", entry.outcomes).lacking)

    def _plan_save(self, tracked: RequestState, start: int, end: int, *, awaited: bool = False) -> Job:
        tables = self.tables.to_save(tracked, start, end)
        job = self._job(tracked, start, end, tables, awaited)
        self.retained.retain(job.number, [block for table in tables for block in table if block is not None])
        self._open[job.number] = _Open(job, tracked, False)
        return job

    def _confirm(self) -> None:
        for number, lookup in list(self._unconfirmed.items()):
            if (found := lookup.poll()) is not None:
                del self._unconfirmed[number]
                if found < lookup.most:
                    self._saves.append(self._open[number].job)
                else:
                    self._drop(number)

    def _drop(self, save: int) -> None:
        del self._open[save]
        self.retained.release(save)

    def _end_save(self, tracked: RequestState, job: Job, lacking: int) -> None:
        self.retained.release(job.number)
        if lacking:
            stride = self._groups.stride
            stored = (job.end - lacking) * self._groups.block_size // stride * stride
            tracked.failed_from = min(tracked.failed_from, stored)
            if tracked.marks:
                Role.correct(tracked.marks, stored if self._groups.resumes_anywhere else 0)

    def _end_load(self, tracked: RequestState, job: Job, outcomes: list[Outcome]) -> None:
        size, request = self._groups.block_size, tracked.request
        worst = self._count_worst("tokens_loaded", outcomes)
        loaded = job.end - job.start - worst.lacking
        if not request.is_finished():
            self._events.add("prefill_saved_seconds", self._prefill.least_seconds(loaded * size, self._chunk))
        self._record_speed(tracked, outcomes, is_whole=not worst.lacking)
        if worst.lacking:
            # Load no more for this request: vLLM may ask again, and the same hit could fail the same way for ever. The
            # recomputed blocks are all saved, which replaces any that were damaged.
            tracked.may_load, tracked.saved, tracked.restorable = False, 0, 0
            if request.prefill_stats is not None and not request.num_preemptions:
                request.prefill_stats.set(request.num_prompt_tokens, job.start * size, loaded * size)

    def _count_worst(self, metric: str, outcomes: list[Outcome]) -> Outcome:
        """Return the outcome of the worker that moved the least of its share, and count its tokens for all."""
        worst = max(outcomes, key=lambda outcome: (outcome.lacking, sum((outcome.by_tier or {}).values())))
        for tier, blocks in (worst.by_tier or {}).items():
            self._events.add(metric, blocks * self._groups.block_size, tier)
        return worst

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

    def _job(self, tracked: RequestState, start: int, end: int, tables: list[list[Any]], awaited: bool = False) -> Job:
        assert tracked.inputs is not None
        ids = tuple([None if block is None else block.block_id for block in table] for table in tables)
        number, name, size = next(self._numbers), tracked.request.request_id, self._groups.block_size
        audit = start < (tracked.audit_until or 0)
        return Job(
            number, name, tracked.serial, start // size, end // size, ids, tracked.inputs.adapter, audit, awaited
        )
