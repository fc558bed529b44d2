"""Decides in vLLM's scheduler what each request loads and saves, without ever waiting for a remote store."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vllm.logger import init_logger
from vllm.v1.request import RequestStatus

from kvconnector_vllm.common import extra_config
from kvconnector_vllm.common.adapters import AdapterFiles
from kvconnector_vllm.common.groups import Groups
from kvconnector_vllm.common.metrics import EventBuffer, Stats
from kvconnector_vllm.messages import Step
from kvconnector_vllm.scheduler.finder import Finder
from kvconnector_vllm.scheduler.jobs import Jobs
from kvconnector_vllm.scheduler.key_inputs import KeyInputsReader
from kvconnector_vllm.scheduler.kv_events import KVEvents
from kvconnector_vllm.scheduler.loads_in_flight import LoadsInFlight
from kvconnector_vllm.scheduler.opt_outs import OptOutReader
from kvconnector_vllm.scheduler.provenance import Provenance
from kvconnector_vllm.scheduler.request_state import RequestState
from kvconnector_vllm.scheduler.roles import Role
from kvconnector_vllm.scheduler.speeds import PrefillSpeed
from kvconnector_vllm.scheduler.store import Store
from kvconnector_vllm.scheduler.waiting import Waiting
from kvconnector_vllm.scheduler.weight_changes import WeightChanges

logger = init_logger("vllm.kvconnector")


class SchedulerSide:
    """The connector's work in vLLM's scheduler.

    A new request goes to `arrive`, then to `match` until that gives a hit length, and to `admit` once it has
    blocks. Each step then has a `plan` before it and `take_reports` and `end_step` after it. `finish` ends a request.

    Every load is asynchronous. In a hybrid model vLLM can recover from the failure of no other kind, and this way
    nothing is computed from blocks whose load may still fail.
    """

    def __init__(
        self, config: Any, cache_config: Any, overrides: Mapping[str, Any], *, nested: bool, awaits_saves: bool
    ) -> None:
        self._config, self._awaits_saves = config, awaits_saves
        self._groups = Groups.of(config, cache_config)
        self.store = Store(config.parallel_config.world_size, overrides)
        self.weights = WeightChanges(self.store, config.parallel_config.world_size, overrides, self._forget_weights)
        self._role = Role(self.store.settings.role, reads_marks=not nested)
        self._key_inputs = KeyInputsReader(config, self._groups.block_size, AdapterFiles(config.lora_config, overrides))
        self._opt_outs = OptOutReader(self.store.settings.backend)
        self._readers = ThreadPoolExecutor(2, "kvconnector-keys")
        self._events = EventBuffer("scheduler")
        self._tracked: dict[str, RequestState] = {}
        self._prefilling: dict[RequestState, None] = {}
        self._prefill = PrefillSpeed(config.max_concurrent_batches, config.model_config.get_hidden_size())
        self._admissions: list[RequestState] = []
        self._chance = random.Random()  # vLLM seeds the global generator alike in every engine
        self._step = self._saves_from_step = 0
        self._has_deferred = self._flushes_metrics = False
        self._local_is_empty, self._local_is_stale = True, False
        self.kv_events: KVEvents | None = None

    def bind(self, blocks: Any) -> None:
        """Attach to vLLM's `KVCacheManager`, which is `blocks`."""
        self._blocks = blocks
        self.jobs = Jobs(self._config, self._groups, blocks, self.store.settings, self._events, self._prefill)
        finds_forks = self.jobs.tables.leaves_out_cuts
        self._finder = Finder(self.store, self._groups, self._role, self._events, finds_forks=finds_forks)
        self._waiting = Waiting(self._finder.look_up)
        self._loads = LoadsInFlight(blocks, self._groups, self.store.settings.timeout)
        self._provenance = Provenance(blocks, self._groups, self._tracked.get)
        if blocks.block_pool.enable_kv_cache_events:
            self.kv_events = KVEvents(self.store, self._groups, blocks)
        reset = blocks.reset_prefix_cache

        # vLLM refuses to reset its prefix cache while any block is allocated, and has no hook before a reset. An engine
        # that takes steps only inside `generate` never learns that its last saves have ended, so their retained blocks
        # would keep it from ever resetting or sleeping.
        def reset_despite_saves() -> bool:
            with self.jobs.retained.suspended():
                if emptied := bool(reset()):
                    self._local_is_empty, self._local_is_stale = True, False
                    self._provenance.clear()
                    if self.kv_events:
                        self.kv_events.note_reset()
            return emptied

        blocks.reset_prefix_cache = reset_despite_saves

    def arrive(self, request: Any) -> RequestState:
        """Start tracking a new request."""
        opt_outs = self._opt_outs.read(request)
        may_load = extra_config.looks_up(self._config) and opt_outs.max_load_tokens > 0
        tracked = self._tracked[request.request_id] = RequestState(request, opt_outs, may_load=may_load)
        self._waiting.add(tracked)
        if self.kv_events:
            self.kv_events.note_arrival()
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
        tracked.local, tracked.offered, tracked.declined, tracked.is_sound = local, 0, 0, None
        self._prefilling.pop(tracked, None)
        self._loads.discard(tracked)
        if tracked.may_load and not request.skip_reading_prefix_cache and not self._decide(tracked):
            self._has_deferred, tracked.deferred_in = True, self._step
            return None
        if local + tracked.offered <= self._groups.replayed:  # vLLM gives up a hit that it would have to replay in full
            tracked.local = 0
        return tracked.offered

    def admit(self, request: Any, external: int) -> None:
        """Record that vLLM has allocated the request's blocks, and plan the load of `external` tokens into them."""
        tracked = self._tracked.get(request.request_id) or self.arrive(request)
        if tracked.admitted:
            return
        tracked.admitted, self._local_is_empty = True, False
        if request.mm_features and not self.weights.can_trust_encoder():
            self._provenance.distrust(tracked)
        if is_stale := self._local_is_stale and tracked.local:
            logger.warning_once(
                "vLLM's prefix cache may be of earlier weights, so kvconnector saves no request that hits in it until "
                "that cache is reset."
            )
        is_sound = self._provenance.is_sound(tracked) and not is_stale
        tracked.may_save = extra_config.saves(self._config) and is_sound and tracked.opt_outs.max_offload_tokens > 0
        tracked.planned, tracked.due_at = tracked.local + external, 0
        tracked.failed_from, tracked.unconfirmed = math.inf, None
        self._admissions.append(tracked)
        if lookup := tracked.lookup:
            # If vLLM's own cache has the whole prompt, the request does not wait for its lookup, and the store is
            # assumed to have it too until that answers. Where a decode instance depends on it, it is saved at once.
            is_assumed = tracked.local >= lookup.most and not self._role.hands_over(request)
            stored = tracked.local if is_assumed else lookup.found or 0
            tracked.unconfirmed = lookup if is_assumed else None
            tracked.cuts = tuple(each.found for each in (lookup, tracked.fork_lookup) if each and each.found)
            if tracked.audit_until:
                stored = min(stored, tracked.local // self._groups.stride * self._groups.stride)
            tracked.saved = tracked.restorable = stored
            self._events.add("tokens_asked", lookup.most - tracked.local)
            self._events.add("tokens_matched", tracked.offered + tracked.declined)
            if tracked.declined:
                self._events.add("tokens_declined", tracked.declined)
                self._events.add("cut_short", 1, "load", "declined")
        if external:
            self.jobs.load(tracked, tracked.local + external)
        else:
            self._prefilling[tracked] = None
        if self.kv_events:
            self.kv_events.follow(tracked)
        self._waiting.remove(tracked)

    def plan(self, output: Any) -> Step:
        """Return the workers' jobs for the step in `output`, which vLLM has just scheduled."""
        self._step += 1
        self._postpone_unconfirmed_saves(output)
        model, check, work = self.weights.take_model(), self.weights.take_check(), 0.0
        awaited: set[str] = set()
        for request_id in output.preempted_req_ids or ():
            if tracked := self._tracked.get(request_id):
                self._prefilling.pop(tracked, None)
                self._uncache_unwritten(tracked)
        requests = self._tracked
        for request_id, scheduled in output.num_scheduled_tokens.items():
            tracked = requests[request_id]
            computed = tracked.request.num_computed_tokens + scheduled
            if computed >= tracked.due_at:
                work += self._advance(tracked, computed, awaited)
            tracked.planned = computed
        if connector := self.store.connector:
            self._waiting.serve(connector, self._step - 1)
        loads, saves, tails, ended = self.jobs.take()
        if self._awaits_saves:
            awaited.update(job.request_id for job in saves)
        waiting = self._has_deferred or bool(self.jobs) or self.store.awaits_digest
        idle = waiting and not output.num_scheduled_tokens and not self._is_computing()
        self._has_deferred = False
        self._finder.end_pass()
        # Gathering metrics in a step that loads or computes a prompt would add to its TTFT.
        only_generates = bool(output.num_scheduled_tokens) and not (work or loads)
        self._flushes_metrics = not requests or (only_generates and self._may_stop())
        self._prefill.begin_step(work)
        return Step(loads, saves, tails, ended, awaited, model, check, idle, self._flushes_metrics)

    def take_reports(self, output: Any) -> None:
        """Process what the workers reported in a `KVConnectorOutput`."""
        if output.invalid_block_ids:
            self._distrust(output.invalid_block_ids)
        if (report := output.kv_connector_worker_meta) is not None:
            self.store.add_shards(report.shards)
            self.weights.add_checksums(report.checksums)
            self.jobs.settle(report.outcomes)

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Save the rest of a finished request and forget it. Returns the `kv_transfer_params` for its response."""
        if (tracked := self._tracked.pop(request.request_id, None)) is None:
            return None
        self._waiting.remove(tracked)
        self._loads.discard(tracked)
        self._prefilling.pop(tracked, None)
        self.jobs.forget(tracked)
        if tracked.pending_inputs:
            tracked.pending_inputs.cancel()
        answered = request.status in (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)
        # A request that ends on a stop string has the status of an aborted one, so those are saved too.
        if tracked.has_run and (answered or tracked.saves_from_step <= self._step) and self.store.connector:
            settled = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens - 1)
            self.jobs.save(tracked, settled, last=True)
        if self.kv_events and tracked.has_run:  # a generated block matters to a router only for the next turn
            self.kv_events.follow(tracked)
        if self.store.trace and tracked.planned and tracked.opt_outs.max_offload_tokens and tracked.has_keys():
            # The last token has no KV.
            blocks = max(request.num_prompt_tokens, request.num_tokens - 1) // tracked.prefix().block_size
            self.store.record(tracked.prefix().head(blocks), time.monotonic() - tracked.arrived_at)
        if answered:
            stored = tracked.restorable if tracked.failed_from >= tracked.restorable else 0
            tracked.marks = self._role.response_marks(request, stored)
        return tracked.marks

    def offered_by_tier(self, request: Any) -> Mapping[str, int]:
        """Return how many tokens of the hit that `match` gave lie in each tier."""
        tracked = self._tracked.get(request.request_id)
        return tracked.offered_by_tier if tracked else {}

    def end_step(self) -> Stats | None:
        """Record that vLLM has the output of a step, and return the metrics if they are due."""
        self._prefill.end_step()
        stats = self._events.take(self.store.connector, at_once=self._flushes_metrics)
        return stats if stats or self._tracked else self._events.take_own()

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)
        for tracked in self._tracked.values():
            tracked.leave_queue()
        if self.kv_events:
            self.kv_events.close()
        self.store.close()

    def _forget_weights(self) -> None:
        """Keep what was computed or found so far apart from the keys that will be chosen next."""
        self.jobs.drop_unsent_saves()
        self._local_is_stale = not self._local_is_empty
        for tracked in self._tracked.values():
            tracked.may_save, tracked.saved, tracked.restorable = False, 0, 0
            tracked.leave_queue()

    def _advance(self, tracked: RequestState, computed: int, awaited: set[str]) -> float:
        """Plan the save for a step that takes a request to token `computed`. Returns the step's work on its prompt."""
        request = tracked.request
        before, prompt = request.num_computed_tokens, request.num_prompt_tokens
        if not tracked.has_run and before > tracked.planned:
            self._check_foreign_hit(tracked)
        if computed >= prompt:
            self._prefilling.pop(tracked, None)
        if self.store.connector:
            tracked.has_run = True
            needed = before < prompt and self._role.hands_over(request)
            if needed and computed >= prompt:
                awaited.add(request.request_id)
            has_block = computed - tracked.saved >= self._groups.stride
            if tracked.saves_from_step <= self._step and tracked.has_inputs():
                if lookup := tracked.unconfirmed:
                    tracked.unconfirmed = None
                    self.jobs.save_if_missing(tracked, lookup)
                if has_block:
                    self.jobs.save(tracked, computed, needed=needed)
            if computed >= prompt and not tracked.unconfirmed:
                tracked.due_at = self.jobs.next_due(tracked)
        return self._prefill.work(before, computed) if before < prompt else 0.0

    def _decide(self, tracked: RequestState) -> bool:
        """Make the request's offer if it has a hit. Returns False if it is to wait for the store or another load."""
        if tracked.give_up_at is None:
            tracked.give_up_at = time.monotonic() + self.store.settings.timeout
            self._waiting.note_asked(tracked)
            if tracked.lookup and tracked.local < tracked.lookup.most:  # it was made while the request was further back
                tracked.lookup.forget_if_outdated(has_moved=tracked.prefetch is not None)
        found, is_final = self._finder.find(tracked)
        if not is_final and time.monotonic() < tracked.give_up_at:
            return False
        if found > max(tracked.local, self._groups.replayed):
            if self._loads.should_wait(tracked, found):
                return False
            if not self._audits(tracked, found):
                self._offer(tracked, found)
        return True

    def _offer(self, tracked: RequestState, found: int) -> None:
        """Offer vLLM the hit up to token `found`, less the part that would be computed sooner than it is loaded."""
        assert tracked.lookup is not None
        start, end, queued = tracked.local, found, self._loads.tokens_by_tier()
        lookup = capped if (capped := tracked.capped_lookup) and capped.found == found else tracked.lookup
        # A decode instance is there so as not to compute prompts, which would hold up all the tokens it generates.
        may_decline = self.store.settings.decline_slow_hits and not self._role.decodes(tracked.request)
        hit = lookup.by_tier(start, end)
        if may_decline and self._is_too_slow(hit, queued, start, end):
            # The hit's head may lie in a faster tier. A window would have to be looked up again for the earlier cut.
            slowest = self.jobs.slowest(hit)
            end = max(start, lookup.cut_before(slowest)) if self._groups.resumes_anywhere else start
            hit = lookup.by_tier(start, end)
            if slowest in hit or self._is_too_slow(hit, queued, start, end):
                end, hit = start, {}
        tracked.offered, tracked.declined = end - start, found - end
        tracked.offered_by_tier, tracked.queued_by_tier = hit, queued
        if tracked.offered:
            self._loads.add(tracked)

    def _is_too_slow(self, hit: Mapping[str, int], queued: Mapping[str, int], start: int, end: int) -> bool:
        def recompute() -> float:
            ahead = ((other.planned, other.request.num_prompt_tokens) for other in self._prefilling)
            return self._prefill.seconds(
                sum(self._prefill.work(*span) for span in ((start, end), *ahead) if span[0] < span[1])
            )

        return self.jobs.speeds.is_too_slow(hit, queued, recompute)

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
            for group in self._groups.members:
                while cached := pool.get_cached_block(block_hash, [group.number]):
                    pool.evict_blocks({cached[0].block_id})

    def _distrust(self, bad: set[int]) -> None:
        """Stop saving each running request that has computed on one of the `bad` blocks of a failed load."""
        for request_id, tracked in self._tracked.items():
            if tracked.request.status == RequestStatus.RUNNING:
                tracked.may_save &= all(bad.isdisjoint(table) for table in self._blocks.get_block_ids(request_id))

    def _may_stop(self) -> bool:
        """Return whether one request is left, which any token may end, or all are about to reach their length."""
        requests = self._tracked.values()
        return len(requests) == 1 or all(each.planned >= self.jobs.last_step_from(each.request) for each in requests)

    def _is_computing(self) -> bool:
        return any(tracked.request.num_in_flight_tokens for tracked in self._tracked.values())
