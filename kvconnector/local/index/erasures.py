"""Records erasures in a tier's index, so that no write which began before one has ended can bring its blocks back.

A row's target is a namespace or a scope, and its salt is null if it covers all. It is open while `closed` is 0.
"""

from collections.abc import Sequence
from pathlib import Path

from kvconnector.base import clock
from kvconnector.local.blocks import Blocks
from kvconnector.local.dram import owners
from kvconnector.local.index import tables
from kvconnector.local.index.database import Transaction
from kvconnector.local.tenant import Tenant

_OPEN = 1 << 59  # in the counter `erased`, which otherwise has the time at which the last erasure ended
_KEPT = 86400 * clock.SECOND  # as long as the longest timeout
_TARGETS = "target IN (SELECT value FROM json_each(:targets))"


def begin(txn: Transaction, owner: int, targets: Sequence[int], salt_digest: bytes | None) -> None:
    txn.run("DELETE FROM erasures WHERE closed AND closed < :old", old=clock.now() - _KEPT)
    txn.run(
        "INSERT INTO erasures SELECT value, :salt, :owner, :now, 0 FROM json_each(:targets)",
        targets=list(targets),
        salt=salt_digest,
        owner=owner,
        now=clock.now(),
    )
    tables.set_counter(txn, "erased", _OPEN)


def end(txn: Transaction, owner: int, when: int | None) -> None:
    """Close the erasures of `owner` at the time `when`, or for None as if they had ended as they began."""
    txn.run("UPDATE erasures SET closed = coalesce(:when, opened) WHERE owner = :owner", owner=owner, when=when)
    query = f"SELECT coalesce(max(CASE closed WHEN 0 THEN {_OPEN} ELSE closed END), 0) AS latest FROM erasures"
    tables.set_counter(txn, "erased", max(0, min(txn.numbers("latest", query)[0][0], _OPEN)))


def refuse(txn: Transaction, store: Path, blocks: Blocks) -> bool:
    """Say whether an erasure covers a write of `blocks`. Call this in the transaction that would add them."""
    return cover(txn, store, blocks.scope, blocks.tenant, blocks.began)


def cover(txn: Transaction, store: Path, scope: int, tenant: Tenant, began: int) -> bool:
    if tables.counter(txn, "erased") < began:
        return False
    for (owner,) in txn.numbers("owner", "SELECT DISTINCT owner FROM erasures WHERE NOT closed"):
        if not owners.is_alive(store, owner):
            end(txn, owner, None)
    # One that ended in the future dates from before the clock was set back.
    query = (
        f"SELECT 1 FROM erasures WHERE {_TARGETS} AND (salt IS NULL OR salt = :salt) "
        "AND (NOT closed OR closed BETWEEN :began AND :now) LIMIT 1"
    )
    targets, salt = [tenant.namespace, scope], tenant.salt_digest
    return bool(txn.run(query, targets=targets, salt=salt, began=began, now=clock.now()))


def has_any(txn: Transaction, targets: Sequence[int]) -> bool:
    return bool(txn.run(f"SELECT 1 FROM erasures WHERE {_TARGETS} LIMIT 1", targets=list(targets)))
