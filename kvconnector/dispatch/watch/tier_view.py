"""Keeps up to date which blocks of each followed branch one tier holds, asking it only about what has changed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TypeVar

from kvconnector.backend import places
from kvconnector.backend.change_feed import ChangeFeed, Question
from kvconnector.backend.places import Places
from kvconnector.base.threads import ThreadPool
from kvconnector.dispatch.watch.tree import Branch
from kvconnector.keys.scope import Scope

_T = TypeVar("_T")
_BRANCHES_AT_ONCE = 64
_HUNG_SECONDS = 5.0


@dataclass(eq=False, slots=True)
class _Shard:
    """What the tier last said of one branch in one scope. `held` is None where it must be asked again."""

    branch: Branch
    scope: Scope
    held: Places | None = None
    topics: Collection[int] = ()


class TierView:
    """Sets `Branch.held` for the tier of `feed`. A tier that fails or hangs holds nothing until it answers again."""

    def __init__(self, feed: ChangeFeed) -> None:
        self._feed = feed
        self._thread = ThreadPool("watch", 1, 1)
        self._hung: Future[object] | None = None
        self._is_down = False
        self._shards: dict[Branch, list[_Shard]] = {}
        self._by_topic: dict[int, list[_Shard]] = {}
        self._due: dict[Branch, None] = {}

    @property
    def is_behind(self) -> bool:
        return bool(self._due) and not self._is_down

    @property
    def is_current(self) -> bool:
        return not (self._due or self._is_down)

    def add(self, branch: Branch, scopes: Sequence[Scope]) -> None:
        self._shards[branch] = [_Shard(branch, scope) for scope in scopes]
        self._due[branch] = None

    def remove(self, branch: Branch) -> None:
        self._due.pop(branch, None)
        for shard in self._shards.pop(branch, ()):
            self._subscribe(shard, ())

    def refresh(self) -> list[Branch]:
        """Read the tier's changes, ask about some of the branches that they touch, and return those branches."""
        try:
            self._note(self._guarded(self._feed.changes))
            due = list(islice(self._due, _BRANCHES_AT_ONCE))
            answers = self._guarded(partial(self._ask, [self._shards[branch] for branch in due])) if due else []
        except OSError:
            return self._give_up()
        self._is_down = False
        for shard, held, topics in answers:
            shard.held = held
            self._subscribe(shard, topics)
        for branch in due:
            del self._due[branch]
            everywhere = -1
            for shard in self._shards[branch]:
                everywhere &= shard.held or 0
            branch.held[self._feed.tier] = everywhere
        return due

    def close(self) -> None:
        self._thread.close()

    def _note(self, topics: Collection[int] | None) -> None:
        if topics is None:
            outdated = [shard for shards in self._shards.values() for shard in shards]
        else:
            outdated = [shard for topic in self._by_topic.keys() & topics for shard in self._by_topic[topic]]
        for shard in outdated:
            shard.held = self._due[shard.branch] = None

    def _ask(self, branches: Sequence[Sequence[_Shard]]) -> list[tuple[_Shard, Places, Collection[int]]]:
        """Ask about each outdated shard, until no block is left that all the shards so far have."""
        answers = []
        for shards in branches:
            branch, everywhere = shards[0].branch, -1
            for shard in shards:
                if (held := shard.held) is None:
                    keys = shard.scope.stored_keys(branch.keys)
                    found, topics = self._feed.answer(Question(shard.scope, keys, branch.lead, branch.whole_chain))
                    answers.append((shard, held := places.of(found) >> branch.lead, topics))
                if not (everywhere := everywhere & held):
                    break
        return answers

    def _guarded(self, work: Callable[[], _T]) -> _T:
        """Run `work` on the tier's own thread, so that a disk that hangs does not delay the news of DRAM."""
        if self._hung and not self._hung.done():
            raise TimeoutError
        if self._hung:  # the changes that it has read are lost
            self._hung = None
            self._note(None)
        future = self._thread.call(work)
        if not wait([future], _HUNG_SECONDS).done:
            self._hung = future  # type: ignore[assignment]
            raise TimeoutError
        return future.result()

    def _give_up(self) -> list[Branch]:
        was_down, self._is_down = self._is_down, True
        if was_down:
            return []
        self._note(None)
        for branch in self._shards:
            branch.held[self._feed.tier] = 0
        return list(self._shards)

    def _subscribe(self, shard: _Shard, topics: Collection[int]) -> None:
        for topic in shard.topics:
            self._by_topic[topic].remove(shard)
            if not self._by_topic[topic]:
                del self._by_topic[topic]
        for topic in topics:
            self._by_topic.setdefault(topic, []).append(shard)
        shard.topics = topics
