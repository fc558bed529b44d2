"""Relates a request's chain to the history, and divides it into stretches, each with a mark and its traits."""

from __future__ import annotations

import math
from typing import NamedTuple

from kvconnector.eviction.history import History, Mark, common_blocks, key_id, probes_of
from kvconnector.eviction.lifetimes import FIRST_TURN, LATER_TURN, SHARED, Traits, is_shared
from kvconnector.eviction.visit import Visit

_MOST_FORKS = 16  # the most branch points that are marked on one chain
_SAME_CONVERSATION = 0.75  # a prompt that begins with this share of an earlier chain is that chain's next turn
_LARGE_ADDITION = 2048  # tokens; a turn that adds more is often taken back, so its blocks get stretches of their own
_TOKEN_UNIT = 128


class Branch(NamedTuple):
    """An earlier stretch that a chain enters and leaves. The depth at which it leaves is only known within bounds."""

    start: int  # the depth before the stretch
    least: int
    most: int
    mark: Mark


def find_branch(history: History, visit: Visit, known: dict[int, Mark], found: int) -> Branch | None:
    """Return the stretch that `visit` follows for a part of its way, after the whole ones that are `known`."""
    start = max(known, default=0)
    if start == len(visit.keys) or not (mark := history.beginning_with(visit.keys[start])):
        return None
    least, most = (start + blocks for blocks in common_blocks(mark, visit.keys, start))
    return Branch(start, found, found, mark) if least <= found <= most else Branch(start, least, most, mark)


def split(branch: Branch, visit: Visit, serial: int) -> tuple[Mark, Mark]:
    """Return a mark with the number `serial` for the part of `branch` that `visit` uses, and the mark of the rest."""
    mark, blocks = branch.mark, branch.least - branch.start
    size = max(1, mark.size * blocks // mark.blocks)
    turns = mark.turns if branch.least >= _SAME_CONVERSATION * (branch.start + mark.blocks) else 0
    rest = mark._replace(size=max(1, mark.size - size), blocks=mark.blocks - blocks, first=0)
    key = key_id(visit.keys[branch.least - 1])
    return rest._replace(serial=serial, key=key, size=size, blocks=blocks, turns=turns), rest


def new_marks(visit: Visit, known: dict[int, Mark], found: int, blank: Mark, half_life: float) -> dict[int, Mark]:
    """Return the marks for a new request's chain, by depth.

    `known` has the earlier marks on the chain, and `found` counts its stored blocks. `blank` has the first serial
    number and the fields that are the same throughout the request. `half_life` is that of `Mark.heat`, in requests.
    """
    keys, length, deepest = visit.keys, len(visit.keys), max(known, default=0)
    # A conversation's next turn continues from the end of its previous one.
    last = known[deepest] if known and known[deepest].turns and found <= deepest else None
    turns, added = last.turns if last else 0, max(0, length - max(deepest, found)) * visit.block_tokens
    marks, start = {}, 0
    for serial, depth in enumerate(_ends(length, known, found, added), blank.serial):
        here = known.get(depth)
        visits = turns if last and depth == deepest else here.visits if here else int(depth <= found)
        shared = visits > turns
        heat, pace = _heat_and_pace(here if shared else last, blank.born, half_life)
        halvings = (length // depth).bit_length() if added > _LARGE_ADDITION else 0
        traits = Traits(
            audience=SHARED if shared else LATER_TURN if turns else FIRST_TURN,
            visits=min(8, (visits if shared else turns).bit_length()),
            heat=math.ceil(2 * math.log2(heat / 1000) - 0.1),
            pace=math.ceil(2 * math.log2(1 + pace)),
            added=0 if shared else (added // _TOKEN_UNIT).bit_length(),
            length=((depth if shared else length) * visit.block_tokens // _TOKEN_UNIT).bit_length(),
            place=0 if shared else 2 * halvings + (depth > deepest),
        )
        marks[depth] = Mark(
            serial=serial,
            key=key_id(keys[depth - 1]),
            prompt=blank.prompt,
            born=blank.born,
            size=visit.bytes_of(depth - start),
            kind=traits.kind,
            visits=visits + 1,
            turns=turns + 1 if depth == length and not shared else 0,
            heat=heat,
            pace=pace,
            blocks=depth - start,
            first=key_id(keys[start]),
            probes=probes_of(keys, start, depth),
            credit=blank.credit,
        )
        start = depth
    return marks


def extend_last_mark(visit: Visit, known: dict[int, Mark]) -> tuple[dict[int, Mark], list[Mark]]:
    """Extend a request's last mark over the blocks generated since. Returns all its marks, and the changed one."""
    marks, length = dict(known), len(visit.keys)
    depth, last = marks.popitem()
    start = max(0, depth - last.blocks)
    grown = last._replace(
        key=key_id(visit.keys[-1]),
        size=last.size + visit.bytes_of(length - depth),
        blocks=length - start,
        probes=probes_of(visit.keys, start, length),
    )
    return marks | {length: grown}, [grown] if length > depth else []


def _ends(length: int, known: dict[int, Mark], found: int, added: int) -> list[int]:
    """Return where stretches end: at the chain's end, where it branches off others, and at each power of two."""
    deepest = max(known, default=0)
    ends = [depth for depth, mark in known.items() if is_shared(mark.kind)][-_MOST_FORKS:]
    if found > deepest:
        ends.append(min(found, length))
    if known and (known[deepest].first == 0 or added > _LARGE_ADDITION):
        ends.append(deepest)
    return sorted({length, *ends, *(1 << bit for bit in range(length.bit_length()))})


def _heat_and_pace(before: Mark | None, clock: int, half_life: float) -> tuple[int, int]:
    """Return those fields of a mark that is made at `clock`, where `before` is the mark of the previous use."""
    if not before:
        return 1000, 0
    gap = max(1, clock - before.born)
    return 1000 + int(before.heat * 0.5 ** (gap / half_life)), round(math.sqrt(gap * (before.pace or gap)))
