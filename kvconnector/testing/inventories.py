"""Checks of the optional `Inventory` methods. Each passes over a tier that raises `NotImplementedError`."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from kvconnector import Prefix
from kvconnector.backend import BlockCount, Inventory, Scope, Status
from kvconnector.diagnose.stores import open_inventories
from kvconnector.testing.client import Client

Question = Callable[[Inventory], Iterable[BlockCount]]


def tiers_of(client: Client) -> list[Inventory]:
    """Return the inventories that a command would get. Ask anew after each change, as a command does."""
    settings = client.connector.settings
    return open_inventories(settings.backend, type(client.backend), settings, lambda: client.backend)


def totals(client: Client, question: Question) -> dict[str, BlockCount]:
    """Add up the counts of the client's namespace, for each tier that answers."""
    namespace, answers = client.connector.settings.namespace, {}
    for tier in tiers_of(client):
        with suppress(NotImplementedError):
            ours = [count for count in question(tier) if count.scope is None or count.scope.namespace == namespace]
            sums = (sum(getattr(count, name) for count in ours) for name in ("blocks", "bytes", "bad_blocks"))
            answers[tier.tier] = BlockCount(None, *sums)
    return answers


def statuses(client: Client, prefix: Prefix) -> list[list[Status]]:
    """Return what `verify_keys` says of the prefix's blocks, for each tier that answers."""
    answers = []
    for tier in tiers_of(client):
        with suppress(NotImplementedError):
            answers.append(list(tier.verify_keys(client.scope, client.scope.stored_keys(prefix.keys))))
    return answers


def listed_scopes(client: Client) -> set[Scope]:
    """Return the scopes of the client's namespace that a backend with `lists_scopes` lists."""
    namespace = client.connector.settings.namespace
    return {scope for tier in tiers_of(client) for scope in tier.scopes() if scope.namespace == namespace}
