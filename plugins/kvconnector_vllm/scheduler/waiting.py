"""Uses the time that requests spend in vLLM's queue to look them up, and to prefetch the hits."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable

from vllm.v1.request import RequestStatus

import kvconnector as kvc
from kvconnector_vllm.scheduler.lookup import Lookup
from kvconnector_vllm.scheduler.request_state import RequestState

_CHECKED_PER_STEP = 8
# A prefetch of blocks in DRAM only keeps them from being evicted, which is worth its cost after this long a wait.
_AT_RISK_SECONDS = 1.0


class Waiting:
    """The requests that have no blocks yet. `look_up` starts a request's lookup, if it can have one."""

    def __init__(self, look_up: Callable[[RequestState], Lookup | None]) -> None:
        self._look_up = look_up
        self._latest: Lookup | None = None
        self._new: dict[RequestState, None] = {}
        self._undecided: dict[RequestState, None] = {}  # looked up, and may yet need a prefetch
        self._asked: dict[RequestState, None] = {}  # vLLM has asked about them, so they are next to run

    def add(self, tracked: RequestState) -> None:
        self._new[tracked] = None

    def note_asked(self, tracked: RequestState) -> None:
        self._asked[tracked] = None

    def remove(self, tracked: RequestState) -> None:
        tracked.leave_queue()
        for requests in (self._new, self._undecided, self._asked):
            requests.pop(tracked, None)

    def serve(self, connector: kvc.Connector, step: int) -> None:
        """Do a bounded amount of work for the requests that scheduling pass number `step` has left waiting."""
        # One at a time, so that these never queue up before a lookup that vLLM is waiting for.
        if self._latest and self._latest.poll() is not None:
            self._latest = None
        for tracked in list(itertools.islice(self._new, _CHECKED_PER_STEP)):
            if self._latest:
                break
            del self._new[tracked]
            if tracked.request.skip_reading_prefix_cache or not tracked.opt_outs.max_load_tokens:
                continue
            if lookup := self._look_up(tracked):
                self._undecided[tracked] = None
                self._latest = lookup if lookup.poll() is None else None
            elif tracked.pending_inputs:
                self._new[tracked] = None
        for tracked in list(itertools.islice(self._undecided, _CHECKED_PER_STEP)):
            del self._undecided[tracked]
            if not self._settle_prefetch(tracked, connector, step):
                self._undecided[tracked] = None
        for tracked in itertools.islice(self._asked, _CHECKED_PER_STEP):
            if tracked.lookup and tracked.local < tracked.lookup.most:
                self._settle_prefetch(tracked, connector, step)
                tracked.lookup.refresh(has_moved=bool(tracked.declined and tracked.prefetch))

    def _settle_prefetch(self, tracked: RequestState, connector: kvc.Connector, step: int) -> bool:
        """Prefetch the request's hit if that is of use now. Returns False if it may be of use later."""
        if (lookup := tracked.lookup) is None:
            return True
        if (found := lookup.poll()) is None:
            return False
        if tracked.prefetch or found <= tracked.local:
            return True
        # Such a request does not wait for its turn, but for the store or for a load that is about to start.
        if tracked.deferred_in == step or tracked.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
            return False
        if lookup.is_in_dram and time.monotonic() - tracked.arrived_at < _AT_RISK_SECONDS:
            return False
        tracked.prefetch = connector.prefetch(tracked.prefix())
        return True
