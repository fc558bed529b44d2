"""A router that knows each block once and only after its parent, and the truth to compare it with."""

import threading
from collections import defaultdict
from itertools import takewhile

from kvconnector.backend import Status
from kvconnector.local.backend import LocalBackend
from kvconnector.settings import Settings


class Ledger:
    def __init__(self):
        self._lock, self._known, self.faults = threading.Lock(), defaultdict(set), []
        self._cleared, self.announcements = set(), 0

    def note(self, tier, is_stored, names, parent=None):
        with self._lock:
            known, names = self._known[tier], set(names)
            if is_stored and (names & known):
                self.faults.append(f"announced twice in {tier}")
            if is_stored and parent is not None and not any(parent in some for some in self._known.values()):
                self.faults.append(f"announced in {tier} before its parent")
            if not is_stored and names - known - self._cleared:
                self.faults.append(f"withdrawn from {tier}, but not announced")
            self._known[tier] = known | names if is_stored else known - names
            self.announcements += is_stored * len(names)

    def clear(self):
        """Some routers clear only the GPU's blocks, so the others may still be withdrawn afterwards."""
        with self._lock:
            self._cleared.update(*self._known.values())
            self._known.clear()

    def known(self, tier):
        with self._lock:
            assert not self.faults
            return set(self._known[tier])


def held_by_tier(scopes, keys):
    """Which of these keys of prefixes each tier of `local` holds in every scope, found by reading the blocks."""
    keys, held = list(set(keys)), {"dram": set(), "disk": set()}
    for tier in LocalBackend.open_inventories(Settings.load(), None):
        answers = zip(*(tier.verify_keys(scope, list(scope.stored_keys(keys))) for scope in scopes), strict=True)
        held[tier.tier] = {key for key, statuses in zip(keys, answers, strict=True) if set(statuses) == {Status.OK}}
    return held


def reachable(held, prefixes):
    """The part of `held` that a request for one of `prefixes` could load."""
    anywhere = held["dram"] | held["disk"]
    leading = {key for prefix in prefixes for key in takewhile(anywhere.__contains__, prefix.keys)}
    return {tier: keys & leading for tier, keys in held.items()}
