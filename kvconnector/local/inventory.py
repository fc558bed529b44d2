"""What an embedded store holds, found out without making a store, mending one or changing its capacity."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from kvconnector.base import defaults
from kvconnector.base.errors import ConfigError
from kvconnector.keys.identity import ModelIdentity
from kvconnector.keys.layout import Layout
from kvconnector.keys.scope import Scope
from kvconnector.local.blocks import PAGE, Clock, within
from kvconnector.local.folder import Folder
from kvconnector.local.index import tables
from kvconnector.local.index.database import Damaged, Database, Transaction
from kvconnector.settings import Settings

PATIENCE = 10.0
"""Seconds for which a command waits for an index's lock."""

_T = TypeVar("_T")
_IN_USE = "SELECT id, description FROM scopes WHERE EXISTS (SELECT 1 FROM blocks WHERE scope = scopes.id)"


def scope_id(scope: Scope) -> int:
    """Return the number by which an index knows a scope."""
    return int.from_bytes(scope.digest[:8], "little", signed=True)


def slot_bytes(scope: Scope) -> int:
    """Return the space that one of a scope's blocks takes."""
    return -(-scope.layout.block_bytes // PAGE) * PAGE


def folders(settings: Settings) -> list[Folder]:
    """Return the folder of each tier that is on, DRAM first."""
    dram = Folder(settings.dram_dir or defaults.default_dram_dir(), "dram", "KVC_DRAM_DIR")
    disk = Folder(settings.disk_dir or defaults.default_disk_dir(), "disk", "KVC_DISK_DIR")
    return [folder for folder, size in ((dram, settings.dram_size), (disk, settings.disk_size)) if size != 0]


def existing(settings: Settings) -> list[Inventory]:
    """Return each tier that is on and has a store."""
    return [found for folder in folders(settings) if (found := Inventory.of(folder))]


@dataclass(frozen=True)
class Inventory:
    """One tier's store. Each query is a short transaction of its own, so running engines never wait for long."""

    folder: Folder
    store: Path
    database: Database

    @classmethod
    def of(cls, folder: Folder) -> Inventory | None:
        """Open the folder's store, if it has one."""
        try:
            for path in (folder.root, folder.path):
                if {path.lstat().st_uid, path.stat().st_uid} != {os.geteuid()}:
                    raise ConfigError(
                        f"{str(path)!r} belongs to another user: run as that user, or set {folder.variable} "
                        "to a folder of your own"
                    )
            stores = folder._stores()
        except FileNotFoundError:
            return None
        except (NotADirectoryError, PermissionError) as error:
            raise ConfigError(
                f"{str(folder.path)!r} cannot be read ({error.strerror}): set {folder.variable} to another path"
            ) from None
        with _with_remedy(folder):
            return cls(folder, stores[0], Database(stores[0] / "index.db", within(PATIENCE))) if stores else None

    @property
    def tier(self) -> str:
        return self.folder.tier

    @contextmanager
    def reading(self) -> Iterator[Transaction]:
        with self.explaining() as remaining, self.database.reading(remaining) as txn:
            txn.run("BEGIN")  # one snapshot, or a scope that was pruned between two queries would pass for damage
            yield txn

    @contextmanager
    def explaining(self) -> Iterator[Clock]:
        """Lend a clock for one piece of work, and add the remedy to its errors."""
        with _with_remedy(self.folder):
            yield within(PATIENCE)

    def locked(self, work: Callable[[Transaction], _T]) -> _T:
        """Do `work` inside the index's write transaction."""

        def attempt(remaining: Clock) -> _T:
            with self.database.writing(remaining) as txn:
                return work(txn)

        return self.patiently(attempt)

    def patiently(self, write: Callable[[Clock], _T]) -> _T:
        """Keep trying for the write lock. An engine gives up on it early, but a command has nothing else to do."""
        with self.explaining() as remaining:
            while True:
                try:
                    return write(remaining)
                except TimeoutError:
                    if not remaining():
                        raise

    def capacity(self) -> int:
        with self.reading() as txn:
            return tables.counter(txn, "capacity")

    def holds(self, scope: Scope) -> bool:
        with self.reading() as txn:
            return tables.holds(txn, scope_id(scope))

    def scopes(self, most: int = -1) -> list[Scope]:
        """Return the scopes that have blocks here, or `most` of them."""
        with self.reading() as txn:
            return [_scope(*row) for row in txn.rows("id, description", f"{_IN_USE} LIMIT :most", most=most)]

    def counts(self) -> dict[Scope, int]:
        """Return how many blocks each scope has here."""
        counted = "SELECT scope, count(*) AS blocks FROM blocks GROUP BY scope"
        query = f"SELECT scope, description, blocks FROM ({counted}) LEFT JOIN scopes ON id = scope"
        with self.reading() as txn:
            rows = txn.rows("scope, description, blocks", query)
            return {_scope(number, description): blocks for number, description, blocks in rows}

    def continuations(self, scope: Scope, depth: int, parent: bytes | None) -> int:
        """Count the blocks that follow `parent`, which lies just before `depth`, or else those that begin a chain."""
        query = "SELECT count(*) FROM blocks WHERE scope = :id AND depth = :depth AND parent IS :parent"
        with self.reading() as txn:
            return int(txn.run(query, id=scope_id(scope), depth=depth, parent=parent))

    def present(self, keys: Sequence[bytes]) -> list[int]:
        """Return the places of those of `keys` that the index lists."""
        query = (
            f"SELECT item.value AS place FROM json_each(:places) AS item CROSS JOIN blocks ON blocks.key = {tables.KEY}"
        )
        found: list[int] = []
        for first in range(0, len(keys), 2048):
            some = keys[first : first + 2048]
            with self.reading() as txn:
                rows = txn.numbers("place", query, places=list(range(len(some))), keys=b"".join(some))
            found += (first + place for (place,) in rows)
        return found


def _scope(number: int, description: str) -> Scope:
    try:
        told = json.loads(description)
        model = ModelIdentity(told["weights"], told["config"], told["name"])
        scope = Scope(told["namespace"], model, told["version"], Layout.from_json(told["layout"]))
        if scope_id(scope) != number:
            raise ValueError("another scope's description")
    except (KeyError, TypeError, ValueError):
        raise Damaged("the index holds an impossible scope") from None
    return scope


@contextmanager
def _with_remedy(folder: Folder) -> Iterator[None]:
    where = f"the {folder.tier} tier in {str(folder.root)!r}"
    try:
        yield
    except Damaged as error:
        raise OSError(
            f"{where} cannot be used ({error}): delete {str(folder.path)!r}, which is safe beside running engines"
        ) from None
    except (BlockingIOError, TimeoutError):
        raise OSError(f"another process holds the lock of {where}: resume or end it if it is stopped") from None
