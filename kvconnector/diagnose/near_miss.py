"""Warns at `connect` of a near miss: the store has blocks of this model, but only under other settings."""

import functools
from collections.abc import Sequence
from concurrent.futures import wait
from dataclasses import replace

from kvconnector.backend import encryption
from kvconnector.base.threads import in_background
from kvconnector.diagnose import decrypted, differences
from kvconnector.dispatch.guarded_backend import GuardedBackend
from kvconnector.keys.scope import Scope
from kvconnector.settings import Settings
from kvconnector.telemetry.logs import logger, printable

_LONGEST_WAIT = 0.25
_MOST_SCOPES = 256  # read from one tier


def log_near_misses(
    settings: Settings, backends: Sequence[GuardedBackend], scopes: Sequence[Scope], sampled: Sequence[Scope]
) -> None:
    """Log a warning if `backends` hold none of the caller's `scopes`, but do hold a similar one in its namespace.

    `sampled` are the same scopes under the sampled digest of the weights. Only backends that can list their scopes are
    searched. This never raises, and a slow search goes on in the background after it returns.
    """
    if listing := [backend for backend in backends if backend.backend_class.lists_scopes]:
        wait([in_background("near-miss", lambda: _search(settings, listing, scopes, sampled))], _LONGEST_WAIT)


def _search(
    settings: Settings, backends: Sequence[GuardedBackend], scopes: Sequence[Scope], sampled: Sequence[Scope]
) -> None:
    tiers = [tier for each in backends for tier in each.backend_class.open_inventories(settings, each.unguarded)]
    tiers = [decrypted.with_keys(tier, encryption.keys_of(settings)) for tier in tiers]
    if any(tier.holds(scope) for tier in tiers for scope in {*scopes, *sampled}):
        return
    stored = {scope for tier in tiers for scope in tier.scopes(_MOST_SCOPES)}
    # Another namespace is another tenant's: sharing nothing with it is no fault, and its names are not for this log.
    ours = [there for there in stored if there.namespace == scopes[0].namespace]
    near = [there for there in ours if differences.are_near(there, scopes[0])]
    compared = [(_compare(there, scopes), there) for there in near]
    if not compared or not all(found for found, _ in compared):
        return
    found, there = min(compared, key=lambda pair: (len(pair[0]), pair[1].digest))
    _warn_once(there.model.name, differences.sentence(found))


@functools.lru_cache(maxsize=64)
def _warn_once(name: str, sentence: str) -> None:
    """Log each warning only once, since an engine's scheduler and its worker may both connect in one process."""
    logger.warning(
        "the store holds nothing for this model as it runs here, only a near miss%s: %s (see `kvconnector explain`)",
        f" under the name {printable(repr(name))}" if name else "",
        sentence,
    )


def _compare(there: Scope, scopes: Sequence[Scope]) -> list[differences.Difference]:
    """List how `there` differs from the most similar of the caller's `scopes`.

    The list is empty if `there` may be another shard or cache group of the caller's own engine.
    """
    here = max(scopes, key=lambda own: (own.layout.group == there.layout.group, own.layout.shard == there.layout.shard))
    # A plugin that has not seen the engine's memory yet connects with a placeholder layout of one byte.
    if here.layout.block_bytes == 1:
        here = replace(here, layout=replace(here.layout, _pieces=there.layout._pieces))
    found = differences.between(there, here)
    # A rank that starts late finds the other ranks' blocks, whose layers and heads differ by design.
    return [] if {difference.field for difference in found} <= {"shard", "group"} else found
