"""Defines the tables of both tiers' indexes, and reads and writes their counters and scopes."""

import json

from kvconnector.local.blocks import Blocks
from kvconnector.local.index.database import Damaged, Transaction

_COMMON = """
CREATE TABLE counters (name TEXT PRIMARY KEY, value INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO counters VALUES ('capacity', 0), ('capacity again', 0), ('tick', 0), ('end', 0), ('removals', 0);
CREATE TABLE scopes (id INTEGER PRIMARY KEY, size INTEGER NOT NULL, windowed INTEGER NOT NULL, description TEXT);
"""
_RUNS = """
CREATE TABLE runs (
    serial INTEGER PRIMARY KEY,
    count INTEGER NOT NULL,
    slot INTEGER NOT NULL,
    scope INTEGER NOT NULL,
    step INTEGER NOT NULL,
    depth INTEGER NOT NULL,
    rank INTEGER NOT NULL,
    used INTEGER NOT NULL,
    leases INTEGER NOT NULL,
    holds INTEGER NOT NULL,
    dirty INTEGER NOT NULL,
    tenant INTEGER NOT NULL,
    born INTEGER NOT NULL,
    pinned INTEGER NOT NULL,
    low INTEGER NOT NULL,
    high INTEGER NOT NULL,
    seal INTEGER NOT NULL,
    key BLOB NOT NULL UNIQUE,
    section BLOB,
    parent BLOB,
    positions BLOB NOT NULL,
    crcs BLOB NOT NULL,
    keys BLOB NOT NULL
);
CREATE INDEX runs_by_scope ON runs (scope);
CREATE INDEX runs_by_section ON runs (section) WHERE section IS NOT NULL;
CREATE TABLE journal (start INTEGER PRIMARY KEY, topics BLOB NOT NULL);
INSERT INTO counters VALUES ('journal', 0), ('journal limit', 0);
CREATE TABLE evictions (
    bucket INTEGER PRIMARY KEY, blocks INTEGER NOT NULL, bytes INTEGER NOT NULL, seconds INTEGER NOT NULL
);
CREATE TABLE tenants (
    id INTEGER PRIMARY KEY,
    namespace INTEGER NOT NULL,
    salt BLOB NOT NULL,
    namespace_quota INTEGER NOT NULL,
    own_quota INTEGER NOT NULL,
    max_age INTEGER NOT NULL,
    active INTEGER NOT NULL,
    bytes INTEGER NOT NULL
);
CREATE TRIGGER run_added AFTER INSERT ON runs
    BEGIN UPDATE tenants SET bytes = bytes + new.count * new.slot WHERE id = new.tenant; END;
CREATE TRIGGER run_removed AFTER DELETE ON runs
    BEGIN UPDATE tenants SET bytes = bytes - old.count * old.slot WHERE id = old.tenant; END;
CREATE TABLE erasures (
    target INTEGER NOT NULL, salt BLOB, owner INTEGER NOT NULL, opened INTEGER NOT NULL, closed INTEGER NOT NULL
);
INSERT INTO counters VALUES ('erased', 0);
CREATE TABLE pinned_prompts (last BLOB PRIMARY KEY, scope INTEGER NOT NULL, keys BLOB NOT NULL);
"""
EVICTABLE = "leases = 0 AND holds = 0 AND pinned = 0"
_DRAM_RUNS = f"""
CREATE INDEX runs_by_rank ON runs (rank, used) WHERE {EVICTABLE};
CREATE INDEX dirty_runs ON runs (dirty, rank) WHERE dirty;
CREATE INDEX leased_runs ON runs (slot, count) WHERE leases > 0;
CREATE INDEX short_runs ON runs (high) WHERE count = 1;
CREATE INDEX long_runs ON runs (high, low) WHERE count > 1;
CREATE TABLE reservations (
    id INTEGER PRIMARY KEY,
    owner INTEGER NOT NULL,
    slot INTEGER NOT NULL,
    positions BLOB NOT NULL,
    tenant INTEGER NOT NULL,
    namespace INTEGER NOT NULL
);
CREATE TABLE released (position INTEGER PRIMARY KEY, slot INTEGER NOT NULL);
CREATE TABLE leases (
    id INTEGER NOT NULL,
    request INTEGER NOT NULL,
    owner INTEGER NOT NULL,
    since INTEGER NOT NULL,
    until INTEGER NOT NULL,
    reach INTEGER NOT NULL,
    serials TEXT NOT NULL
);
CREATE TABLE times (tick INTEGER PRIMARY KEY, second INTEGER NOT NULL);
CREATE TABLE siblings (
    slot INTEGER PRIMARY KEY,
    call INTEGER NOT NULL,
    family INTEGER NOT NULL,
    at INTEGER NOT NULL,
    scopes TEXT NOT NULL,
    bytes INTEGER NOT NULL,
    ranking TEXT NOT NULL
);
INSERT INTO counters VALUES ('cleaned', 0), ('released', 0), ('spoiled', 0), ('resized', 0);
"""
_DRAM = """
INSERT INTO counters VALUES ('clock', 0), ('lead', 0);
CREATE TABLE holes (position INTEGER PRIMARY KEY, slot INTEGER NOT NULL);
CREATE INDEX holes_by_size ON holes (slot);
CREATE TABLE marks (slot INTEGER PRIMARY KEY, tick INTEGER NOT NULL, fields BLOB NOT NULL);
CREATE INDEX marks_by_tick ON marks (tick);
"""
_DISK = "CREATE TABLE segments (id INTEGER PRIMARY KEY, size INTEGER NOT NULL);"

# The disk can hold a block twice, if one copy was written from a row of format 1. Two runs may then begin with it.
_DISK_RUNS = _RUNS.replace("UNIQUE", "UNIQUE ON CONFLICT REPLACE")
_DISK_RUNS += "ALTER TABLE segments ADD COLUMN freed INTEGER NOT NULL DEFAULT 0;\n"

SINCE_FORMAT_2 = {"dram": _RUNS + _DRAM_RUNS, "disk": _DISK_RUNS}
SCHEMAS = {"dram": _COMMON + _DRAM + SINCE_FORMAT_2["dram"], "disk": _COMMON + _DISK + SINCE_FORMAT_2["disk"]}

# The capacity is stored twice and the lower value is used, so that a flipped bit cannot raise it.
_COPIES = "name IN (:name, :name || ' again')"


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
    """Increment and return the store's tick, a counter that orders accesses and numbers writes."""
    tick = counter(txn, "tick") + 1
    if tick >= 1 << 38:
        raise Damaged("the index's clock has run out")
    return set_counter(txn, "tick", tick)


def add_scope(txn: Transaction, blocks: Blocks) -> None:
    """Record the scope of `blocks`, unless it is there already."""
    if not txn.run("SELECT 1 FROM scopes WHERE id = :id", id=blocks.scope):
        prune_scopes(txn)
        txn.run(
            "INSERT INTO scopes VALUES (:id, :size, :windowed, :description)",
            id=blocks.scope,
            size=blocks.size,
            windowed=blocks.windowed,
            description=blocks.description,
        )


def holds(txn: Transaction, scope: int) -> bool:
    return bool(txn.run("SELECT 1 FROM runs WHERE scope = :id LIMIT 1", id=scope))


def prune_scopes(txn: Transaction) -> None:
    """Delete the scopes that have no block left."""
    txn.run("DELETE FROM scopes WHERE NOT EXISTS (SELECT 1 FROM runs WHERE scope = scopes.id)")


def namespaces(txn: Transaction) -> dict[int, str]:
    """Return each scope's namespace."""
    try:
        described = txn.rows("id, description", "SELECT * FROM scopes")
        return {scope: json.loads(description)["namespace"] + "" for scope, description in described}
    except (KeyError, TypeError, ValueError):
        raise Damaged("the index holds an impossible scope") from None


def scopes_in(txn: Transaction, namespace: str) -> list[int]:
    return [scope for scope, its in namespaces(txn).items() if its == namespace]


def add_index(txn: Transaction, name: str, definition: str) -> None:
    """Make an index of `runs` that only some features need, so that the others do not pay for its upkeep."""
    txn.run(f"CREATE INDEX IF NOT EXISTS {name} ON runs {definition}")
