"""Decides in vLLM's scheduler what each request loads and saves, without ever waiting for a remote store."""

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
from kvconnector_vllm.common.metrics import EventBuffer, Stats
from kvconnector_vllm.messages import Step
from kvconnector_vllm.scheduler.jobs import Jobs
from kvconnector_vllm.scheduler.key_inputs import KeyInputsReader
from kvconnector_vllm.scheduler.lookup import Lookup
from kvconnector_vllm.scheduler.provenance import Provenance
from kvconnector_vllm.scheduler.request_state import RequestState
from kvconnector_vllm.scheduler.roles import Role
from kvconnector_vllm.scheduler.store import Store

# How many seconds one scheduling pass may wait in all for lookups in the `local` backend. That backend answers in far
# less time than the extra engine step that asking again would cost.
_LOCAL_WAIT_SECONDS = 0.002
_QUEUED_PER_STEP = 8


class SchedulerSide:
    """The connector's work in vLLM's scheduler.

    A new request goes to `arrive`, then to `match` until that gives a hit length, and to `admit` once it has
    blocks. Each step then has a `plan` before it and a `take_reports` after it. `finish` ends a request.

    Every load is asynchronous. In a hybrid model vLLM can recover from the failure of no other kind, and this way
    nothing is computed from blocks whose load may still fail.
    """

    def __init__(
        self, config: Any, cache_config: Any, overrides: Mapping[str, Any], *, nested: bool, awaits_saves: bool
    ) -> None:
        self._config, self._awaits_saves = config, awaits_saves
        self._groups = Groups.of(config, cache_config)
        self.store = Store(config.parallel_config.world_size, overrides)
        self._role = Role(self.store.settings.role, reads_marks=not nested)
        self._key_inputs = KeyInputsReader(config, self._groups.block_size, AdapterFiles(config.lora_config, overrides))
        self._readers = ThreadPoolExecutor(2, "kvconnector-keys")
        self._events = EventBuffer("scheduler")
        self._tracked: dict[str, RequestState] = {}
        self._arrivals: dict[str, RequestState] = {}
        self._asking: dict[str, RequestState] = {}
        self._admissions: list[RequestState] = []
        self._chance = random.Random()  # vLLM seeds the global generator alike in every engine
        self._step = self._saves_from_step = 0
        self._wait_left = self._wait_per_pass = _LOCAL_WAIT_SECONDS if self.store.settings.backend == "local" else 0.0
        self._has_deferred = self._postpones_metrics = False
        self._local_is_empty, self._local_is_stale = True, False

    def bind(self, blocks: Any) -> None:
        """Attach to vLLM's `KVCacheManager`, which is `blocks`."""
        self._blocks = blocks
        self.jobs = Jobs(self._config, self._groups, blocks, self.store.settings.cache_output, self._events)
        self._provenance = Provenance(blocks, len(self._groups.members), self._tracked.get)
        reset = blocks.reset_prefix_cache

        # vLLM refuses to reset its prefix cache while any block is allocated, and has no hook before a reset. An engine
        # that takes steps only inside `generate` never learns that its last saves have ended, so their retained blocks
        # would keep it from ever resetting or sleeping.
        def reset_despite_saves() -> bool:
            with self.jobs.retained.suspended():
                if emptied := bool(reset()):
                    self._local_is_empty, self._local_is_stale = True, False
                    self._provenance.clear()
            return emptied

        blocks.reset_prefix_cache = reset_despite_saves

    def arrive(self, request: Any) -> RequestState:
        """Start tracking a new request."""
        tracked = self._tracked[request.request_id] = self._arrivals[request.request_id] = RequestState(request)
        if self._key_inputs.is_slow(request):
            tracked.pending_inputs = self._readers.submit(self._key_inputs.make, request)
        else:
            tracked.inputs = self._key_inputs.make(request)
        return tracked

    def match(self, request: Any, local: int) -> int | None:
        """Return how many tokens can be loaded after the `local` ones that vLLM has, or None to be asked again."""
        tracked = self._tracked.get(request.request_id) or self.arrive(request)
        # vLLM asks only about a request that has no blocks, so this one was preempted.
        if tracked.admitted:
            tracked.admitted = tracked.has_run = tracked.may_save = False
        tracked.local, tracked.offered, tracked.is_sound = local, 0, None
        if not tracked.may_load or request.skip_reading_prefix_cache:
            return 0
        if tracked.give_up_at is None:
            tracked.give_up_at = time.monotonic() + self.store.settings.timeout
        found, is_final = self._find(tracked)
        if not is_final and time.monotonic() < tracked.give_up_at:
            self._has_deferred = True
            return None
        tracked.offered = 0 if found <= local or self._audits(tracked, found) else found - local
        return tracked.offered

    def admit(self, request: Any, external: int) -> None:
        """Record that vLLM has allocated the request's blocks, and plan the load of `external` tokens into them."""
        tracked = self._tracked.get(request.request_id) or self.arrive(request)
        if tracked.admitted:
            return
        tracked.admitted, self._local_is_empty = True, False
        is_sound = self._provenance.is_sound(tracked) and not (self._local_is_stale and tracked.local)
        tracked.may_save = self._config.kv_transfer_config.is_kv_producer and is_sound
        tracked.planned = tracked.local + external
        self._admissions.append(tracked)
        if lookup := tracked.lookup:
            # If vLLM's own cache has the whole prompt, no lookup is made and the store is assumed to have it too. That
            # is not assumed where a decode instance depends on it, since the store may have evicted it.
            is_assumed = tracked.local >= lookup.most and not self._role.hands_over(request)
            stored = tracked.local if is_assumed else lookup.found or 0
            if tracked.audit_until:
                stored = min(stored, tracked.local // self._groups.stride * self._groups.stride)
            tracked.saved = tracked.restorable = stored
            self._events.add("tokens_asked", lookup.most - tracked.local)
            self._events.add("tokens_matched", tracked.offered)
        if external:
            self.jobs.load(tracked, tracked.local + external)
        self._dequeue(tracked)

    def plan(self, output: Any) -> Step:
        """Return the workers' jobs for the step in `output`, which vLLM has just scheduled."""
        self._step += 1
        self._postpone_unconfirmed_saves(output)
        model, stride, awaited = self.store.take_new_model(), self._groups.stride, set()
        for request_id in output.preempted_req_ids or ():
            if tracked := self._tracked.get(request_id):
                self._uncache_unwritten(tracked)
        for request_id, scheduled in output.num_scheduled_tokens.items():
            tracked = self._tracked[request_id]
            if not tracked.has_run and tracked.request.num_computed_tokens > tracked.planned:
                self._check_foreign_hit(tracked)
            tracked.planned = tracked.request.num_computed_tokens + scheduled
            if not self.store.connector:
                continue
            request, tracked.has_run = tracked.request, True
            before, computed = request.num_computed_tokens, tracked.planned
            needed = before < request.num_prompt_tokens and self._role.hands_over(request)
            if needed and computed >= request.num_prompt_tokens:
                awaited.add(request_id)
            if computed - tracked.saved >= stride and tracked.saves_from_step <= self._step and tracked.has_inputs():
                self.jobs.save(tracked, computed, needed=needed)
        self._serve_waiting_requests()
        loads, saves = self.jobs.take()
        if self._awaits_saves:
            awaited.update(job.request_id for job in saves)
        waiting = self._has_deferred or bool(self.jobs) or self.store.awaits_digest
        idle = waiting and not output.num_scheduled_tokens and not self._is_computing()
        self._wait_left, self._has_deferred = self._wait_per_pass, False
        step = Step(loads, saves, awaited, model, idle)
        self._postpones_metrics = step.postpones_metrics
        return step

    def take_reports(self, output: Any) -> None:
        """Process what the workers reported in a `KVConnectorOutput`."""
        if output.invalid_block_ids:
            self._distrust(output.invalid_block_ids)
        if (report := output.kv_connector_worker_meta) is not None:
            self.store.add_shards(report.shards)
            self.jobs.settle(report.outcomes)

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Save the rest of a finished request and forget it. Returns the `kv_transfer_params` for its response."""
        if (tracked := self._tracked.pop(request.request_id, None)) is None:
            return None
        self._dequeue(tracked)
        if tracked.pending_inputs:
            tracked.pending_inputs.cancel()
        answered = request.status in (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)
        # A request that ends on a stop string has the status of an aborted one, so those are saved too.
        if tracked.has_run and (answered or tracked.saves_from_step <= self._step) and self.store.connector:
            settled = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens - 1)
            self.jobs.save(tracked, settled, last=True)
        return self._role.response_marks(request, tracked.restorable) if answered else None

    def switch_weights(self) -> None:
        """Move to new keys after a weight update, so that no block is shared between the old weights and the new."""
        self.store.renew_version()
        self.jobs.drop_unsent_saves()
        self._local_is_stale = not self._local_is_empty
        for tracked in self._tracked.values():
            tracked.may_save, tracked.saved, tracked.restorable = False, 0, 0
            tracked.leave_queue()

    def take_stats(self) -> Stats | None:
        return None if self._postpones_metrics else self._events.take(self.store.connector)

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)
        for tracked in self._tracked.values():
            tracked.leave_queue()
        self.store.close()

    def _find(self, tracked: RequestState) -> tuple[int, bool]:
        """Return the cut known to be stored, and whether that answer is final, so that waiting would not improve it."""
        if not tracked.has_inputs():
            return 0, tracked.pending_inputs is None
        if tracked.lookup is None:
            if (connector := self.store.connector) is None:
                return 0, not self.store.will_open_soon
            tracked.lookup = Lookup(connector, tracked.prefix(), self._groups.stride, self._events)
            self._asking[tracked.request.request_id] = tracked
        lookup = tracked.lookup
        if tracked.local >= lookup.most:
            return 0, True
        began = time.monotonic()
        found = lookup.poll(self._wait_left)
        self._wait_left -= time.monotonic() - began
        if found is None:
            return 0, False
        if max(found, tracked.local) >= lookup.most or not self._role.awaits_prefill(tracked.request):
            return found, True
        lookup.refresh(urgent=True)
        return found, False

    def _audits(self, tracked: RequestState, found: int) -> bool:
        """Return whether to report this hit as a miss, so that its KV is computed again and compared."""
        if tracked.audit_until is None:
            can_compare = self._config.kv_transfer_config.is_kv_producer
            tracked.audit_until = found if can_compare and self._chance.random() < self.store.settings.audit else 0
        return bool(tracked.audit_until) and not tracked.request.num_preemptions

    def _check_foreign_hit(self, tracked: RequestState) -> None:
        """Distrust another connector's hit if the request has an adapter or embeddings.

        That connector goes by vLLM's hashes, which cover those only in part.
        """
        if tracked.request.lora_request is not None or tracked.request.prompt_embeds is not None:
            self._provenance.distrust(tracked)

    def _serve_waiting_requests(self) -> None:
        """For the first few waiting requests, prefetch the new ones' blocks and refresh the lookups."""
        if (connector := self.store.connector) is None:
            return
        for tracked in list(itertools.islice(self._arrivals.values(), _QUEUED_PER_STEP)):
            if tracked.has_inputs() and not tracked.request.skip_reading_prefix_cache:
                tracked.prefetch = connector.prefetch(tracked.prefix())
            if tracked.pending_inputs is None:
                del self._arrivals[tracked.request.request_id]
        for tracked in itertools.islice(self._asking.values(), _QUEUED_PER_STEP):
            if tracked.lookup and tracked.local < tracked.lookup.most:
                tracked.lookup.poll()
                tracked.lookup.refresh()

    def _dequeue(self, tracked: RequestState) -> None:
        tracked.leave_queue()
        self._arrivals.pop(tracked.request.request_id, None)
        self._asking.pop(tracked.request.request_id, None)

    def _postpone_unconfirmed_saves(self, output: Any) -> None:
        """Postpone new requests' saves while another connector's synchronous load may yet be reported as failed."""
        if output.has_sync_kv_loads:
            self._saves_from_step = self._step + self._config.max_concurrent_batches
        while self._admissions:
            self._admissions.pop().saves_from_step = self._saves_from_step

    def _uncache_unwritten(self, tracked: RequestState) -> None:
        """Remove a preempted request's uncomputed blocks from vLLM's own prefix cache.

        Priority scheduling can cache a chunk's blocks and then preempt the request before they are computed. A later
        request would hit them and save them. This runs in time, because a pass that preempts admits no request.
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
        """Stop saving each running request that has computed on one of the `bad` blocks of a failed load."""
        for request_id, tracked in self._tracked.items():
            if tracked.request.status == RequestStatus.RUNNING:
                tracked.may_save &= all(bad.isdisjoint(table) for table in self._blocks.get_block_ids(request_id))

    def _is_computing(self) -> bool:
        return any(tracked.request.num_in_flight_tokens for tracked in self._tracked.values())
