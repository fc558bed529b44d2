"""Knows which requests are loading, so that one prefix is loaded once and a new load's queue can be estimated."""

from __future__ import annotations

import bisect
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

from vllm.v1.request import RequestStatus

from kvconnector_vllm.common.groups import Groups
from kvconnector_vllm.scheduler.request_state import RequestState

# Waiting for another request's load costs that load's time and an engine step. It must spare a request at least this
# many tokens, and these shares of the other load and of its own.
_LEAST_TOKENS = 64
_SHARE_OF_THEIRS = 1 / 4
_SHARE_OF_OURS = 1 / 8


class LoadsInFlight:
    """The requests that have been offered a hit, until vLLM has put the loaded blocks into its own prefix cache.

    A request that needs the same blocks as one of them, its leader, waits and then finds them in that cache. Whether a
    request is loading is read from its status. That also covers aborts, failures, and loads that vLLM starts late.
    """

    def __init__(self, blocks: Any, groups: Groups, timeout: float) -> None:
        self._can_share: bool = blocks.enable_caching
        self._hash_size: int = blocks.block_pool.hash_block_size
        self._groups, self._timeout = groups, timeout
        self._offered: dict[RequestState, None] = {}

    def add(self, tracked: RequestState) -> None:
        self._offered[tracked] = None

    def discard(self, tracked: RequestState) -> None:
        self._offered.pop(tracked, None)

    def tokens_by_tier(self) -> Counter[str]:
        """Return how many tokens are on their way from each tier."""
        total: Counter[str] = Counter()
        for tracked in self._loading():
            for tier, tokens in tracked.offered_by_tier.items():
                total[tier] += tokens
        return total

    def should_wait(self, tracked: RequestState, found: int) -> bool:
        """Return whether the request, whose hit ends at token `found`, is to wait for another request's load."""
        if not self._can_share or (tracked.follows_until is not None and time.monotonic() >= tracked.follows_until):
            return False
        if leader := tracked.leader:
            if _is_loading(leader):
                return True
            tracked.leader = None
            # The load failed, or vLLM's cache did not keep its blocks. More waiting would only serialise the loads.
            if tracked.local <= tracked.local_before_wait and leader.request.status != RequestStatus.FINISHED_ABORTED:
                tracked.follows_until = 0.0
                return False
        tracked.leader = next((other for other in self._loading() if self._spares(other, tracked, found)), None)
        if tracked.leader:
            tracked.local_before_wait = tracked.local
            tracked.follows_until = tracked.follows_until or time.monotonic() + self._timeout
        return tracked.leader is not None

    def _loading(self) -> Iterable[RequestState]:
        self._offered = dict.fromkeys(filter(_is_loading, self._offered))
        return self._offered

    def _spares(self, leader: RequestState, tracked: RequestState, found: int) -> bool:
        """Return whether the end of the leader's load would leave enough of the request's hit in vLLM's cache."""
        theirs, ours, size = leader.request.block_hashes, tracked.request.block_hashes, self._hash_size
        first, end = tracked.local // size, leader.request.num_computed_tokens
        last = min(min(end, found) // size, len(theirs), len(ours))
        if first >= last or theirs[first] != ours[first]:
            return False
        shared = size * bisect.bisect_left(range(last), True, first, key=lambda at: theirs[at] != ours[at])
        # A window or a recurrent state is loaded only for the cut, so no earlier position can be resumed from.
        if shared < end and not self._groups.resumes_anywhere:
            return False
        least = max(_LEAST_TOKENS, (end - leader.local) * _SHARE_OF_THEIRS, (found - tracked.local) * _SHARE_OF_OURS)
        if shared - tracked.local < least or leader.inputs is None or tracked.inputs is None:
            return False
        # vLLM's hashes can be equal for different content, and waiting would then turn a right hit into a wrong one.
        return leader.inputs.agrees_with(tracked.inputs, shared)


def _is_loading(tracked: RequestState) -> bool:
    return bool(tracked.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
