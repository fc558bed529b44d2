"""Finds a prompt in the `local` store as `explain` does, and pins or unpins it in every scope that has it."""

import time
from collections.abc import Sequence
from contextlib import closing

from kvconnector.backend import Request, Scope, places
from kvconnector.backend.group_job import GroupJob
from kvconnector.backend.inventory import Pinned
from kvconnector.diagnose import explanation, prompts
from kvconnector.diagnose.models import Model
from kvconnector.diagnose.reach import Search
from kvconnector.diagnose.stores import Coverage, Store, open_stores
from kvconnector.dispatch import cuts
from kvconnector.engine import RequestOptions
from kvconnector.memory.gate import Gate
from kvconnector.memory.mover import Mover
from kvconnector.settings import Settings

_SECONDS = 600.0


def pin(
    name: str, prompt: str | prompts.Tokens, chat: bool, request: RequestOptions, settings: Settings, is_pinned: bool
) -> tuple[int, int, list[Pinned]]:
    """Return the prompt's tokens, how many of them are stored, and each tier's result.

    Raises `ValueError` if the model has no blocks here, or if none of a prompt to pin is stored.
    """
    model = Model(name, settings)
    with open_stores(settings) as stores, closing(Mover()) as mover:
        scopes = [scope for scope in _scopes_of(model, stores) if not scope.layout._key_id]
        tokens = explanation.tokenize(prompt, model, scopes, chat) if isinstance(prompt, str) else prompt
        search, jobs, stored = Search(tokens, request, stores, settings, Coverage()), [], []
        for scope in scopes:
            if job := _job(search, scope):
                cut = cuts.restorable([job], 0, job.length * job.ratio, job.ratio)
                if wanted := cuts.needed_at(job, cut) if is_pinned else places.between(0, job.length):
                    jobs.append(job.only(wanted))
                    stored.append(cut * job.prefix.block_size)
        if not jobs:
            raise ValueError(
                "no block of this prompt is stored on this machine: "
                "send it to the engine first, or ask `kvconnector explain`"
            )
        gate = Gate(time.monotonic() + _SECONDS)
        chains = [Request("prefetch", job, gate, mover, "local") for job in jobs]
        return len(tokens.ids), min(stored), stores[0].backend.unguarded()._pin(chains, is_pinned)


def unpin_all(name: str, settings: Settings) -> list[Pinned]:
    """Unpin every block of a model in the namespace. Raises `ValueError` if it has no blocks here."""
    with open_stores(settings) as stores:
        scopes = set(_scopes_of(Model(name, settings), stores))
        return [Pinned(tier.tier, tier._unpin(scopes.__contains__)) for tier in stores[0].inventories]


def _scopes_of(model: Model, stores: Sequence[Store]) -> list[Scope]:
    namespace = model.settings.namespace
    stored = [scope for scope in explanation.stored_scopes(stores, Coverage()) if scope.namespace == namespace]
    if not (scopes := model.among(stored)):
        raise ValueError(
            f"this machine stores nothing for {model.name!r} in the namespace {namespace!r}: "
            "use a model that `kvconnector stats` shows"
        )
    return scopes


def _job(search: Search, scope: Scope) -> GroupJob | None:
    try:
        return search.find(scope)[1]
    except NotImplementedError:  # `explain` says why
        return None
