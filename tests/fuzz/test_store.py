"""Whatever the embedded store's files hold, a connector gives right bytes or misses, keeps its caps, and recovers."""

import re
import resource
import shutil
import sqlite3
import threading
from contextlib import closing, suppress

import pytest

from kvconnector.local import writeback
from kvconnector.telemetry import logs
from tests.fuzz import given, mutate, rounds
from tests.local import SLOT, files
from tests.support import Engine, chain

CAPS = {"dram_size": 24 * SLOT, "disk_size": 4 << 20, "timeout": 100}
ODD_VALUES = [-1, 0, 1, 4095, 1 << 31, 1 << 36, 1 << 59, (1 << 63) - 1, -(1 << 63), 0.5, 1e999, None, "", "{}", b"\xff"]


@pytest.fixture
def survives(store, tmp_path, monkeypatch, caplog):
    """Gives a function that restores a store of both tiers, has it harmed, and puts it to work."""
    engine, uncaught, limits = Engine(), [], resource.getrlimit(resource.RLIMIT_FSIZE)
    with monkeypatch.context() as patch:
        patch.setattr(writeback, "start_thread", lambda *_: True)  # so that every run starts from the same rows
        with engine.connect(**CAPS) as connector:
            for name in range(6):
                engine.save(connector, chain(8, name))
    pristine = {tier: shutil.copytree(folder, tmp_path / f"pristine-{tier}") for tier, folder in store.items()}
    monkeypatch.setattr(threading, "excepthook", uncaught.append)
    monkeypatch.setattr(logs, "_QUIET_SECONDS", 0)

    def recovers(connector, name):
        return engine.save(connector, chain(8, name)).blocks == engine.load(connector, chain(8, name)).blocks == 8

    def survives(harm, chooser, while_open):
        for tier, folder in store.items():
            shutil.rmtree(folder)
            shutil.copytree(pristine[tier], folder)
        uncaught.clear()
        done = [] if while_open else [harm(chooser, store)]
        with given(done):
            with engine.connect(**CAPS) as connector:
                done += [harm(chooser, store)] if while_open else []
                connector.prefetch(chain(8, 1))
                for name in (5, 0, 3):
                    engine.load(connector, chain(8, name))
                engine.save(connector, chain(40, 7))
                assert any(recovers(connector, name) for name in range(8, 12))
                connector.clear()
            assert sum(path.stat().st_size for path in files(store["dram"], "arena")) <= CAPS["dram_size"]
            assert sum(path.stat().st_size for path in files(store["disk"])) <= CAPS["disk_size"]
            assert not uncaught, f"unforeseen error on a thread: {uncaught[0].exc_value!r}"
            unforeseen = re.findall(r"failed: (\w+Error: .*)", caplog.text)  # only the last boundary caught these
            assert not unforeseen, f"unforeseen error: {unforeseen[0]}"

    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, limits[1]))  # a reader that believes a size fills no machine
    yield survives
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def harm_bytes(chooser, store):
    path = chooser.choice(
        files(chooser.choice(list(store.values())), chooser.choice(("index.db", "index.db", "[as]*")))
    )
    content = path.read_bytes()
    in_use = [at for at, byte in enumerate(content) if byte] if path.name == "index.db" else ()
    path.write_bytes(mutate(chooser, content, hot=in_use))
    return path, chooser.random()


def similar(chooser, value):
    if isinstance(value, int):
        return value ^ 1 << chooser.randrange(chooser.choice((16, 63)))
    if isinstance(value, str):
        return mutate(chooser, value.encode()).decode(errors="replace")
    return value and mutate(chooser, value)


def harm_rows(chooser, store):
    """Leave a file that SQLite finds sound, so that only our own checks stand in the way."""
    (path,) = files(chooser.choice(list(store.values())), "index.db")
    with closing(sqlite3.connect(path, timeout=100, isolation_level=None)) as index:
        tables = [name for (name,) in index.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        while True:
            rows = index.execute(f"SELECT * FROM {(table := chooser.choice(tables))}")
            columns, rows = [column[0] for column in rows.description], rows.fetchall()
            row, column = chooser.choice(rows or [[4096] * len(columns)]), chooser.randrange(len(columns))
            near = similar(chooser, row[column])
            value, where = chooser.choice((near, chooser.choice(ODD_VALUES))), f'WHERE "{columns[0]}" = ?'
            update = f'UPDATE {table} SET "{columns[column]}" = ? {where}', (value, row[0])
            changed = [*row[:column], value, *row[column + 1 :]]
            insert = f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", changed
            statement = chooser.choice((update, update, update, insert, (f"DELETE FROM {table} {where}", row[:1])))
            with suppress(sqlite3.IntegrityError):
                if index.execute(*statement).rowcount:
                    return path, statement


def harm_columns(chooser, store):
    """One changed row is seldom one that a call reads, so give whole columns a value of another type."""
    (path,) = files(chooser.choice(list(store.values())), "index.db")
    with closing(sqlite3.connect(path, timeout=100, isolation_level=None)) as index:
        listed = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'"
        columns, done = index.execute(listed).fetchall(), []
        while len(done) < 2:
            (table, column), value = chooser.choice(columns), chooser.choice(("", "{}", 0.5, b"\xff"))
            with suppress(sqlite3.IntegrityError):
                if index.execute(f'UPDATE {table} SET "{column}" = ?', (value,)).rowcount:
                    done.append((table, column, value))
    return path, done


@pytest.mark.parametrize("harm", [harm_bytes, harm_rows, harm_columns])
def test_any_damage_costs_at_most_a_recompute(store, survives, harm):
    for chooser in rounds(20):
        # Closing a file would drop this process's SQLite locks on it, so bytes are harmed only between runs.
        survives(harm, chooser, while_open=harm is not harm_bytes and chooser.random() < 0.5)
