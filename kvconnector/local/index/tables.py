"""Defines and queries the tables that both tiers have: each block's location, the scopes, and some counters."""

import json
from collections.abc import Sequence

from kvconnector.local.blocks import Blocks, Entry
from kvconnector.local.index.database import Damaged, Transaction

SCHEMA = """
CREATE TABLE counters (name TEXT PRIMARY KEY, value INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO counters VALUES ('capacity', 0), ('capacity again', 0), ('tick', 0), ('end', 0), ('removals', 0);
CREATE TABLE scopes (id INTEGER PRIMARY KEY, size INTEGER NOT NULL, windowed INTEGER NOT NULL, description TEXT);
CREATE TABLE blocks (
    position INTEGER PRIMARY KEY,
    key BLOB NOT NULL UNIQUE,
    slot INTEGER NOT NULL,
    crc INTEGER NOT NULL,
    generation INTEGER NOT NULL,
    scope INTEGER NOT NULL,
    parent BLOB,
    depth INTEGER NOT NULL,
    rank INTEGER NOT NULL,
    used INTEGER NOT NULL,
    pins INTEGER NOT NULL,
    dirty INTEGER NOT NULL
);
CREATE INDEX blocks_by_scope ON blocks (scope);
"""

KEY = "substr(:keys, 32 * item.key + 1, 32)"
"""SQL for the key of `item` in a query over `json_each(...) AS item`. `:keys` is all the keys, concatenated."""

# The capacity is stored twice and the lower value is used, so that a flipped bit cannot raise it.
_COPIES = "name IN (:name, :name || ' again')"
_NO_PARENT = bytes(32)
_MOST_ANCESTORS = 1 << 14


def column(number: int) -> str:
    """Return SQL for element `number` of `item`, in a query over `json_each(...) AS item` whose items are lists."""
    return f"json_extract(item.value, '$[{number}]')"


def counter(txn: Transaction, name: str) -> int:
    """Return the value of the counter `name`. Raises `Damaged` if it is missing or out of range."""
    if not txn.counters:
        txn.counters = json.loads(txn.run("SELECT json_group_object(name, value) FROM counters"))
    value = txn.counters.get(name)
    if type(value) is int and type(again := txn.counters.get(f"{name} again")) is int:
        value = min(value, again)
    if type(value) is not int or not 0 <= value < 1 << 60:
        raise Damaged(f"the index's {name} is {value!r}")
    return value


def set_counter(txn: Transaction, name: str, value: int) -> int:
    txn.run(f"UPDATE counters SET value = :value WHERE {_COPIES}", name=name, value=value)
    txn.counters.update((copy, value) for copy in (name, f"{name} again") if copy in txn.counters)
    return value


def next_tick(txn: Transaction) -> int:
    """Increment and return the store's tick, a counter that orders accesses and numbers generations."""
    tick = counter(txn, "tick") + 1
    if tick >= 1 << 38:
        raise Damaged("the index's clock has run out")
    return set_counter(txn, "tick", tick)


def find(txn: Transaction, blocks: Blocks, places: Sequence[int]) -> dict[int, Entry]:
    """Return the entries of those of `places` that are stored. Raises `Damaged` for an invalid row."""
    found = {}
    for some in blocks.batches(places):
        rows = txn.numbers(
            "place, position, crc, generation, slot",
            f"SELECT item.value AS place, * FROM json_each(:places) AS item CROSS JOIN blocks ON blocks.key = {KEY}",
            places=list(some),
            keys=b"".join(blocks.keys_at(some)),
        )
        for place, position, crc, generation, slot in rows:
            if position < 0 or slot != blocks.slot or not 0 <= crc < 1 << 32:
                raise Damaged("the index holds an impossible block")
            found[place] = Entry(position, crc, generation)
    return found


def insert(
    txn: Transaction, blocks: Blocks, entries: dict[int, Entry], ranks: Sequence[int], *, used: int = 0, dirty: int = 0
) -> None:
    """Add a row for each of `entries`, whose keys and positions must not be in the table yet.

    `ranks` are their eviction ranks, and `used` is the tick of their last access. `dirty` is the id of the disk folder
    that they must be written to, or 0.
    """
    if not txn.run("SELECT 1 FROM scopes WHERE id = :id", id=blocks.scope):
        prune_scopes(txn)
        txn.run(
            "INSERT INTO scopes VALUES (:id, :size, :windowed, :description)",
            id=blocks.scope,
            size=blocks.size,
            windowed=blocks.windowed,
            description=blocks.description,
        )
    keys = b"".join(blocks.keys_at(list(entries)))
    position, crc, generation, depth, rank = map(column, range(5))
    txn.run(
        f"INSERT INTO blocks SELECT {position}, {KEY}, :slot, {crc}, {generation}, :scope, "
        f"nullif(substr(:parents, 32 * item.key + 1, 32), :none), {depth}, {rank}, :used, 0, :dirty "
        "FROM json_each(:rows) AS item",
        rows=[
            (*entry, blocks.depths[place], rank) for (place, entry), rank in zip(entries.items(), ranks, strict=True)
        ],
        keys=keys,
        parents=b"".join(blocks.parent_of(place) or _NO_PARENT for place in entries),
        none=_NO_PARENT,
        slot=blocks.slot,
        scope=blocks.scope,
        used=used,
        dirty=dirty,
    )
    # A flipped bit can put one key out of order in SQLite's B-tree. SQLite reports no error, but can no longer find the
    # keys around it.
    findable = f"SELECT count(*) FROM json_each(:places) AS item CROSS JOIN blocks ON blocks.key = {KEY}"
    if txn.run(findable, places=list(entries), keys=keys) != len(entries):
        raise Damaged("the index cannot find the keys that it was just given")


def holds(txn: Transaction, scope: int) -> bool:
    return bool(txn.run("SELECT 1 FROM blocks WHERE scope = :id LIMIT 1", id=scope))


def prune_scopes(txn: Transaction) -> None:
    """Delete the scopes that have no block left."""
    txn.run("DELETE FROM scopes WHERE NOT EXISTS (SELECT 1 FROM blocks WHERE scope = scopes.id)")


def set_ranks(txn: Transaction, keys: Sequence[bytes], ranks: list[int], raise_only: int, tick: int) -> None:
    """Give those of `keys` that are stored the eviction `ranks`, and record an access at `tick`.

    The first `raise_only` keys keep their present rank if that is higher.
    """
    rank = "CASE WHEN item.key < :raise_only THEN max(rank, item.value) ELSE item.value END"
    # This upsert always conflicts, so it acts as UPDATE ... FROM, which SQLite lacks before 3.33.
    txn.run(
        f"INSERT INTO blocks SELECT position, blocks.key, 0, 0, 0, 0, NULL, 0, {rank}, 0, 0, 0 "
        f"FROM json_each(:ranks) AS item CROSS JOIN blocks ON blocks.key = {KEY} WHERE true "
        "ON CONFLICT (position) DO UPDATE SET rank = excluded.rank, used = :tick",
        ranks=ranks,
        keys=b"".join(keys),
        raise_only=raise_only,
        tick=tick,
    )


def raise_ancestors(txn: Transaction, parent: bytes, root_rank: int, tick: int) -> None:
    """Raise the eviction rank of `parent` and the blocks before it to at least `root_rank` less their depth.

    This is for a call that starts in the middle of a chain, whose earlier blocks must not be evicted before it.
    """
    txn.run(
        "WITH RECURSIVE up AS (SELECT position, parent, depth FROM blocks WHERE key = :parent UNION ALL "
        "SELECT blocks.position, blocks.parent, blocks.depth FROM up CROSS JOIN blocks ON key = up.parent LIMIT :most) "
        "UPDATE blocks SET rank = max(rank, :root - depth), used = :tick WHERE position IN (SELECT position FROM up)",
        parent=parent,
        most=_MOST_ANCESTORS,
        root=root_rank,
        tick=tick,
    )


def delete(txn: Transaction, positions: Sequence[int]) -> None:
    if positions:
        txn.run("DELETE FROM blocks WHERE position IN (SELECT value FROM json_each(:at))", at=list(positions))


def in_namespace(txn: Transaction, namespace: str) -> list[Entry]:
    """Return the entries of up to 4,096 blocks of `namespace`."""
    try:
        described = txn.rows("id, description", "SELECT * FROM scopes")
        scopes = [scope for scope, description in described if json.loads(description)["namespace"] == namespace]
    except (KeyError, TypeError):
        raise Damaged("the index holds an impossible scope") from None
    rows = txn.numbers(
        "position, crc, generation",
        "SELECT * FROM blocks WHERE scope IN (SELECT value FROM json_each(:scopes)) LIMIT 4096",
        scopes=scopes,
    )
    return [Entry(*row) for row in rows]


def still_there(txn: Transaction, entries: Sequence[Entry]) -> dict[int, int]:
    """Return the slot size, by position, of each of `entries` that has not been evicted or replaced."""
    return txn.mapping(
        "position, slot",
        "SELECT position, slot FROM json_each(:entries) AS item CROSS JOIN blocks "
        f"ON position = {column(0)} AND generation = {column(2)}",
        entries=list(entries),
    )


def describe(txn: Transaction, query: str, **parameters: object) -> tuple[Blocks, dict[int, Entry]] | None:
    """Return the blocks that `query` selects and their entries, lowest eviction rank first, or None for no rows.

    Only the blocks in the same scope as the first are returned. Raises `Damaged` for an invalid row.
    """
    rows = txn.rows("rank, scope, hex(key), hex(parent), depth, position, crc, generation, slot", query, **parameters)
    if not rows:
        return None
    try:
        scope = min(rows)[1]
        rows = sorted(row for row in rows if row[1] == scope)
        ((size, windowed, description),) = txn.rows(
            "size, windowed, description", "SELECT * FROM scopes WHERE id = :id", id=scope
        )
        keys, parents = ([bytes.fromhex(row[at]) for row in rows] for at in (2, 3))
        blocks = Blocks(scope, description, size, bool(windowed), keys, parents.__getitem__, [row[4] for row in rows])
        json.loads(description)
        sound = size > 0 and all(len(key) == 32 for key in keys) and all(len(key) in (0, 32) for key in parents)
        sound = sound and all(type(value) is int and value >= 0 for row in rows for value in row[4:])
        if not sound or any(row[8] != blocks.slot or row[6] >> 32 for row in rows):
            raise ValueError("an impossible block")
    except (TypeError, ValueError) as error:
        raise Damaged(f"the index is damaged: {error}") from None
    return blocks, {place: Entry(*row[5:8]) for place, row in enumerate(rows)}
