"""Reads and writes the packs of one scope."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvconnector.backend import Request, checksum
from kvconnector.base import clock
from kvconnector.base.buffers import Buffers, address_of
from kvconnector.keys import salts
from kvconnector.keyvalue.packed import packs
from kvconnector.keyvalue.packed.packs import Header, Reader

if TYPE_CHECKING:
    from kvconnector.keyvalue.packed.backend import PackedBackend


class Draft:
    """A pack that is being put together in `buffer`. Its blocks must be added in the order of `keys`."""

    def __init__(self, keys: Sequence[bytes], block_bytes: int, buffer: memoryview) -> None:
        self.keys, self._block_bytes, self._buffer = keys, block_bytes, buffer
        self.checksums: list[int | None] = [None] * len(keys)
        self._born, self._salt_digest = [clock.UNKNOWN] * len(keys), salts.NONE
        self._end = packs.header_bytes(len(keys))
        self._reserved: list[tuple[int, int, int]] = []

    def copy(self, entry: int, reader: Reader, number: int, theirs: int) -> None:
        """Take for `entry` the stored block `number` of another pack, at its entry `theirs`, unless it is damaged."""
        block, expected = self._buffer[self._end : self._end + self._block_bytes], reader.header.checksums[theirs]
        if reader.read(number, block) and checksum(self.keys[entry], block) == expected:
            self.checksums[entry], self._end = expected, self._end + self._block_bytes
            self._born[entry], self._salt_digest = reader.header.born[theirs], reader.header.salt_digest

    def reserve(self, entry: int, place: int) -> None:
        """Keep room at `entry` for the engine's block at `place`."""
        self._reserved.append((entry, place, self._end))
        self._end += self._block_bytes

    def finish(self, save: Request | None, described: bytes) -> tuple[Header, memoryview]:
        """Fill the reserved room with the blocks of `save`, and return the header and the whole pack."""
        if self._reserved and save:
            entries, places, offsets = zip(*self._reserved, strict=True)
            base = address_of(self._buffer)
            checksums = save.gather(list(places), [base + at for at in offsets])
            for entry, each, born in zip(entries, checksums, save._born(list(places)).tolist(), strict=True):
                self.checksums[entry], self._born[entry] = each, born
            self._salt_digest = save._salt_digest
        header = Header(self.keys, self.checksums, len(described), self._born, self._salt_digest)
        self._buffer[: header.size] = header.to_bytes()
        self._buffer[self._end : self._end + len(described)] = described
        return header, self._buffer[: self._end + len(described)]


@dataclass(frozen=True)
class Folder:
    """The packs under `name`, each called by the key of its first entry. `seconds` gives each request's timeout.

    Only `merge` changes a pack's keys, and every entry that it adds or drops is in another pack too. So two writers
    that replace a pack at once can lose only each other's filled holes, and never the way to the packs after it.
    """

    store: PackedBackend
    name: str
    block_bytes: int
    described: bytes
    buffers: Buffers
    seconds: Callable[[], float]
    oldest: int = clock.UNKNOWN  # a block that was computed before this has expired

    @contextmanager
    def open(self, key: bytes, blocks: int | None = None) -> Iterator[Reader]:
        """Read a pack's header and up to `blocks` blocks. Raises `FileNotFoundError` or `Damaged`."""
        most = packs.section_blocks(self.block_bytes)
        size = packs.header_bytes(most) + (most if blocks is None else blocks) * self.block_bytes
        with self.store.open_object(self.name + key.hex(), 0, size, self.seconds()) as stream:
            yield Reader(stream, key, self.block_bytes)

    def delete(self, key: bytes) -> None:
        self.store.delete([self.name + key.hex()], self.seconds())

    def create(self, keys: Sequence[bytes], places: Mapping[int, int], save: Request, *, replace: bool) -> Header:
        """Write a pack with the engine's block at `places[entry]` for some of its entries, and holes for the others."""
        with self._draft(keys, len(places)) as draft:
            for entry, place in places.items():
                draft.reserve(entry, place)
            return self._write(draft, save, replace)

    def rewrite(
        self,
        key: bytes,
        *,
        drop: Collection[bytes] = (),
        add: Mapping[bytes, int] | None = None,
        save: Request | None = None,
    ) -> Header:
        """Replace a pack by one without its damaged and expired blocks and those of `drop`, and return its header.

        `add` gives the places in `save` of blocks with which to fill holes. Raises what `open` does.
        """
        with self.open(key) as reader, self._draft(reader.header.keys, len(reader.header.keys)) as draft:
            old, added = reader.header, False
            numbers = {entry: number for number, entry in enumerate(old.stored)}
            for entry, each in enumerate(old.keys):
                if entry in numbers and each not in drop and old.born[entry] >= self.oldest:
                    draft.copy(entry, reader, numbers[entry], entry)
                if add and each in add and draft.checksums[entry] is None:
                    draft.reserve(entry, add[each])
                    added = True
            return self._write(draft, save, True) if added or draft.checksums != old.checksums else old

    def merge(self, parts: Sequence[tuple[Header, int]]) -> Header | None:
        """Replace the first of some packs on one chain by a pack with so many leading entries of each.

        Returns None if that cannot be done now. The other packs stay until the store evicts them, as a reader may be on
        its way to them from the old one.
        """
        if not all(self._branch_off(header, count) for header, count in parts if count < len(header.keys)):
            return None
        return self._join([(header, range(count)) for header, count in parts], replace=True)

    def _branch_off(self, header: Header, first: int) -> bool:
        """See to it that a pack's entries from `first` on, which are another chain's, are found without that pack."""
        part, keys = [(header, range(first, len(header.keys)))], list(header.keys[first:])
        try:
            with self.open(keys[0], 0) as reader:
                there = list(reader.header.keys[: len(keys)])
        except FileNotFoundError:
            return self._join(part, replace=False) is not None
        return there == keys or (there == keys[: len(there)] and self._join(part, replace=True) is not None)

    def _join(self, parts: Sequence[tuple[Header, range]], *, replace: bool) -> Header | None:
        """Write a pack with some entries of each of others, unless one of those has changed."""
        keys, first = [header.keys[entry] for header, entries in parts for entry in entries], 0
        with self._draft(keys, len(keys)) as draft:
            for header, entries in parts:
                with self.open(header.keys[0]) as reader:
                    if reader.header.keys != header.keys:
                        return None
                    for number, entry in enumerate(reader.header.stored):
                        if entry in entries:
                            draft.copy(first + entry - entries.start, reader, number, entry)
                first += len(entries)
            return self._write(draft, None, replace)

    @contextmanager
    def _draft(self, keys: Sequence[bytes], blocks: int) -> Iterator[Draft]:
        size = packs.header_bytes(len(keys)) + blocks * self.block_bytes + len(self.described)
        with self.buffers.lend(size, self.seconds()) as buffer:
            yield Draft(keys, self.block_bytes, buffer)

    def _write(self, draft: Draft, save: Request | None, replace: bool) -> Header:
        header, data = draft.finish(save, self.described)
        self.store.write_object(self.name + draft.keys[0].hex(), data, self.seconds(), replace=replace)
        return header
