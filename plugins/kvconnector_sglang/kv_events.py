"""Tells SGLang which pages the store gains and loses, for the stream of KV events that a router reads."""

import copy
import inspect
import itertools
import logging
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import Any

from sglang.srt.disaggregation.kv_events import BlockRemoved, BlockStored, StorageMedium
from sglang.srt.runtime_context import get_observability

import kvconnector as kvc
from kvconnector.engine import Change
from kvconnector.settings import Settings
from kvconnector_sglang.key_scheme import page_prefix

logger = logging.getLogger("kvconnector")

# SGLang keeps one medium for a page, and CPU_PINNED is that of its own host pool. Routers skip the events of an owner
# that they do not know, so `ownership` stays unset.
_MEDIUM = StorageMedium.DISK


def are_wanted(config: Any, settings: Settings, logs: bool) -> bool:
    """Say whether to publish events. SGLang would refuse a backend that offers them where it cannot take them."""
    if not get_observability().kv_events_config or "local" not in settings.backend.split(","):
        return False
    is_late = any(frame.filename.endswith("storage_attachment.py") for frame in inspect.stack(0))
    if not (is_possible := not is_late and config.pp_size == config.dcp_size == 1) and logs:
        logger.warning(
            "kvconnector publishes no KV events, so a router sees only SGLang's own caches: name it at launch, "
            "without pipeline or decode context parallelism"
        )
    return is_possible


class PageEvents:
    """Follows the pages of one pool on this rank. SGLang itself waits until every rank has a page."""

    def __init__(self, pool: str, connector: kvc.Connector, page_size: int) -> None:
        self.pool, self.connector, self._page_size = pool, connector, page_size
        self._tiers: Counter[Any] = Counter()  # how many of them hold each page
        self._events: deque[Any] = deque()
        self.watch = connector.watch(self._record)

    def __len__(self) -> int:
        return len(self._events)

    def follow(self, keys: Sequence[str], described: Mapping[str, Any]) -> None:
        """Follow the leading pages of `keys` for which SGLang has given a `BlockStored` in `described`."""
        if pages := [described[key] for key in itertools.takewhile(described.__contains__, keys)]:
            names, prefix = [page.block_hashes[0] for page in pages], page_prefix(keys[: len(pages)], self._page_size)
            self.watch.follow(prefix, names, lambda first, end: pages[first:end], parent=pages[0].parent_block_hash)

    def take(self) -> list[Any]:
        """Return the waiting events, up to a store after a removal, as SGLang would let the two cancel out."""
        taken: list[Any] = []
        while self._events:
            if taken and isinstance(taken[-1], BlockRemoved) and isinstance(self._events[0], BlockStored):
                break
            taken.append(self._events.popleft())
        return taken

    def _record(self, changes: Sequence[Change]) -> None:
        for change in changes:
            for place, name in enumerate(change.names, change.offset):
                self._tiers[name] += 1 if change.is_stored else -1
                if change.is_stored and self._tiers[name] == 1:
                    event = copy.copy(change.details[place])
                    event.medium = _MEDIUM
                    self._events.append(event)
                elif not self._tiers[name]:
                    del self._tiers[name]
                    self._events.append(BlockRemoved(block_hashes=[name], medium=_MEDIUM))
