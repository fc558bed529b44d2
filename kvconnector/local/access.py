"""Describes one call's use of a chain, and queues such accesses until a transaction records them."""

from __future__ import annotations

import enum
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kvconnector.backend import Request
from kvconnector.eviction.history import key_id
from kvconnector.eviction.policy import Prompt, Ranking
from kvconnector.local.blocks import Blocks
from kvconnector.local.entries import Tail
from kvconnector.settings import Settings

_MOST_ACCESSES = 1024
_MOST_KEYS = 1 << 18
_MOST_TAILS = 4096


class Verb(enum.Enum):
    """The kind of call that accessed a chain. `WARM_UP` stands for any request that is `transient`."""

    LOAD = enum.auto()
    SAVE = enum.auto()
    PREFETCH = enum.auto()
    WARM_UP = enum.auto()


@dataclass(frozen=True)
class RecordedRanking:
    """A ranking that was written to the index of `store` at `tick`."""

    store: Path
    tick: int
    ranking: Ranking


@dataclass(eq=False)
class Access:
    """One call's access to the first `end` places of a chain. The engine had those before `start` already.

    Its eviction ranks are computed once, in the first write transaction that handles it. `request_id` is the same for
    all the calls of one engine request on one shard, in any process.
    """

    blocks: Blocks
    start: int
    end: int
    block_tokens: int
    prompt: Prompt | None
    verb: Verb
    request_id: int
    family: int  # the same for all shards
    prefix_keys: Sequence[bytes] = field(repr=False)  # likewise
    found: int  # how many leading blocks were already stored
    wanted: int = 0  # how many blocks the call moves, which in a window group may be fewer than `end - start`
    hold_seconds: float = 0  # for an awaited save, how long its blocks are kept for the decode instance
    hold_id: int | None = None  # of the lease that does so
    written: int = 0  # how many DRAM slots the call has been given
    tail: Tail | None = None  # from this call or, until it adds a block, from the save that it continues
    floor: int = 0  # the eviction rank of the last block that the call evicted
    overflowed: bool = False  # DRAM had no room to promote some of its blocks
    ranked: RecordedRanking | None = None
    ended: int = 0  # when the call ended, by `leases.now`

    @classmethod
    def of(cls, request: Request, verb: Verb, settings: Settings) -> Access:
        blocks, key, start = Blocks.of(request, settings), request.prompt_key, request.start
        prompt = Prompt(key_id(key), request.prompt_blocks) if key else None
        request_id = blocks.scope ^ (prompt.id if prompt else key_id(blocks.keys[0]))
        verb, end = Verb.WARM_UP if request.transient else verb, int(request.wanted[-1]) + 1
        (family, keys), size, wanted = request._on_every_shard, request.layout.block_size, len(request.wanted)
        return cls(blocks, start, end, size, prompt, verb, request_id, key_id(family), keys, start, wanted)

    @property
    def saves_output(self) -> bool:
        """Whether this saves only blocks that were generated after the prompt."""
        is_past_prompt = self.prompt is not None and self.blocks.depths[0] + self.start >= self.prompt.blocks
        return self.verb is Verb.SAVE and is_past_prompt


class Tails:
    """Remembers where recent saves ended in one DRAM store, so that the next save of each chain need not search."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_key: dict[bytes, Tail] = {}

    def keep(self, access: Access) -> None:
        if access.tail and access.tail.place == access.end - 1:
            key = access.blocks.keys[access.end - 1]
            with self._lock:
                self._by_key[key] = access.tail
                if len(self._by_key) > _MOST_TAILS:
                    del self._by_key[next(iter(self._by_key))]

    def take(self, access: Access) -> Tail | None:
        """Return the tail that `access` continues. Only one save gets it, as it may use the serial numbers after it."""
        with self._lock:
            tail = self._by_key.pop(access.blocks.keys[access.start - 1], None) if access.start else None
        return tail and Tail(access.start - 1, tail.serial)


class Backlog:
    """A bounded queue of accesses that threads share. When it is full, the oldest are dropped."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[object, Access] = {}
        self._keys = 0

    def __bool__(self) -> bool:
        return bool(self._waiting)

    @property
    def is_half_full(self) -> bool:
        return len(self._waiting) > _MOST_ACCESSES // 2 or self._keys > _MOST_KEYS // 2

    def add(self, access: Access, *, supersedes: bool = False) -> None:
        """Queue `access`. If it `supersedes` others, it replaces the last such access of its request."""
        name = access.request_id if supersedes else access
        with self._lock:
            self._drop(name)
            self._waiting[name] = access
            self._keys += len(access.blocks.keys)
            while len(self._waiting) > (1 if self._keys > _MOST_KEYS else _MOST_ACCESSES):
                self._drop(next(iter(self._waiting)))

    def take_all(self) -> list[Access]:
        with self._lock:
            waiting, self._waiting, self._keys = self._waiting, {}, 0
        return list(waiting.values())

    def _drop(self, name: object) -> None:
        if dropped := self._waiting.pop(name, None):
            self._keys -= len(dropped.blocks.keys)
