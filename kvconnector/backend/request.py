"""Defines the request through which a backend gets its work, copies the engine's blocks and reports results."""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from kvconnector.backend import places as sets
from kvconnector.backend.group_job import GroupJob
from kvconnector.backend.places import Places, Selection
from kvconnector.base.lazy import cached_property
from kvconnector.keys.layout import Layout
from kvconnector.memory import kernel
from kvconnector.memory.gate import Gate
from kvconnector.memory.host import Batch
from kvconnector.memory.kernel import Checksums, Mask
from kvconnector.memory.mover import Mover

Verb = Literal["lookup", "load", "save", "remove", "prefetch"]
Integers = Sequence[int] | NDArray[np.integer[Any]]


class Status(enum.Enum):
    """The result for one block."""

    OK = "ok"
    MISS = "miss"
    CORRUPT = "corrupt"
    FULL = "full"


@dataclass(frozen=True)
class PrefetchHint:
    """What the requests of one prefetch have in common. There is one request for each cache group and shard."""

    created: float
    """The `time.monotonic` value at which the engine asked for the prefetch."""
    token_bytes: float
    """The bytes that one token takes in all of those groups and shards together, leaving out groups with a window."""
    first_scope: bytes
    """The `scope` of the request that comes first."""


class Request:
    """One call's work for one cache group on one shard. The core creates these, and later versions may add attributes.

    A place is an index into `keys`. `wanted` lists the places to look up, load or save, in ascending order. If
    `layout.window` is None, a block is useless without those before it, so the work may stop at the first failure.
    Places, addresses and checksums may be given as lists, ranges or numpy arrays of integers.
    """

    def __init__(
        self,
        verb: Verb,
        job: GroupJob,
        gate: Gate,
        mover: Mover,
        tier: str,
        transient: bool = False,
        among: Places = -1,
    ) -> None:
        self._allowed = job.pending() & among
        self.wanted: Sequence[int] = sets.listed(self._allowed)
        self.transient = transient
        """True for a block that the core moves for itself, as in warm-up. Evict nothing to make room for it."""
        self._job, self._gate, self._mover, self._tier = job, gate, mover, tier
        self._verb, self._scope, self._keys = verb, job.scope, job.keys
        self._verified: Places = 0
        self._follows = False  # a lookup for blocks that another shard was just found to have
        self._rest_in = ""
        self._rest: Callable[[], None] | None = None

    @property
    def keys(self) -> Sequence[bytes]:
        """The chain of 32-byte stored keys, each bound to the namespace, model, layout and all earlier tokens."""
        return self._keys

    @property
    def _on_every_shard(self) -> tuple[bytes, Sequence[bytes]]:
        """The scope's family and the chain's keys in its prefix, by which `local` evicts all shards alike."""
        return self._job.scope._family, self._job.prefix_keys

    @property
    def _salt_digest(self) -> bytes:
        return self._job.prefix._salt_digest

    @property
    def _began(self) -> int:
        """When the engine's call began. An erasure that ended later covers the call's blocks."""
        return self._job.dates.began

    def _born(self, places: Integers) -> NDArray[np.int64]:
        """Return when the blocks to save at `places` were computed, by `clock.now`."""
        dates = self._job.dates
        return dates.born(self._job.length)[places] if dates.is_loaded else np.full(len(places), dates.began)

    def _note_born(self, places: Integers, times: Integers) -> None:
        """Say when the blocks that were loaded at `places` were computed."""
        self._job.dates.note_born(places, times)

    def _may_read(self, tier: str) -> bool:
        return not (limits := self._job.prefix._limits) or limits.reads(tier)

    @property
    def layout(self) -> Layout:
        return self._scope.layout

    @property
    def namespace(self) -> str:
        return self._job.scope.namespace

    @property
    def scope(self) -> bytes:
        """A digest of the namespace, model and layout."""
        return self._scope.digest

    @property
    def description(self) -> str:
        """The namespace, model and layout as JSON, for tools to show."""
        return self._scope.description

    @property
    def first_block(self) -> int:
        """How many blocks of the chain come before `keys[0]`."""
        return self._job.prefix._first_block // self._job.ratio

    @cached_property
    def parent(self) -> bytes | None:
        """The key before `keys[0]`, if there is one and it is known."""
        parent = self._job.prefix._parent
        return None if parent is None else self._job.scope.stored_keys([parent])[0]

    @property
    def token_ids(self) -> Sequence[int] | None:
        """The tokens of `keys`, or None where they are unknown or a salt, an adapter or media also matter."""
        prefix = self._job.prefix
        return prefix.token_ids[: self._job.length * self.layout.block_size] if prefix._plain else None

    @property
    def start(self) -> int:
        """The place at which the engine's call began. It already has, or has already saved, the blocks before."""
        return self._job.start

    @property
    def prompt_key(self) -> bytes | None:
        """A digest that all calls for one prompt share, or None for a prompt shorter than a block."""
        return self._job.prefix._prompt_key or None

    @property
    def prompt_blocks(self) -> int:
        """How many full blocks the prompt has. The later blocks of the chain are generated output."""
        return self._job.prefix._prompt_tokens // self.layout.block_size

    @property
    def whole_chain(self) -> bool:
        """Whether every request for any of these keys has the chain from block 0 on, as one made from tokens does."""
        return not self._job.prefix._is_hashed

    @property
    def awaited(self) -> bool:
        """Whether a decode instance is waiting for this save, so that its blocks should be kept until they are read."""
        return self._job.awaited

    @property
    def hint(self) -> PrefetchHint | None:
        """Describes the whole prefetch that this request belongs to. None in any other call."""
        hint = self._job.hint
        return PrefetchHint(hint.given, hint.token_bytes, hint.first.digest) if hint else None

    @property
    def remaining(self) -> float:
        """The seconds until the deadline. At 0 the call is over, and `gather` and `scatter` raise, so return."""
        return self._gate.remaining

    def gather(self, places: Integers, addresses: Integers) -> list[int]:
        """Copy the engine's block at each of `places` to `layout.block_bytes` bytes at the matching address.

        Returns the checksums to store with the blocks. Raises `DeadlineExceeded` once the call is over, and
        `ValueError` outside a save or for a place that is not wanted.
        """
        good, crcs = self._move("save", self._select(places)[0], addresses, None)
        if not good.all():
            raise OSError("a mapped file was cut while a block was being written to it")
        return list(crcs.tolist())

    def scatter(self, places: Integers, addresses: Integers, checksums: Integers) -> list[bool]:
        """Copy the bytes at each address to the engine's block at the matching place, verifying them.

        `checksums` are those that `gather` returned. Returns whether each block matched. One that did not is zeroed,
        and may not be reported as loaded. Raises `DeadlineExceeded` once the call is over, and `ValueError` outside a
        load or for a place that is not wanted or is already loaded.
        """
        selection, chosen = self._select(places)
        if len(checksums) != len(selection):
            raise ValueError(f"{len(checksums)} checksums were given for {len(selection)} blocks")
        with self._gate.lock:
            if self._job.done() & chosen:
                raise ValueError("a block that was reported as loaded may not be overwritten")
            self._verified &= ~chosen
        good, _ = self._move("load", selection, addresses, _array(checksums, np.uint32))
        bad = 0 if good.all() else sets.of(_array(selection, np.int64)[~good])
        with self._gate.lock:
            self._verified |= chosen & ~bad
        return list(good.tolist())

    def report(self, places: Integers, status: Status, tier: str | None = None) -> None:
        """Record `status` for the blocks at `places`. Call it early, as only reports before the deadline count.

        `tier` defaults to the backend's name. A block with no report counts as a miss, or as not saved. Raises
        `ValueError` for a place that is not wanted, or for a loaded block that `scatter` has not verified.
        """
        if not (chosen := self._select(places)[1]):
            return
        with self._gate.lock:
            if not self._gate.remaining:
                return
            if status is not Status.OK:
                self._job.fail(chosen, status.value)
            elif self._verb == "load" and chosen & ~self._verified:
                raise ValueError("a block was reported as loaded that `scatter` did not verify")
            else:
                self._job.succeed(chosen, tier or self._tier)

    def continue_in(self, tier: str, work: Callable[[], None]) -> None:
        """Have the core call `work` for the rest of this lookup or load, after the backend's method has returned.

        `tier` names a slow part of the store, which gets its own threads and circuit breaker. If `work` hangs or
        raises, requests that do not need that part are not affected. `work` may be refused, and then is not called.
        """
        self._rest_in, self._rest = tier, work

    def _seconds(self) -> float:
        """Return the time limit for a call to the store. Raises `TimeoutError` if none is left."""
        if not (seconds := self.remaining):
            raise TimeoutError("the deadline has passed")
        return seconds

    def _narrowed(self, among: Places, job: GroupJob | None = None) -> Request:
        """Return this request for only some of its places. Its results go to `job`, if that is given."""
        other = copy.copy(self)
        other._job, other._allowed, other._verified = job or self._job, self._allowed & among, 0
        other.wanted = sets.listed(other._allowed)
        return other

    def _finish_here(self) -> None:
        """Do on this thread what `continue_in` has left."""
        while work := self._rest:
            self._rest = None
            work()

    def on_withdrawal(self, callback: Callable[[], None]) -> None:
        """In a prefetch, run `callback` when the prefetch is withdrawn, however late. It must not block."""
        if self._job.hint:
            self._job.hint.withdrawn.add_done_callback(lambda _: callback())

    def _select(self, places: Integers) -> tuple[Selection, Places]:
        selection = sets.select(places, self._job.length)
        if selection is None or (chosen := sets.of(selection)) & ~self._allowed:
            raise ValueError("a backend may touch only the places in `request.wanted`")
        return selection, chosen

    def _move(
        self, verb: Verb, places: Selection, addresses: Integers, expected: Checksums | None
    ) -> tuple[Mask, Checksums]:
        """Copy the blocks at `places`, and return which succeeded, and their checksums."""
        job, cache = self._job, self._job.cache
        if cache is None or job.table is None or verb != self._verb:
            raise ValueError("only a save may gather, and only a load may scatter")
        if len(addresses) != len(places):
            raise ValueError(f"{len(addresses)} addresses were given for {len(places)} blocks")
        if isinstance(places, range):
            blocks = job.table[places.start - job.start : places.stop - job.start]
            crcs = kernel.seeds(job.keys[places.start : places.stop])
        else:
            blocks, crcs = job.table[places - job.start], kernel.seeds(map(job.keys.__getitem__, places.tolist()))
        batch = Batch(_array(addresses, np.int64), crcs, expected)
        return self._mover.move(self._gate, cache, job.ready, blocks, batch), crcs


def _array(numbers: Integers, dtype: type[np.integer[Any]]) -> NDArray[Any]:
    """Return a contiguous copy of `numbers`, which the kernel can read whatever the backend does meanwhile."""
    if isinstance(numbers, range):
        return (np.arange(len(numbers)) * numbers.step + numbers.start).astype(dtype, copy=False)
    if (array := np.array(numbers, dtype=dtype)).ndim != 1:
        raise ValueError("addresses and checksums must be flat sequences of integers")
    return array
