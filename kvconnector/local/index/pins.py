"""Pins prompts in a tier's index. A run has only a flag, so each prompt's keys are kept to tell what it shares."""

import numpy as np

from kvconnector.local.blocks import Blocks
from kvconnector.local.entries import Entries, among, spans
from kvconnector.local.index import runs
from kvconnector.local.index.database import Transaction
from kvconnector.local.index.run import KEY_BYTES
from kvconnector.memory.kernel import Int64s

SHARE = 4
"""Pins may cover 1 / this of a tier's capacity."""

_KEPT_BYTES = 8  # of each key


def pinned_bytes(txn: Transaction) -> int:
    return int(txn.run("SELECT total(count * slot) FROM runs WHERE pinned"))


def only_pinned(txn: Transaction, entries: Entries) -> Entries:
    pinned = runs.serials_of(txn, f"{runs.OVERLAPPING} AND pinned", spans=spans(np.sort(entries.serials)))
    return entries[among(entries.serials, pinned)]


def pin(txn: Transaction, blocks: Blocks, entries: Entries) -> None:
    """Pin the blocks at `entries` for the prompt whose chain is `blocks`."""
    prune(txn)
    if entries:
        runs.update(txn, spans(np.sort(entries.serials)), "pinned = 1")
        txn.run(
            "INSERT OR REPLACE INTO pinned_prompts VALUES (:last, :scope, :keys)",
            last=blocks.keys[-1],
            scope=blocks.scope,
            keys=_shortened(blocks, entries).tobytes(),
        )


def unpin(txn: Transaction, blocks: Blocks, entries: Entries) -> int:
    """Unpin a prompt, whose stored blocks are `entries`, and return how many were pinned for it.

    Those that another pinned prompt has too stay pinned.
    """
    prune(txn)
    if not (entries and txn.changes("DELETE FROM pinned_prompts WHERE last = :last", last=blocks.keys[-1])):
        return 0
    query = "SELECT group_concat(hex(keys), '') FROM pinned_prompts WHERE scope = :scope"
    others = _starts(txn.run(query, scope=blocks.scope) or "")
    entries = only_pinned(txn, entries)
    runs.update(txn, spans(np.sort(entries.serials[~np.isin(_shortened(blocks, entries), others)])), "pinned = 0")
    return len(entries)


def unpin_scopes(txn: Transaction, scopes: list[int]) -> int:
    """Unpin every block of `scopes`, and return how many there were."""
    these = "pinned AND scope IN (SELECT value FROM json_each(:scopes))"
    count = int(txn.run(f"SELECT total(count) FROM runs WHERE {these}", scopes=scopes))
    txn.run(f"UPDATE runs SET pinned = 0 WHERE {these}", scopes=scopes)
    prune(txn)
    return count


def prune(txn: Transaction) -> None:
    """Forget the prompts of which no block is pinned any more, as after they have expired or been erased."""
    if listed := txn.rows("hex(last), hex(keys)", "SELECT * FROM pinned_prompts"):
        own_keys = txn.run("SELECT group_concat(hex(substr(keys, -32 * count)), '') FROM runs WHERE pinned")
        pinned = np.sort(_starts(own_keys or "")[:: KEY_BYTES // _KEPT_BYTES])
        for last, keys in listed:
            if not among(_starts(keys), pinned).any():
                txn.run("DELETE FROM pinned_prompts WHERE last = :last", last=bytes.fromhex(last))


def _starts(hexadecimal: str) -> Int64s:
    return np.frombuffer(bytes.fromhex(hexadecimal), "<i8", len(hexadecimal) // (2 * _KEPT_BYTES))


def _shortened(blocks: Blocks, entries: Entries) -> Int64s:
    return np.frombuffer(b"".join(key[:_KEPT_BYTES] for key in blocks.keys_at(entries.places)), "<i8")
