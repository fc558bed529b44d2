"""Finds the packs that hold a chain's blocks, without listing the store.

A chain is cut into sections at fixed depths, and no pack crosses the end of one. So each section's first pack is called
by a key that the reader knows, and sections can be read in parallel. Where a pack ends within its section, or goes on
with another prompt's keys, the next pack is called by the chain's next key.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kvconnector.keyvalue.packed import packs
from kvconnector.keyvalue.packed.folder import Folder
from kvconnector.keyvalue.packed.packs import Damaged, Header, Reader


@dataclass(frozen=True)
class Pack:
    """A pack whose entries for the places from `start` up to `end` have the chain's keys."""

    start: int
    end: int
    header: Header
    oldest: int  # a block that was computed before this has expired

    @property
    def numbers(self) -> dict[int, int]:
        """For each place whose block it has, unless that has expired, how many blocks come before it in the pack."""
        return {
            self.start + entry: number
            for number, entry in enumerate(self.header.stored)
            if self.start + entry < self.end and self.header.born[entry] >= self.oldest
        }

    @property
    def stored(self) -> list[int]:
        return list(self.numbers)


@dataclass(eq=False)
class Section:
    """The `wanted` places in the section that begins at `start`, and the packs that a walk has found there."""

    start: int
    wanted: Sequence[int]
    packs: list[Pack] = field(default_factory=list)
    is_walked: bool = False
    ends_in_damage: bool = False  # the object after `packs` has no sound header

    @property
    def end(self) -> int:
        return self.wanted[-1] + 1

    @property
    def reach(self) -> int:
        """The place at which the next pack would begin."""
        return self.packs[-1].end if self.packs else self.start

    def found(self) -> list[int]:
        stored = {place for pack in self.packs for place in pack.stored}
        return [place for place in self.wanted if place in stored]

    def is_complete(self) -> bool:
        return len(self.found()) == len(self.wanted)


@dataclass(frozen=True)
class Chain:
    """The `keys` of a chain from depth `first_block` on.

    Unless it `is_whole`, a later request may begin at any key and know none before it, so each block is a section.
    """

    folder: Folder
    keys: Sequence[bytes]
    first_block: int = 0
    is_whole: bool = True

    @property
    def section_blocks(self) -> int:
        return packs.section_blocks(self.folder.block_bytes) if self.is_whole else 1

    def sections(self, wanted: Sequence[int]) -> list[Section]:
        """Return the sections in which some of the ascending places `wanted` lie."""
        length, sections, at = self.section_blocks, [], 0
        while at < len(wanted):
            start = wanted[at] - (wanted[at] + self.first_block) % length
            end = bisect.bisect_left(wanted, start + length, at)
            sections.append(Section(max(0, start), wanted[at:end]))
            at = end
        return sections

    def walk(
        self, section: Section, visit: Callable[[Pack, Reader], None] | None = None, with_blocks: bool = True
    ) -> None:
        """Find the section's packs as far as its last wanted place. `visit` gets each, and may read its blocks."""
        section.packs, section.ends_in_damage = [], False
        try:
            while (start := section.reach) < section.end:
                with self.folder.open(self.keys[start], section.end - start if visit and with_blocks else 0) as reader:
                    pack = self.pack_at(start, reader.header)
                    if visit:
                        visit(pack, reader)
                    section.packs.append(pack)
        except FileNotFoundError:
            pass
        except Damaged:
            section.ends_in_damage = True
        section.is_walked = True

    def pack_at(self, start: int, header: Header) -> Pack:
        same = map(bytes.__eq__, header.keys, self.keys[start : start + len(header.keys)])
        return Pack(start, start + len(list(itertools.takewhile(bool, same))), header, self.folder.oldest)
