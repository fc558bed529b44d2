"""Defines `Watch`, whose thread takes an engine's requests and the tiers' changes, and reports the outcome."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from kvconnector.base.threads import Task, start_thread
from kvconnector.dispatch.guarded_backend import GuardedBackend
from kvconnector.dispatch.model_scopes import ModelScopes
from kvconnector.dispatch.watch.tier_view import TierView
from kvconnector.dispatch.watch.tree import Branch, Chain, Tree
from kvconnector.engine import Change
from kvconnector.keys.prefix import Prefix
from kvconnector.keys.scope import Scope
from kvconnector.telemetry.logs import Warnings

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.2, 2.0  # seconds between two looks at the tiers: after a change, and when idle
_MOST_WAITING = 4096
_CLOSE_SECONDS = 1.0


class Watch:
    """Reports which of the followed blocks each tier gains and loses. `Connector.watch` returns it.

    Every method but `close` returns at once, and any thread may call it.
    """

    def __init__(
        self,
        backends: Sequence[GuardedBackend],
        model: Callable[[], ModelScopes],
        report: Callable[[Sequence[Change]], None],
    ) -> None:
        self._unopened, self._model, self._report = list(backends), model, report
        self._tree = Tree(self._deliver, self._unfollow)
        self._views: list[TierView] = []
        self._scopes: Sequence[Scope] = ()
        self._tasks: deque[Task] = deque()
        self._warnings = Warnings()
        self._wake, self._closing, self._closed = threading.Event(), threading.Event(), threading.Event()
        if not start_thread("watch", self._run):
            self._closed.set()

    def follow(
        self,
        prefix: Prefix,
        names: Sequence[Hashable],
        describe: Callable[[int, int], Any],
        *,
        parent: Hashable | None = None,
    ) -> None:
        """Follow the blocks of `prefix`, whether they are stored yet or not.

        `names` are the engine's own hashes of the leading blocks, and `parent` is the hash before them if `prefix`
        starts in the middle of a chain. A `parent` that is not followed is taken to be stored. `describe(first, end)`
        is called on the watch's thread for blocks that are not followed yet, and returns what the engine will need to
        announce them, such as their tokens.

        Raises `ValueError` for a wrong argument.
        """
        if not isinstance(prefix, Prefix) or (prefix._first_block and not prefix._is_hashed):
            raise ValueError("prefix must be a Prefix, and not the tail of one")
        if len(self._tasks) >= _MOST_WAITING:
            self._warnings.warn("behind", "KV events are not keeping up, so a router misses some: add CPU cores")
        elif not self._closing.is_set():
            self._add(partial(self._follow, self._model(), prefix, tuple(names), describe, parent))

    def repeat(self) -> None:
        """Report every announced block as removed, and then as stored, for a router that has forgotten them."""
        self._add(self._repeat)

    def close(self) -> None:
        """Report every announced block as removed, and end the watch. This waits for at most a second."""
        self._end(_CLOSE_SECONDS)

    def _end(self, seconds: float) -> None:
        self._closing.set()
        self._wake.set()
        self._closed.wait(seconds)

    def _add(self, task: Task) -> None:
        self._tasks.append(task)
        self._wake.set()

    def _run(self) -> None:
        pause = _SHORTEST_PAUSE
        try:
            while not self._closing.is_set():
                self._wake.clear()
                for _ in range(len(self._tasks)):
                    self._call(self._tasks.popleft())
                pause = _SHORTEST_PAUSE if self._refresh() else min(2 * pause, _LONGEST_PAUSE)
                if any(view.is_behind for view in self._views):
                    continue
                # A request ends a long pause, but the watch's thread runs no more often for many requests.
                if pause > _SHORTEST_PAUSE and not self._closing.is_set() and not self._wake.wait(pause):
                    continue
                self._closing.wait(_SHORTEST_PAUSE)
        finally:
            self._closing.set()
            self._forget()
            for view in self._views:
                view.close()
            self._closed.set()

    def _refresh(self) -> bool:
        """Look at each tier once, and say whether that touched any followed block."""
        self._adopt(self._model())
        for backend in [backend for backend in self._unopened if backend.is_up()]:
            self._unopened.remove(backend)
            for view in map(TierView, backend.unguarded()._change_feeds()):
                self._views.append(view)
                for branch in self._tree.branches:
                    view.add(branch, self._scopes)
        changed = [branch for view in self._views for branch in view.refresh()] if self._tree.branches else []
        self._tree.update(list(dict.fromkeys(changed)), all(view.is_current for view in self._views))
        return bool(changed)

    def _follow(
        self,
        model: ModelScopes,
        prefix: Prefix,
        names: Sequence[Hashable],
        describe: Callable[[int, int], Any],
        parent: Hashable | None,
    ) -> None:
        self._adopt(model)
        if not self._scopes:
            return
        ratio = self._scopes[0].layout.block_size // prefix.block_size
        keys = prefix.keys[ratio - 1 :: ratio][: len(names)] if ratio else ()
        chain = Chain(keys, not prefix._is_hashed, names[: len(keys)], parent, describe)
        for branch in self._tree.add(chain):
            for view in self._views:
                view.add(branch, self._scopes)

    def _adopt(self, model: ModelScopes) -> None:
        """Follow the scopes of `model`, and start afresh if they are not those followed so far."""
        scopes = model.scopes()
        full = [scope for scope in scopes.full if scope.layout.window is None and scopes.is_identified]
        followed = [scope for scope in full if scope.layout.block_size == full[0].layout.block_size]
        if [scope.digest for scope in followed] != [scope.digest for scope in self._scopes]:
            self._forget()
            self._scopes = followed

    def _repeat(self) -> None:
        self._tree.withdraw(branches := list(self._tree.branches))
        self._tree.update(branches)

    def _forget(self) -> None:
        self._tree.drop([branch for branch in self._tree.branches if not branch.parent])

    def _unfollow(self, branch: Branch) -> None:
        for view in self._views:
            view.remove(branch)

    def _deliver(self, changes: Sequence[Change]) -> None:
        self._call(self._report, changes)

    def _call(self, function: Callable[..., None], *arguments: Any) -> None:
        try:
            function(*arguments)
        except Exception as error:  # noqa: BLE001 - the engine's code, which must not end the watch
            self._warnings.warn("watch", f"a router may miss some of the store's changes: {error!r}; please report it")
