"""Stores the blocks that one section lacks, beside other writers and without a lock."""

import errno
from contextlib import suppress

from kvconnector.backend import Request, Status
from kvconnector.keyvalue.packed.chain import Chain, Section
from kvconnector.keyvalue.packed.packs import Damaged

_FRUITLESS_TRIES = 3
_PACKS_TO_MERGE = 4


def save(request: Request, chain: Chain, section: Section) -> bool:
    """Store and report the wanted blocks, given the packs in `section`. Returns False if that could not be done."""
    tries, reach = 0, section.reach
    while tries < _FRUITLESS_TRIES:
        try:
            has_added = _add(request, chain, section)
        except (Damaged, FileExistsError, FileNotFoundError):  # another writer, or an eviction, came in between
            chain.walk(section)
            tries, reach = (0, section.reach) if section.reach > reach else (tries + 1, reach)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            if error.errno == errno.EFBIG and (half := section.wanted[: len(section.wanted) // 2]):
                save(request, chain, Section(section.start, half, section.packs, True, section.ends_in_damage))
            request.report(sorted(set(section.wanted).difference(section.found())), Status.FULL)
            return False
        else:
            if has_added:
                with suppress(Damaged, OSError):  # the blocks are stored all the same
                    _merge_small_packs(chain, section)
            return section.is_complete()
        finally:
            request.report(section.found(), Status.OK)
    return False


def _add(request: Request, chain: Chain, section: Section) -> bool:
    """Fill the wanted holes, and write one pack for the places past the last. Says whether it wrote that pack."""
    keys, lacking = chain.keys, sorted(set(section.wanted).difference(section.found()))
    for number, pack in enumerate(section.packs):
        if holes := {keys[place]: place for place in lacking if pack.start <= place < pack.end}:
            header = chain.folder.rewrite(keys[pack.start], add=holes, save=request)
            section.packs[number] = chain.pack_at(pack.start, header)
            if section.packs[number].end != pack.end:
                raise FileExistsError("the pack has been replaced by one with other keys")
    if (start := section.reach) >= section.end:
        return False
    places = {place - start: place for place in lacking if place >= start}
    header = chain.folder.create(keys[start : section.end], places, request, replace=section.ends_in_damage)
    section.packs.append(chain.pack_at(start, header))
    request.report(section.found(), Status.OK)
    return True


def _merge_small_packs(chain: Chain, section: Section) -> None:
    """Keep a section that grows by small saves to a few packs, as a reader finds each only through the one before.

    A pack that is longer than all after it is left alone, so a block is rewritten only a logarithmic number of times.
    So is a first pack that goes on with another chain: it may be a system prompt, which each chain would take in turn.
    """
    packs = section.packs
    first = int(packs[0].end - packs[0].start < len(packs[0].header.keys))
    while (run := packs[first:]) and run[0].end - run[0].start > run[-1].end - run[0].end:
        first += 1
    if len(run) >= _PACKS_TO_MERGE and (header := chain.folder.merge([(p.header, p.end - p.start) for p in run])):
        packs[first:] = [chain.pack_at(run[0].start, header)]
