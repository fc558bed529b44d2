"""Queries a tier's index from outside an engine, and turns its errors into messages with a remedy."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from kvconnector.backend import BlockCount, Scope
from kvconnector.base.errors import ConfigError
from kvconnector.base.pages import whole_pages
from kvconnector.keys import salts
from kvconnector.local.blocks import Clock, scope_id, within
from kvconnector.local.folder import Folder, is_current
from kvconnector.local.index import lock_holder, tables, upgrade
from kvconnector.local.index.database import Damaged, Database, Transaction

LOCK_WAIT_SECONDS = 10.0
"""Seconds for which a command waits for an index's lock."""

_T = TypeVar("_T")
_IN_USE = "SELECT id, description FROM scopes WHERE EXISTS (SELECT 1 FROM runs WHERE scope = scopes.id)"


@dataclass(frozen=True)
class IndexQueries:
    """Reads one tier's index. Each query is its own short transaction, so running engines never wait for long."""

    folder: Folder
    store: Path
    database: Database

    @classmethod
    def of(cls, folder: Folder, *, to_change: bool = False) -> IndexQueries | None:
        """Open the store in `folder`, or return None if there is none.

        A store of an older format is left as it is, for the engines that use it, unless this is `to_change` it.

        Raises `ConfigError` if the folder is unreadable or another user's, and `OSError` if the index is unusable.
        """
        try:
            stores = folder.existing_stores()
        except FileNotFoundError:
            if not folder.is_displaced:
                return None
            raise ConfigError(
                f"{folder.label} belongs to another user: run as that user or as root, "
                f"or set {folder.variable} to a folder of your own"
            ) from None
        except (NotADirectoryError, PermissionError) as error:
            if not folder.is_chosen:
                return None  # an engine goes without this tier
            raise ConfigError(
                f"{str(folder.path)!r} cannot be read ({error.strerror}): run as its user or as root, "
                f"or set {folder.variable} to another path"
            ) from None
        if not stores:
            return None
        with _with_remedy(folder, stores[0]):
            remaining = within(LOCK_WAIT_SECONDS)
            if not (store := folder.as_current(remaining) if to_change else stores[0]):
                return None
            if not is_current(store):
                return cls(folder, store, Database(store / "index.db", remaining, upgrade.read_as_runs))
            upgrade.convert(database := Database(store / "index.db", remaining), store, remaining)
            return cls(folder, store, database)

    @property
    def tier(self) -> str:
        return self.folder.tier

    @contextmanager
    def reading(self) -> Iterator[Transaction]:
        with self.with_remedy() as remaining, self.database.reading(remaining) as txn:
            txn.run("BEGIN")  # one snapshot, or a scope deleted between two queries would look like damage
            yield txn

    @contextmanager
    def with_remedy(self) -> Iterator[Clock]:
        """Yield the clock for one piece of work. A damaged or locked index raises an `OSError` that has a remedy."""
        with _with_remedy(self.folder, self.store):
            yield within(LOCK_WAIT_SECONDS)

    def locked(self, work: Callable[[Transaction], _T]) -> _T:
        """Call `work` inside a write transaction, and return its result."""

        def attempt(remaining: Clock) -> _T:
            with self.database.writing(remaining) as txn:
                return work(txn)

        return self.retry_on_timeout(attempt)

    def retry_on_timeout(self, write: Callable[[Clock], _T]) -> _T:
        """Call `write` until it gets the write lock or `LOCK_WAIT_SECONDS` have passed, and return its result.

        `Database.writing` gives up early for the sake of engines, but a command can afford to wait.
        """
        with self.with_remedy() as remaining:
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
            return tables.holds(txn, scope_id(scope.digest))

    def scopes(self, limit: int | None) -> list[Scope]:
        """Return the scopes that have blocks here, or `limit` of them."""
        with self.reading() as txn:
            rows = txn.rows("id, description", f"{_IN_USE} LIMIT :most", most=-1 if limit is None else limit)
            return [_scope(*row) for row in rows]

    def counts(self) -> list[BlockCount]:
        """Return how many blocks each scope has here for each salt."""
        counted = "SELECT scope, tenant, sum(count) AS blocks, total(count * pinned) AS pins FROM runs GROUP BY 1, 2"
        query = f"SELECT * FROM ({counted}) LEFT JOIN tenants ON tenants.id = tenant"
        with self.reading() as txn:
            rows = txn.rows("scope, hex(salt), salt IS NULL, blocks, pins", query)
            scopes = {row[0]: _scope(*row) for row in txn.rows("id, description", _IN_USE)}
            if any(row[0] not in scopes for row in rows):
                raise Damaged("the index holds an impossible scope")
        counts = []
        for number, salt, is_unknown, blocks, pins in rows:
            slot, digest = whole_pages(scopes[number].layout.block_bytes), bytes.fromhex(salt)
            digest = salts.UNKNOWN if is_unknown else digest
            counts.append(
                BlockCount(scopes[number], blocks, blocks * slot, _salt_digest=digest, _pinned_bytes=int(pins) * slot)
            )
        return counts

    def has_successor(self, scope: Scope, depth: int, parent: bytes | None, oldest: int) -> bool:
        query = (
            "SELECT 1 FROM runs WHERE scope = :id AND born >= :oldest AND depth <= :depth AND :depth < depth + count "
            "AND :parent IS "
            "CASE WHEN depth = :depth THEN parent ELSE substr(keys, -32 * (depth + count - :depth + 1), 32) END LIMIT 1"
        )
        with self.reading() as txn:
            return bool(txn.run(query, id=scope_id(scope.digest), depth=depth, parent=parent, oldest=oldest))


def _scope(number: int, description: str) -> Scope:
    try:
        scope = Scope.from_description(description)
        if scope_id(scope.digest) != number:
            raise ValueError("another scope's description")
    except ValueError:
        raise Damaged("the index holds an impossible scope") from None
    return scope


@contextmanager
def _with_remedy(folder: Folder, store: Path) -> Iterator[None]:
    where = folder.label
    try:
        yield
    except Damaged as error:
        raise OSError(
            f"{where} cannot be used ({error}): delete {str(folder.path)!r}, which is safe beside running engines"
        ) from None
    except (BlockingIOError, TimeoutError):
        holder = lock_holder.name(f"{store}/index.db-shm")
        raise OSError(f"{holder} holds the lock of {where}: resume or end it if it is stopped") from None
