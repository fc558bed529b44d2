"""Finds how much of a request is stored, and lets a scheduling pass wait only briefly for the answer."""

from __future__ import annotations

import time

from kvconnector_vllm.common.groups import Groups
from kvconnector_vllm.common.metrics import EventBuffer
from kvconnector_vllm.scheduler.lookup import Lookup, last_cut
from kvconnector_vllm.scheduler.request_state import RequestState
from kvconnector_vllm.scheduler.roles import Role
from kvconnector_vllm.scheduler.store import Store

# How many seconds one scheduling pass may wait in all for lookups in the `local` backend. That backend answers in far
# less time than the extra engine step that asking again would cost.
_LOCAL_WAIT_SECONDS = 0.002


class Finder:
    """Makes the lookups of one engine's requests. Two more may run beside a request's own.

    One tries the keys that go by vLLM's media hashes. The other, if `finds_forks`, asks only the groups without a
    window, and so finds where the request leaves a stored prompt even if no window is stored there.
    """

    def __init__(self, store: Store, groups: Groups, role: Role, events: EventBuffer, *, finds_forks: bool) -> None:
        self._store, self._stride, self._role, self._events = store, groups.stride, role, events
        self._finds_forks = finds_forks
        self._wait_left = self._wait_per_pass = _LOCAL_WAIT_SECONDS if store.settings.backend == "local" else 0.0

    def end_pass(self) -> None:
        self._wait_left = self._wait_per_pass

    def look_up(self, tracked: RequestState) -> Lookup | None:
        """Return the request's lookup, which is made once its keys and the store are there."""
        if tracked.lookup is None and (connector := self._store.connector) and tracked.has_keys():
            tracked.lookup = Lookup(connector, tracked.prefix(), self._stride, self._events)
        return tracked.lookup

    def find(self, tracked: RequestState) -> tuple[int, bool]:
        """Return the cut known to be stored, and whether that answer is final, so that waiting would not improve it."""
        found, is_final = self._find(tracked)
        if found <= (most := tracked.local + tracked.opt_outs.max_load_tokens):
            return found, is_final
        connector, prefix, capped = self._store.connector, tracked.prefix(), tracked.capped_lookup
        assert connector is not None
        end = last_cut(prefix, self._stride, int(most))
        if capped is None or capped.most != end:
            capped = tracked.capped_lookup = Lookup(
                connector, prefix.head(end // prefix.block_size), self._stride, self._events
            )
        return (0, False) if (within := self._poll(capped)) is None else (within, True)

    def _find(self, tracked: RequestState) -> tuple[int, bool]:
        if not tracked.has_inputs():
            return 0, tracked.pending_inputs is None
        is_opening = self._store.will_open_soon  # read first, since it may open at any moment
        if (lookup := self.look_up(tracked)) is None:
            return 0, not is_opening
        lookup.poll()
        if tracked.local >= lookup.most:  # the answer only decides whether to save
            return 0, True
        self._start_others(tracked)
        if (found := self._poll(lookup)) is None:
            return 0, False
        if found >= lookup.most:
            return found, True
        others = [self._poll(other) for other in (tracked.hashed_lookup, tracked.fork_lookup) if other]
        if None in others:
            return found, False
        if tracked.hashed_lookup and (tracked.hashed_lookup.found or 0) > found:
            tracked.use_hashed_media()
            return self._find(tracked)
        if not self._role.awaits_prefill(tracked.request) or found + self._stride > tracked.opt_outs.max_offload_tokens:
            return found, True
        lookup.refresh(urgent=True)
        return found, False

    def _start_others(self, tracked: RequestState) -> None:
        connector, inputs, request = self._store.connector, tracked.inputs, tracked.request
        assert connector is not None and inputs is not None
        # Once the workers have a part of the request's prefix, its keys can no longer change.
        if tracked.hashed_lookup is None and inputs.media != inputs.hashed_media and not tracked.sent:
            prefix = inputs.with_hashed_media().prefix(request.all_token_ids, request.num_prompt_tokens)
            prefix = prefix.limited(load_tiers=tracked.opt_outs.load_tiers)
            tracked.hashed_lookup = Lookup(connector, prefix, self._stride, self._events)
            tracked.hashed_lookup.poll()
        if tracked.fork_lookup is None and self._finds_forks:
            tracked.fork_lookup = Lookup(self._store.without_windows(), tracked.prefix(), self._stride, self._events)
            tracked.fork_lookup.poll()

    def _poll(self, lookup: Lookup) -> int | None:
        began = time.monotonic()
        found = lookup.poll(self._wait_left)
        self._wait_left -= time.monotonic() - began
        return found
