"""Announces the store's blocks in vLLM's stream of KV events, from which a router learns where a prefix is."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from vllm.distributed.kv_events import (
    MEDIUM_CPU,
    MEDIUM_STORAGE,
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    KVEventBatch,
)
from vllm.logger import init_logger
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

import kvconnector as kvc
from kvconnector.engine import Change
from kvconnector_vllm.common.call_stack import callers
from kvconnector_vllm.common.groups import Groups
from kvconnector_vllm.scheduler.block_contents import BlockContents
from kvconnector_vllm.scheduler.request_state import RequestState
from kvconnector_vllm.scheduler.store import Store

logger = init_logger("vllm.kvconnector")

_MEDIA = {"dram": MEDIUM_CPU, "disk": MEDIUM_STORAGE}
_BLOCKS_AT_ONCE = 2048  # in one event, as encoding it holds the GIL


class KVEvents:
    """Follows each request's blocks, and publishes what the tiers of `local` gain and lose of them.

    vLLM asks a connector for events only after a step. An idle engine takes none, while other processes go on evicting
    its blocks. So the events go straight to the scheduler's publisher, and wait for `take` only if it has none.
    """

    def __init__(self, store: Store, groups: Groups, blocks: Any) -> None:
        self._store, self._blocks = store, blocks
        self._scheduler = next((each for each in callers("__init__") if hasattr(each, "kv_event_publisher")), None)
        self._waiting: deque[Any] = deque()
        full = [group for group in groups.members if group.window is None]
        self._groups = [group for group in full if group.block_size == full[0].block_size]
        if not full or "local" not in store.settings.backend.split(","):
            logger.info("kvconnector publishes no KV events: they cover full-attention layers in the local backend")
        self._watch: kvc.Watch | None = None
        self._has_served = False

    def note_arrival(self) -> None:
        """Before the first request, tell a router to forget what an earlier engine at this address announced."""
        # From `take` the event would come after those of vLLM's own cache, and clear them too.
        if self._scheduler and not self._has_served:
            self._publish([AllBlocksCleared()])
        self._has_served = True

    def follow(self, tracked: RequestState) -> None:
        """Follow the blocks of all the request's tokens so far."""
        if not (self._groups and (connector := self._store.connector) and tracked.has_keys()):
            return
        self._watch = self._watch or connector.watch(self._announce)
        pool, size = self._blocks.block_pool, self._groups[0].block_size
        step = size // pool.hash_block_size
        hashes = tracked.request.block_hashes[step - 1 :: step]
        self._watch.follow(tracked.prefix(), hashes, partial(BlockContents, tracked.request, size, pool))

    def note_reset(self) -> None:
        """Announce everything again, after the `AllBlocksCleared` with which vLLM has reset its own cache."""
        if self._watch:
            self._publish(self._blocks.take_events())
            self._watch.repeat()

    def take(self) -> list[Any]:
        return [self._waiting.popleft() for _ in range(len(self._waiting))]

    def close(self) -> None:
        if self._watch:
            self._watch.close()

    def _announce(self, changes: Sequence[Change]) -> None:
        for change in changes:
            for first in range(0, len(change.names), _BLOCKS_AT_ONCE):
                self._publish([self._event(change, first, group.number) for group in self._groups])

    def _event(self, change: Change, first: int, group: int) -> Any:
        hashes = list(map(maybe_convert_block_hash, change.names[first : first + _BLOCKS_AT_ONCE]))
        common = {"block_hashes": hashes, "medium": _MEDIA[change.tier], "group_idx": group}
        if not change.is_stored:
            return BlockRemoved(**common)
        parent = change.names[first - 1] if first else change.parent
        return BlockStored(
            parent_block_hash=None if parent is None else maybe_convert_block_hash(parent),
            kv_cache_spec_kind=self._blocks.kv_cache_event_metadata[group][0],
            **common,
            **change.details.event_fields(change.offset + first, len(hashes)),
        )

    def _publish(self, events: list[Any]) -> None:
        if self._scheduler is None:
            self._waiting.extend(events)
        elif events:
            with suppress(RuntimeError):  # vLLM closes its publisher before its connector
                self._scheduler.kv_event_publisher.publish(KVEventBatch(ts=time.time(), events=events))
