"""The scheduler's side: decides what each request loads and saves, and never waits for a remote store."""

from __future__ import annotations

import itertools
import random
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vllm.v1.request import RequestStatus

from kvconnector_vllm.common.adapters import AdapterFiles
from kvconnector_vllm.common.groups import Groups
from kvconnector_vllm.common.metrics import Stats, Tally
from kvconnector_vllm.messages import Step
from kvconnector_vllm.scheduler.jobs import Jobs
from kvconnector_vllm.scheduler.key_inputs import Recipes
from kvconnector_vllm.scheduler.lookup import Search
from kvconnector_vllm.scheduler.provenance import Provenance
from kvconnector_vllm.scheduler.request_state import Tracked
from kvconnector_vllm.scheduler.roles import Role
from kvconnector_vllm.scheduler.store import Store

# The embedded store answers far sooner than the step that asking later would cost. This is for a whole pass.
_LOCAL_PATIENCE = 0.002
_QUEUED_PER_STEP = 8


class SchedulerSide:
    """Every load is asynchronous: vLLM can take back no other kind in a hybrid model, and nothing computes on it."""

    def __init__(
        self, config: Any, cache_config: Any, overrides: Mapping[str, Any], *, nested: bool, awaits_saves: bool
    ) -> None:
        self._config, self._awaits_saves = config, awaits_saves
        self._groups = Groups.of(config, cache_config)
        self.store = Store(config.parallel_config.world_size, overrides)
        self._role = Role(self.store.settings.role, reads_marks=not nested)
        self._recipes = Recipes(config, self._groups.block_size, AdapterFiles(config.lora_config, overrides))
        self._readers = ThreadPoolExecutor(2, "kvconnector-keys")
        self._tally = Tally("scheduler")
        self._tracked: dict[str, Tracked] = {}
        self._arrivals: dict[str, Tracked] = {}
        self._asking: dict[str, Tracked] = {}
        self._admissions: list[Tracked] = []
        self._chance = random.Random()  # vLLM seeds the global generator alike in every engine
        self._step = self._doubt_until = 0
        self._patience = self._full_patience = _LOCAL_PATIENCE if self.store.settings.backend == "local" else 0.0
        self._put_off = self._is_hurried = False
        self._local_is_empty, self._local_is_stale = True, False

    def bind(self, blocks: Any) -> None:
        """Take vLLM's `KVCacheManager`."""
        self._blocks = blocks
        self.jobs = Jobs(self._config, self._groups, blocks, self.store.settings.cache_output, self._tally)
        self._provenance = Provenance(blocks, len(self._groups.members), self._tracked.get)
        reset = blocks.reset_prefix_cache

        # vLLM refuses a reset while any block is held, and has no hook before it. An engine that runs only inside
        # `generate` never hears that its last saves have ended, so it could never reset or sleep.
        def reset_despite_saves() -> bool:
            with self.jobs.pins.lifted():
                if emptied := bool(reset()):
                    self._local_is_empty, self._local_is_stale = True, False
                    self._provenance.clear()
            return emptied

        blocks.reset_prefix_cache = reset_despite_saves

    def arrive(self, request: Any) -> Tracked:
        tracked = self._tracked[request.request_id] = self._arrivals[request.request_id] = Tracked(request)
        if self._recipes.is_slow(request):
            tracked.pending_recipe = self._readers.submit(self._recipes.make, request)
        else:
            tracked.recipe = self._recipes.make(request)
        return tracked

    def match(self, request: Any, local: int) -> int | None:
        """Return how many tokens after `local` can be loaded, or None to be asked again."""
        tracked = self._tracked.get(request.request_id) or self.arrive(request)
        if tracked.admitted:  # vLLM asks only about a request without blocks, so it was preempted
            tracked.admitted = tracked.has_run = tracked.may_save = False
        tracked.local, tracked.offered, tracked.is_sound = local, 0, None
        if not tracked.may_load or request.skip_reading_prefix_cache:
            return 0
        if tracked.give_up_at is None:
            tracked.give_up_at = time.monotonic() + self.store.settings.timeout
        found, is_final = self._find(tracked)
        if not is_final and time.monotonic() < tracked.give_up_at:
            self._put_off = True
            return None
        tracked.offered = 0 if found <= local or self._audits(tracked, found) else found - local
        return tracked.offered

    def admit(self, request: Any, external: int) -> None:
        """Note that the request has blocks, `external` tokens of which are ours to fill."""
        tracked = self._tracked.get(request.request_id) or self.arrive(request)
        if tracked.admitted:
            return
        tracked.admitted, self._local_is_empty = True, False
        is_sound = self._provenance.is_sound(tracked) and not (self._local_is_stale and tracked.local)
        tracked.may_save = self._config.kv_transfer_config.is_kv_producer and is_sound
        tracked.planned = tracked.local + external
        self._admissions.append(tracked)
        if search := tracked.search:
            # The store is not asked about what vLLM holds whole. It may have lost that, which a decode instance minds.
            is_assumed = tracked.local >= search.most and not self._role.hands_over(request)
            stored = tracked.local if is_assumed else search.found or 0
            if tracked.audit_until:
                stored = min(stored, tracked.local // self._groups.stride * self._groups.stride)
            tracked.saved = tracked.restorable = stored
            self._tally.add("tokens_asked", search.most - tracked.local)
            self._tally.add("tokens_matched", tracked.offered)
        if external:
            self.jobs.load(tracked, tracked.local + external)
        self._dequeue(tracked)

    def plan(self, output: Any) -> Step:
        """Return the workers' orders for the step that has just been scheduled."""
        self._step += 1
        self._hold_back_doubtful(output)
        model, stride, awaited = self.store.take_new_model(), self._groups.stride, set()
        for request_id in output.preempted_req_ids or ():
            if tracked := self._tracked.get(request_id):
                self._uncache_unwritten(tracked)
        for request_id, scheduled in output.num_scheduled_tokens.items():
            tracked = self._tracked[request_id]
            if not tracked.has_run and tracked.request.num_computed_tokens > tracked.planned:
                self._vet_foreign_hit(tracked)
            tracked.planned = tracked.request.num_computed_tokens + scheduled
            if not self.store.connector:
                continue
            request, tracked.has_run = tracked.request, True
            before, computed = request.num_computed_tokens, tracked.planned
            needed = before < request.num_prompt_tokens and self._role.hands_over(request)
            if needed and computed >= request.num_prompt_tokens:
                awaited.add(request_id)
            if computed - tracked.saved >= stride and tracked.saves_from_step <= self._step and tracked.has_recipe():
                self.jobs.save(tracked, computed, needed=needed)
        self._look_ahead()
        loads, saves = self.jobs.take()
        if self._awaits_saves:
            awaited.update(job.request_id for job in saves)
        waiting = self._put_off or bool(self.jobs) or self.store.awaits_digest
        idle = waiting and not output.num_scheduled_tokens and not self._is_computing()
        self._patience, self._put_off = self._full_patience, False
        step = Step(loads, saves, awaited, model, idle)
        self._is_hurried = step.is_hurried
        return step

    def hear(self, output: Any) -> None:
        """Take the workers' news."""
        if output.invalid_block_ids:
            self._distrust(output.invalid_block_ids)
        if (report := output.kv_connector_worker_meta) is not None:
            self.store.meet(report.shards)
            self.jobs.settle(report.outcomes)

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Save what is left of a request and forget it. Returns what its response tells a decode instance."""
        if (tracked := self._tracked.pop(request.request_id, None)) is None:
            return None
        self._dequeue(tracked)
        if tracked.pending_recipe:
            tracked.pending_recipe.cancel()
        answered = request.status in (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)
        # A stop string ends a request as an abort does.
        if tracked.has_run and (answered or tracked.saves_from_step <= self._step) and self.store.connector:
            settled = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens - 1)
            self.jobs.save(tracked, settled, last=True)
        return self._role.receipt(request, tracked.restorable) if answered else None

    def renew(self) -> None:
        """The weights have changed: share nothing with what came before."""
        self.store.renew_version()
        self.jobs.drop_unsent_saves()
        self._local_is_stale = not self._local_is_empty
        for tracked in self._tracked.values():
            tracked.may_save, tracked.saved, tracked.restorable = False, 0, 0
            tracked.leave_queue()

    def take_stats(self) -> Stats | None:
        return None if self._is_hurried else self._tally.take(self.store.connector)

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)
        for tracked in self._tracked.values():
            tracked.leave_queue()
        self.store.close()

    def _find(self, tracked: Tracked) -> tuple[int, bool]:
        """Return the cut known to be stored, and whether there is no point in waiting for more."""
        if not tracked.has_recipe():
            return 0, tracked.pending_recipe is None
        if tracked.search is None:
            if (connector := self.store.connector) is None:
                return 0, not self.store.is_on_its_way
            tracked.search = Search(connector, tracked.prefix(), self._groups.stride, self._tally)
            self._asking[tracked.request.request_id] = tracked
        search = tracked.search
        if tracked.local >= search.most:
            return 0, True
        began = time.monotonic()
        found = search.poll(self._patience)
        self._patience -= time.monotonic() - began
        if found is None:
            return 0, False
        if max(found, tracked.local) >= search.most or not self._role.is_on_its_way(tracked.request):
            return found, True
        search.refresh(urgent=True)
        return found, False

    def _audits(self, tracked: Tracked, found: int) -> bool:
        """Say whether to report this hit as a miss, so that its KV is computed again and compared."""
        if tracked.audit_until is None:
            can_compare = self._config.kv_transfer_config.is_kv_producer
            tracked.audit_until = found if can_compare and self._chance.random() < self.store.settings.audit else 0
        return bool(tracked.audit_until) and not tracked.request.num_preemptions

    def _vet_foreign_hit(self, tracked: Tracked) -> None:
        """Another connector has loaded blocks by vLLM's hashes, which cover adapters and embeddings only in part."""
        if tracked.request.lora_request is not None or tracked.request.prompt_embeds is not None:
            self._provenance.distrust(tracked)

    def _look_ahead(self) -> None:
        """Work for a few of the requests that stay queued: prefetch for new ones, and keep the next answers fresh."""
        if (connector := self.store.connector) is None:
            return
        for tracked in list(itertools.islice(self._arrivals.values(), _QUEUED_PER_STEP)):
            if tracked.has_recipe() and not tracked.request.skip_reading_prefix_cache:
                tracked.prefetch = connector.prefetch(tracked.prefix())
            if tracked.pending_recipe is None:
                del self._arrivals[tracked.request.request_id]
        for tracked in itertools.islice(self._asking.values(), _QUEUED_PER_STEP):
            if tracked.search and tracked.local < tracked.search.most:
                tracked.search.poll()
                tracked.search.refresh()

    def _dequeue(self, tracked: Tracked) -> None:
        tracked.leave_queue()
        self._arrivals.pop(tracked.request.request_id, None)
        self._asking.pop(tracked.request.request_id, None)

    def _hold_back_doubtful(self, output: Any) -> None:
        """Another connector's synchronous load may yet be reported as failed. Save nothing built on it till then."""
        if output.has_sync_kv_loads:
            self._doubt_until = self._step + self._config.max_concurrent_batches
        while self._admissions:
            self._admissions.pop().saves_from_step = self._doubt_until

    def _uncache_unwritten(self, tracked: Tracked) -> None:
        """Priority scheduling can put a chunk's blocks in vLLM's cache, then preempt it before they are computed.

        A later request would take them for a hit, and save them. A pass that preempts admits none, so this is in time.
        """
        if self._config.scheduler_config.policy != "priority":
            return
        pool = self._blocks.block_pool
        # Drafts that the last step planned may have been rejected since.
        written = tracked.planned - self._config.num_speculative_tokens * self._config.max_concurrent_batches
        for block_hash in tracked.request.block_hashes[max(0, written) // pool.hash_block_size :]:
            for group in range(len(self._groups.members)):
                while cached := pool.get_cached_block(block_hash, [group]):
                    pool.evict_blocks({cached[0].block_id})

    def _distrust(self, bad: set[int]) -> None:
        """Save no more of a running request that has computed on a failed load's blocks."""
        for request_id, tracked in self._tracked.items():
            if tracked.request.status == RequestStatus.RUNNING:
                tracked.may_save &= all(bad.isdisjoint(table) for table in self._blocks.get_block_ids(request_id))

    def _is_computing(self) -> bool:
        return any(tracked.request.num_in_flight_tokens for tracked in self._tracked.values())
