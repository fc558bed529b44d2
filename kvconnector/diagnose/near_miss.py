"""Warns at `connect` when a store holds blocks of this model, but none that match its present settings."""

import functools
from collections.abc import Sequence
from concurrent.futures import wait
from dataclasses import replace

from kvconnector.base.threads import in_background
from kvconnector.diagnose import differences
from kvconnector.dispatch.guarded_backend import GuardedBackend
from kvconnector.keys.scope import Scope
from kvconnector.settings import Settings
from kvconnector.telemetry.logs import logger, printable

_LONGEST_WAIT = 0.25
_MOST_SCOPES = 256  # read from one tier


def log_near_misses(
    settings: Settings, backends: Sequence[GuardedBackend], scopes: Sequence[Scope], sampled: Sequence[Scope]
) -> None:
    """Search the backends that list their scopes. Never raises, and a slow search finishes in the background."""
    if listing := [backend for backend in backends if backend.backend_class.lists_scopes]:
        wait([in_background("near-miss", lambda: _search(settings, listing, scopes, sampled))], _LONGEST_WAIT)


def _search(
    settings: Settings, backends: Sequence[GuardedBackend], scopes: Sequence[Scope], sampled: Sequence[Scope]
) -> None:
    tiers = [tier for each in backends for tier in each.backend_class.open_inventories(settings, each.unguarded)]
    if any(tier.holds(scope) for tier in tiers for scope in {*scopes, *sampled}):
        return
    stored = {scope for tier in tiers for scope in tier.scopes(_MOST_SCOPES)}
    near = [there for there in stored if differences.are_near(there, scopes[0])]
    compared = [(_compare(there, scopes), there) for there in near]
    if not compared or not all(found for found, _ in compared):
        return
    found, there = min(compared, key=lambda pair: (len(pair[0]), pair[1].digest))
    _warn_once(there.model.name, differences.sentence(found))


@functools.lru_cache(maxsize=64)
def _warn_once(name: str, sentence: str) -> None:
    """An engine's scheduler and its worker may both connect in one process."""
    logger.warning(
        "the store holds nothing for this model as it runs here, only a near miss%s: %s (see `kvconnector explain`)",
        f" under the name {printable(repr(name))}" if name else "",
        sentence,
    )


def _compare(there: Scope, scopes: Sequence[Scope]) -> list[differences.Difference]:
    """Compare with the caller's most similar shard and group. Empty if `there` may be another of its own."""
    here = max(scopes, key=lambda own: (own.layout.group == there.layout.group, own.layout.shard == there.layout.shard))
    if here.layout.block_bytes == 1:  # a stand-in, with which a plugin connects before it has seen any memory
        here = replace(here, layout=replace(here.layout, _pieces=there.layout._pieces))
    found = differences.between(there, here)
    # A rank that starts late finds the other ranks' blocks, whose layers and heads differ by design.
    return [] if {difference.field for difference in found} <= {"shard", "group"} else found
