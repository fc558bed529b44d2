"""Keeps the followed blocks as a tree, and works out what to announce and withdraw when a tier's contents change."""

from __future__ import annotations

from bisect import bisect_left
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

from kvconnector.backend import places
from kvconnector.backend.change_feed import LEAD_BLOCKS
from kvconnector.backend.places import Places
from kvconnector.engine import Change

MOST_BLOCKS = 1 << 21
MOST_ABSENT_BLOCKS = 1 << 18  # of those, in branches of which no tier holds any
_BRANCH_OVERHEAD = 32  # what a branch takes besides its blocks, counted in blocks


@dataclass(frozen=True)
class Chain:
    """A request's blocks: their keys in its prefix, and the arguments of `Watch.follow`."""

    keys: Sequence[bytes]
    whole_chain: bool
    names: Sequence[Hashable]
    parent: Hashable | None
    describe: Callable[[int, int], Any]


@dataclass(eq=False)
class Branch:
    """The blocks that one request added to the tree. A place counts from the first of them."""

    names: Sequence[Hashable]
    keys: Sequence[bytes]  # `lead` earlier ones, and then one for each name
    whole_chain: bool
    details: Any
    parent_name: Hashable | None
    parent: Branch | None  # None for the start of a chain, or of as much of it as is known
    fork: int  # how many of the parent's blocks come before this branch
    depth: int
    children: defaultdict[int, list[Branch]] = field(default_factory=lambda: defaultdict(list))  # by their `fork`
    held: dict[str, Places] = field(default_factory=dict)  # by tier: on every shard
    announced: dict[str, Places] = field(default_factory=dict)
    reach: int = 0  # how many leading blocks are announced in some tier

    @property
    def lead(self) -> int:
        return len(self.keys) - len(self.names)

    @property
    def weight(self) -> int:
        return len(self.names) + _BRANCH_OVERHEAD


class Tree:
    """A block is announced in a tier while it is held there, and all blocks before it are held in some tier.

    So a router, which drops a block whose parent it does not know, knows every announced block. `report` is called with
    each batch of changes, and `on_drop` with each branch that is no longer followed.
    """

    def __init__(self, report: Callable[[list[Change]], None], on_drop: Callable[[Branch], None]) -> None:
        self._report, self._on_drop = report, on_drop
        self._by_name: dict[Hashable, Branch] = {}
        self.branches: OrderedDict[Branch, None] = OrderedDict()  # least recently requested first
        self._absent: OrderedDict[Branch, None] = OrderedDict()
        self._weight = self._absent_weight = 0

    def add(self, chain: Chain) -> Iterator[Branch]:
        """Follow the blocks of `chain`, and yield each new branch."""
        names, place, last = chain.names, 0, None
        while place < len(names):
            if last := self._by_name.get(names[place]):
                start = last.names.index(names[place])
                place += (common := _common_length(last, start, chain, place))
                if not common:  # the engine now stores other KV under this name, as after it has reloaded an adapter
                    self._cut(last, start)
            else:
                # Where chains are given in pieces, a later piece may be known already.
                rest = range(place, len(names))
                end = None if chain.whole_chain else next((at for at in rest if names[at] in self._by_name), None)
                yield (last := self._branch(chain, place, place := end or rest.stop))
        while last:  # so a branch is never older than one that continues it, and is dropped after it
            self.branches.move_to_end(last)
            last = last.parent

    def update(self, changed: Sequence[Branch], is_current: bool = False) -> None:
        """Report what follows from the new `held` of the `changed` branches, and drop what is over the limits.

        A branch counts as absent only if every `held` `is_current`, and so not while a tier is down.
        """
        stored: list[Change] = []
        removed: list[Change] = []
        for root in sorted(self._still_followed(changed), key=lambda branch: branch.depth):
            waiting = [root]
            while waiting:
                waiting += self._settle(waiting.pop(), stored, removed)
        # Stores come first, so that a block which moves to another tier is never gone in between.
        if stored or removed:
            self._report([*stored, *reversed(removed)])
        while is_current and self._absent_weight > MOST_ABSENT_BLOCKS:
            self.drop([next(iter(self._absent))])
        while self._weight > MOST_BLOCKS:
            self.drop([next(iter(self.branches))])

    def withdraw(self, branches: Sequence[Branch]) -> None:
        """Report every announced block of `branches` as removed. The next `update` of them announces them again."""
        removed: list[Change] = []
        for branch in sorted(branches, key=lambda branch: branch.depth):
            for tier, announced in branch.announced.items():
                removed += _changes(branch, tier, announced, is_stored=False)
            branch.announced, branch.reach = {}, 0
        if removed:
            self._report(removed[::-1])

    def drop(self, roots: Sequence[Branch]) -> None:
        """Withdraw and forget `roots`, with all that continues them. None of them may continue another."""
        dropped = list(roots)
        for branch in dropped:
            dropped += [child for children in branch.children.values() for child in children]
        self.withdraw(dropped)
        for root in roots:
            if root.parent:
                root.parent.children[root.fork].remove(root)
        for branch in dropped:
            for name in branch.names:
                del self._by_name[name]
            del self.branches[branch]
            self._weight -= branch.weight
            self._set_absent(branch, False)
            self._on_drop(branch)
            branch.children.clear()  # the cycle with its children would keep their tokens until a full collection

    def _cut(self, branch: Branch, length: int) -> None:
        """Withdraw and forget the blocks of `branch` after its first `length`, with all that continues them."""
        if not length:
            self.drop([branch])
            return
        self.drop([child for fork, children in branch.children.items() if fork > length for child in children])
        kept, removed = places.between(0, length), []
        for tier, announced in branch.announced.items():
            removed += _changes(branch, tier, announced & ~kept, is_stored=False)
            branch.announced[tier] &= kept
        if removed:
            self._report(removed)
        for name in branch.names[length:]:
            del self._by_name[name]
        self._set_absent(branch, False)
        self._weight -= len(branch.names) - length
        branch.keys, branch.names = branch.keys[: branch.lead + length], branch.names[:length]
        branch.reach = min(branch.reach, length)
        self._set_absent(branch, not branch.reach)

    def _branch(self, chain: Chain, first: int, end: int) -> Branch:
        parent_name = chain.names[first - 1] if first else chain.parent
        parent = self._by_name.get(parent_name)
        fork = parent.names.index(parent_name) + 1 if parent else 0
        keys = tuple(chain.keys[first:end])
        if parent and chain.whole_chain:  # the parent's objects, which are in memory already
            keys = (*parent.keys[parent.lead + fork - first % LEAD_BLOCKS : parent.lead + fork], *keys)
        depth, details = parent.depth + 1 if parent else 0, chain.describe(first, end)
        branch = Branch(chain.names[first:end], keys, chain.whole_chain, details, parent_name, parent, fork, depth)
        if parent:
            parent.children[fork].append(branch)
        self._by_name.update(zip(branch.names, repeat(branch)))
        self.branches[branch] = None
        self._weight += branch.weight
        return branch

    def _settle(self, branch: Branch, stored: list[Change], removed: list[Change]) -> list[Branch]:
        """Bring one branch up to date, and return the children that have gained or lost their way to the root."""
        anywhere = 0
        if branch.parent is None or branch.parent.reach >= branch.fork:
            for held in branch.held.values():
                anywhere |= held
        reach, gained = min(places.first(~anywhere), len(branch.names)), []
        for tier, held in branch.held.items():
            now, before = held & places.between(0, reach), branch.announced.get(tier, 0)
            gained += [(span, tier) for span in _spans(now & ~before)]
            removed += _changes(branch, tier, before & ~now, is_stored=False)
            branch.announced[tier] = now
        stored += [_change(branch, tier, span, is_stored=True) for span, tier in sorted(gained)]
        (low, high), branch.reach = sorted((branch.reach, reach)), reach
        self._set_absent(branch, not reach)
        return [child for fork, children in branch.children.items() if low < fork <= high for child in children]

    def _set_absent(self, branch: Branch, is_absent: bool) -> None:
        if is_absent and branch not in self._absent:
            self._absent[branch] = None
            self._absent_weight += branch.weight
        elif not is_absent and branch in self._absent:
            del self._absent[branch]
            self._absent_weight -= branch.weight

    def _still_followed(self, branches: Sequence[Branch]) -> list[Branch]:
        return [branch for branch in branches if branch in self.branches]


def _common_length(branch: Branch, start: int, chain: Chain, place: int) -> int:
    """Return how many blocks `branch` from `start` on has in common with `chain` from `place` on."""

    def differs(step: int) -> bool:
        own = branch.names[start + step], branch.keys[branch.lead + start + step]
        return own != (chain.names[place + step], chain.keys[place + step])

    return bisect_left(range(min(len(branch.names) - start, len(chain.names) - place)), True, key=differs)


def _spans(chosen: Places) -> Iterator[tuple[int, int]]:
    while chosen:
        first = places.first(chosen)
        end = first + places.first(~(chosen >> first))
        yield first, end
        chosen = chosen >> end << end


def _changes(branch: Branch, tier: str, chosen: Places, is_stored: bool) -> list[Change]:
    return [_change(branch, tier, span, is_stored) for span in _spans(chosen)]


def _change(branch: Branch, tier: str, span: tuple[int, int], is_stored: bool) -> Change:
    first, end = span
    parent = branch.names[first - 1] if first else branch.parent_name
    return Change(tier, is_stored, branch.names[first:end], parent, branch.details, first)
