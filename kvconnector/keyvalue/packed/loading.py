"""Loads one section's blocks into the engine as they arrive, and repairs the packs in which it meets damage."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from kvconnector.backend import Request, Status, printable
from kvconnector.base.buffers import Buffers, address_of
from kvconnector.keyvalue.packed.chain import Chain, Pack, Section
from kvconnector.keyvalue.packed.folder import Folder
from kvconnector.keyvalue.packed.packs import Damaged, Reader

BATCH_BYTES = 4 << 20  # small enough to be in the CPU's cache still when it is copied to the engine


def load(request: Request, chain: Chain, section: Section, buffers: Buffers) -> bool:
    """Load and report the section's wanted blocks. Returns False if one is missing, as opposed to damaged."""
    size, wanted = chain.folder.block_bytes, set(section.wanted)
    batch = max(1, min(BATCH_BYTES // size, len(wanted)))
    damaged: set[bytes] = set()

    def read(pack: Pack, reader: Reader) -> None:
        by_number = {number: place for place, number in pack.numbers.items() if place in wanted}
        for numbers in _runs(list(by_number), batch):
            places = [by_number[number] for number in numbers]
            whole = places[: reader.read(numbers.start, buffer[: len(places) * size])]
            checksums = [pack.header.checksums[place - pack.start] or 0 for place in whole]
            verdicts = request.scatter(whole, range(base, base + len(whole) * size, size), checksums) if whole else []
            good = list(itertools.compress(whole, verdicts))
            request._note_born(good, [pack.header.born[place - pack.start] for place in good])
            request.report(good, Status.OK)
            if len(good) < len(places):
                damaged.add(pack.header.keys[0])
                request.report(sorted(set(places).difference(good)), Status.CORRUPT)

    with buffers.lend(batch * size, chain.folder.seconds()) as buffer:
        base = address_of(buffer)
        chain.walk(section, read)
    if section.ends_in_damage:
        damaged.add(chain.keys[section.reach])
        request.report([place for place in section.wanted if place >= section.reach], Status.CORRUPT)
    for key in damaged:
        _repair_despite_deadline(chain.folder, key)
    return bool(damaged) or section.is_complete()


def repair(folder: Folder, key: bytes) -> None:
    """Turn a pack's damaged blocks into holes, which the next save fills. If that fails, delete the pack."""
    with suppress(FileNotFoundError):
        try:
            folder.rewrite(key)
        except (Damaged, OSError):
            folder.delete(key)


def _repair_despite_deadline(folder: Folder, key: bytes) -> None:
    """A load that always ended just before its repair would meet the same damage for ever."""
    store = folder.store
    try:
        repair(replace(folder, seconds=lambda: store.settings.timeout), key)
    except Exception as error:  # noqa: BLE001 - the store's client; the load itself can go on
        advice = "run `kvconnector verify --drop`"
        store.count_fault("delete", f"a damaged block could not be deleted: {printable(error)}; {advice}")


def _runs(numbers: Sequence[int], longest: int) -> Iterator[range]:
    """Split ascending `numbers` into runs of consecutive ones."""
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        yield from (range(first, min(first + longest, run[-1] + 1)) for first in run[::longest])
