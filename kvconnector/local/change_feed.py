"""Reads a tier's journal for the core, and says which of a chain's blocks the tier holds."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from kvconnector.backend.change_feed import Answer, Question
from kvconnector.local.blocks import SECTION_BLOCKS, Blocks, scope_id, within
from kvconnector.local.disk.store import Disk
from kvconnector.local.dram.store import Dram
from kvconnector.local.entries import spans, without
from kvconnector.local.index import journal
from kvconnector.local.recovery import RecoveringStore

_SECONDS = 1.0


class JournalFeed:
    """Follows the store that the engine's own calls have opened. It never creates or repairs one."""

    def __init__(self, store: RecoveringStore[Any]) -> None:
        self.tier: str = store.folder.tier
        self._store = store
        self._followed: Path | None = None
        self._position = 0

    def changes(self) -> Sequence[int] | None:
        store, remaining = self._opened(), within(_SECONDS)
        if not store.intact():
            raise OSError("one of its files was deleted or cut")
        with store.database.reading(remaining) as txn:
            topics, end, is_due = journal.read(txn, self._position)
        if is_due:
            # While the journal still runs, a busy write lock costs nothing.
            with suppress(*([] if topics is None else [TimeoutError])), store.database.writing(remaining) as txn:
                journal.renew(txn)
                end = journal.read(txn, end)[1] if topics is None else end
        is_same = store.store == self._followed
        self._followed, self._position = store.store, end
        return topics if is_same else None

    def answer(self, question: Question) -> Answer:
        blocks, places = _blocks(question), np.arange(question.start, len(question.keys))
        found = self._opened().find(blocks, places, within(_SECONDS))
        # A gap is nearly always filled from its start. The disk may get a chain's end first, if DRAM had no room.
        gaps = spans(without(places, found.places))
        awaited = journal.topics_of_keys(blocks.keys[place] for first, end in gaps for place in {first, end - 1})
        return Answer(found.places, journal.topics_of_serials(found.serials) + awaited)

    def _opened(self) -> Dram | Disk:
        if (store := self._store.opened) is None:
            raise OSError("it is not open")
        return store  # type: ignore[no-any-return]


def _blocks(question: Question) -> Blocks:
    """Describe the blocks for a search, which needs neither their true depths nor their parents."""
    keys, length = question.keys, SECTION_BLOCKS if question.whole_chain else 1
    return Blocks(
        scope=scope_id(question.scope.digest),
        description=question.scope.description,
        size=question.scope.layout.block_bytes,
        windowed=False,
        keys=keys,
        parent_of=lambda place: None,
        depths=range(len(keys)),
        section_of=lambda place: (start := place - place % length, start + length),
    )
