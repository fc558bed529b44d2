"""Handles the sessions of a trace: when each turn arrives, and its whole prompt if its line has only what it adds."""

import random
from array import array
from collections.abc import Iterator, Sequence
from itertools import groupby, islice

import xxhash

from kvconnector.cli.replay.records import Record


def arrival_times(records: Sequence[Record]) -> list[float] | None:
    """Return when each request arrives, or None if the trace does not say that for all of them.

    A turn without a time of its own comes its `delay` after the previous one, as if that had taken no time.
    """
    times: list[float] = []
    latest: dict[int | None, float] = {}
    for record in records:
        before = latest.get(record.session)
        if record.time is not None:
            times.append(record.time if before is None else max(before, record.time))
        elif before is not None:
            times.append(before + max(0, record.delay or 0))
        else:
            return None
        if record.session is not None:
            latest[record.session] = times[-1]
    return times


def interleaved(records: Sequence[Record], at_once: int) -> Iterator[Record]:
    """Yield the next turn of one of `at_once` conversations, chosen at random. When one ends, another begins."""
    waiting = (list(turns)[::-1] for _, turns in groupby(records, lambda record: record.line))
    going_on, chooser = list(islice(waiting, at_once)), random.Random(0)
    while going_on:
        place = int(chooser.random() * len(going_on))
        yield going_on[place].pop()
        if not going_on[place]:
            going_on[place] = going_on[-1]
            going_on[-1:] = islice(waiting, 1)


def later_turns(records: Sequence[Record]) -> Iterator[tuple[Record, Record]]:
    """Yield each turn that is not the first of its session, after the turn before it."""
    previous: dict[int, Record] = {}
    for record in records:
        if record.session is not None:
            if before := previous.get(record.session):
                yield before, record
            previous[record.session] = record


def repeats(before: Record, turn: Record) -> bool | None:
    """Return whether `turn` begins with the prompt of the turn `before` it, or None if their ids cannot show that."""
    if before.ids and before.ids[:1] == turn.ids[:1]:
        return True
    # The id of a block that is not full changes as the block fills.
    return None if before.tokens < before.block_tokens and before.tokens < turn.tokens else False


class Conversation:
    """A session's prompt as it grows by each turn's input and answer. `ids` has one entry for each full block."""

    def __init__(self, block_tokens: int) -> None:
        self.ids = array("Q")
        self._block_tokens = block_tokens
        self._open: list[tuple[int | str, int, int]] = []  # the last block's pieces: source, offset in it and length
        self._open_tokens = 0
        self._previous: Record | None = None

    def length_with(self, turn: Record) -> int:
        """Return how many tokens the prompt of `turn` will have."""
        answer = self._previous.generated if self._previous else 0
        return len(self.ids) * self._block_tokens + self._open_tokens + answer + turn.tokens

    def add(self, turn: Record) -> None:
        """Append the answer to the previous turn, which no other session has, and then the input of `turn`."""
        if self._previous:
            self._append(f"answer {self._previous.line}", self._previous.generated)
        for place, start in enumerate(range(0, turn.tokens, self._block_tokens)):
            source = turn.ids[place] if place < len(turn.ids) else f"input {turn.line}"
            self._append(source, min(self._block_tokens, turn.tokens - start))
        self._previous = turn

    def _append(self, source: int | str, tokens: int) -> None:
        if isinstance(source, int) and tokens == self._block_tokens and not self._open:
            self.ids.append(source)
            return
        offset = 0
        while length := min(tokens - offset, self._block_tokens - self._open_tokens):
            self._open.append((source, offset, length))
            offset, self._open_tokens = offset + length, self._open_tokens + length
            if self._open_tokens == self._block_tokens:
                self.ids.append(xxhash.xxh3_64_intdigest(repr(self._open).encode()))
                self._open, self._open_tokens = [], 0
