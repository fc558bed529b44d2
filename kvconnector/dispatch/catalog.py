"""Keeps a list of scopes in each backend that cannot list its own, so that the commands can name what is stored.

The list is made of ordinary blocks, which go through the backend's `save` and `load`. Each scope's compressed
description is stored under its own hash, and one of a fixed number of slots points to it. docs/format.md has the bytes.
"""

import hashlib
import math
import struct
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import wait
from contextlib import closing, suppress
from dataclasses import dataclass

import numpy as np

from kvconnector.backend import encryption, own_blocks, places
from kvconnector.backend.group_job import GroupJob
from kvconnector.backend.own_blocks import BLOCK_SIZE, CATALOG_BYTES
from kvconnector.backend.request import Request, Verb
from kvconnector.base.errors import BackendUnavailable
from kvconnector.base.threads import ThreadPool, in_background
from kvconnector.dispatch.guarded_backend import GuardedBackend
from kvconnector.keys.identity import ModelIdentity
from kvconnector.keys.prefix import Prefix
from kvconnector.keys.scope import Scope
from kvconnector.memory.gate import Gate
from kvconnector.memory.mover import Mover
from kvconnector.telemetry.logs import logger, printable

MODEL = ModelIdentity("catalog", name="catalog of identities")
"""The model that the catalog's own blocks are stored under."""

_SLOTS, _PROBES = 1024, 16
_SLOT = struct.Struct("<32sI")  # the SHA-256 and the length of a compressed description
_SLOT_CHAIN = "slot"
_MOST_COMPRESSED, _MOST_DECOMPRESSED = 256 * CATALOG_BYTES, 4 << 20
_REFRESH_SECONDS = 60.0
_SECONDS_TO_CLOSE = 3.0
_MOST_REMEMBERED, _MOST_QUEUED = 4096, 64

_Call = Callable[[Verb, GroupJob], None]


class CatalogWriter:
    """Adds scopes to one backend's catalog, on a thread of its own.

    It calls the backend directly, so its failures reach neither the circuit breaker nor the metrics, and it never takes
    the engine's lock. An entry that could not be written is tried again at its next refresh.
    """

    def __init__(self, tier: GuardedBackend, seconds: float) -> None:
        self._tier, self._seconds = tier, seconds
        self._pool = ThreadPool("catalog", 1, _MOST_QUEUED)
        self._changed = threading.Condition()
        self._refresh_at: dict[bytes, float] = {}
        self._unfinished: dict[Callable[[], None], Gate] = {}

    def is_due(self, scope: Scope) -> bool:
        """Say whether `scope` has not been added in the last minute. Every load and save asks this."""
        return self._refresh_at.get(scope.digest, 0.0) <= time.monotonic()

    def add(self, scope: Scope) -> None:
        """Queue the writing of the entry for `scope`, or the reading that keeps an LRU store from evicting it."""

        def task() -> None:
            try:
                self._write(scope, gate)
            except Exception as error:  # noqa: BLE001 - the backend boundary
                logger.debug("the catalog in %s was not updated: %s", self._tier.name, printable(error))
            finally:
                with self._changed:
                    self._unfinished.pop(task, None)
                    self._changed.notify_all()

        gate = Gate(time.monotonic() + self._seconds)
        with self._changed:
            if not self.is_due(scope):
                return
            for overdue in [earlier for earlier, its in self._unfinished.items() if not its.remaining]:
                self._pool.abandon(overdue)  # so that one call that hangs does not stop all later entries
                del self._unfinished[overdue]
            if self._pool.submit(task):
                if len(self._refresh_at) >= _MOST_REMEMBERED:
                    self._refresh_at.clear()
                self._unfinished[task], self._refresh_at[scope.digest] = gate, time.monotonic() + _REFRESH_SECONDS

    def settle(self, at_most: float = math.inf) -> None:
        """Wait until the queued entries are written or out of time. Does not wait for a backend that is down."""
        with self._changed:
            seconds = max((gate.remaining for gate in self._unfinished.values()), default=0.0)
            self._changed.wait_for(lambda: not (self._unfinished and self._tier.is_up("save")), min(seconds, at_most))

    def forget(self) -> None:
        """Make every scope due, because the store has been cleared."""
        self._refresh_at.clear()

    def close(self, seconds: float) -> None:
        """Give the queued entries a short time to finish, and let the thread end."""
        self.settle(min(seconds, _SECONDS_TO_CLOSE))
        self._pool.close()

    def _write(self, scope: Scope, gate: Gate) -> None:
        def call(verb: Verb, job: GroupJob) -> None:
            gate.check()
            # Not transient: a store that is always full, as a cache is, has to make room for these blocks.
            _call_directly(self._tier, verb, job, gate, transient=False)

        if self._tier.is_up("save"):
            stored = encryption.scope_under(scope, self._tier.keys[0].id) if self._tier.keys else scope
            _add_entry(_Blocks(scope.namespace, call), stored, self._tier.can_remove)


def read(tier: GuardedBackend, namespace: str, seconds: float) -> set[Scope]:
    """Return the scopes in the catalog of `namespace`, leaving out entries that are damaged or partly evicted.

    Raises `BackendUnavailable` if a call to the backend fails, or takes longer than `seconds`.
    """

    def call(verb: Verb, job: GroupJob) -> None:
        gate = Gate(time.monotonic() + seconds)
        calling = in_background("catalog", lambda: _call_directly(tier, verb, job, gate, transient=True))
        finished = wait([calling], seconds).done
        gate.shut()
        if error := calling.exception() if finished else TimeoutError(f"no answer in {seconds:g} s"):
            raise BackendUnavailable(f"its list of identities could not be read ({printable(error)})") from error

    blocks = _Blocks(namespace, call)
    slots = blocks.load(_SLOT_CHAIN, blocks.find(_SLOT_CHAIN, range(_SLOTS)))
    entries = dict.fromkeys(_SLOT.unpack_from(slot) for slot in slots.values())
    scopes = (_load_description(blocks, digest, length) for digest, length in entries)
    return {scope for scope in scopes if scope and scope.namespace == namespace}


@dataclass(frozen=True)
class _Blocks:
    """Moves the catalog's blocks, each of which is named by a chain and a number.

    The layout has a window, which obliges every backend to go on past a missing block.
    """

    namespace: str
    call: _Call

    def find(self, chain: str, numbers: Sequence[int]) -> list[int]:
        return list(self._run("lookup", chain, dict.fromkeys(numbers, b"")))

    def load(self, chain: str, numbers: Iterable[int]) -> dict[int, bytes]:
        return self._run("load", chain, dict.fromkeys(numbers, b""))

    def save(self, chain: str, contents: dict[int, bytes]) -> bool:
        return len(self._run("save", chain, contents)) == len(contents)

    def remove(self, chain: str, number: int) -> None:
        self._run("remove", chain, {number: b""})

    def _run(self, verb: Verb, chain: str, contents: dict[int, bytes]) -> dict[int, bytes]:
        """Return the blocks for which the backend reported success."""
        if not contents:
            return {}
        first, count = min(contents), max(contents) - min(contents) + 1
        memory = np.zeros((count, CATALOG_BYTES), dtype=np.uint8)
        for number, content in contents.items():
            memory[number - first, : len(content)] = np.frombuffer(content, dtype=np.uint8)
        hashes = [f"{chain} {number}" for number in range(first, first + count)]
        parent = f"{chain} {first - 1}" if first else None
        prefix = Prefix.from_hashes(hashes, BLOCK_SIZE, first_block=first, parent=parent)
        job = own_blocks.job(self.namespace, MODEL, prefix, memory, window=_SLOTS * BLOCK_SIZE)
        job.wanted = sum(1 << number - first for number in contents)
        self.call(verb, job)
        return {first + place: memory[place].tobytes() for place in places.listed(job.done())}


def _call_directly(tier: GuardedBackend, verb: Verb, job: GroupJob, gate: Gate, *, transient: bool) -> None:
    with closing(Mover()) as mover:
        getattr(tier.unguarded(), verb)(request := Request(verb, job, gate, mover, tier.name, transient))
        request._finish_here()


def _add_entry(blocks: _Blocks, scope: Scope, can_remove: bool) -> None:
    """Store what is missing of the description, and then make sure that a slot points to it."""
    text = scope.description.encode()
    if len(text) > _MOST_DECOMPRESSED or len(compressed := zlib.compress(text)) > _MOST_COMPRESSED:
        raise ValueError("the scope's description is too long")
    digest = hashlib.sha256(compressed).digest()
    pieces = dict(enumerate(compressed[at : at + CATALOG_BYTES] for at in range(0, len(compressed), CATALOG_BYTES)))
    intact = blocks.load(digest.hex(), pieces)  # unlike a lookup, this notices damage
    if not blocks.save(digest.hex(), {number: piece for number, piece in pieces.items() if number not in intact}):
        return
    entry, home = _SLOT.pack(digest, len(compressed)), int.from_bytes(digest[:2], "little") % _SLOTS
    for slot in ((home + probe) % _SLOTS for probe in range(_PROBES)):
        if not (held := blocks.load(_SLOT_CHAIN, [slot])):
            blocks.save(_SLOT_CHAIN, {slot: entry})
            held = blocks.load(_SLOT_CHAIN, [slot])  # another process may have taken the slot meanwhile
        if not held or held[slot].startswith(entry):
            return
    if can_remove:  # A scope that is in use matters more than one that may be long gone.
        blocks.remove(_SLOT_CHAIN, home)
        blocks.save(_SLOT_CHAIN, {home: entry})


def _load_description(blocks: _Blocks, digest: bytes, length: int) -> Scope | None:
    if length > _MOST_COMPRESSED:
        return None
    compressed = b"".join(blocks.load(digest.hex(), range(-(-length // CATALOG_BYTES))).values())[:length]
    if hashlib.sha256(compressed).digest() == digest:
        with suppress(ValueError, zlib.error):
            return Scope.from_description(zlib.decompressobj().decompress(compressed, _MOST_DECOMPRESSED).decode())
    return None
