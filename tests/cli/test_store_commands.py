"""`stats`, `verify` and `clear`."""

import errno
import os
import pty
import sqlite3
import sys
import threading
from contextlib import closing, contextmanager

import pytest

import kvconnector as kvc
from kvconnector.local import staging
from kvconnector.local.disk.store import Disk
from kvconnector.local.index import queries
from kvconnector.local.maintenance import Maintenance
from tests.cli import LLAMA, NASTY, QWEN, damage, held, put
from tests.local import SLOT, check_arena, files, query
from tests.plugins.attentionstore.fixtures import sdk
from tests.support import Engine, chain, eventually, run

__all__ = ["sdk"]

INSPECTIONS = [("stats",), ("verify", "--drop"), ("doctor",), ("explain", "llama", "--token-ids", "1 " * 40)]


@contextmanager
def terminal(monkeypatch, stream, typed=""):
    """Put a real terminal in the place of `sys.stdin` or `sys.stderr`, and give its other end."""
    outer, inner = pty.openpty()
    with open(outer, "r+b", buffering=0) as other_end, open(inner, "r" if stream == "stdin" else "w") as file:
        other_end.write(typed.encode())
        with monkeypatch.context() as patch:
            patch.setattr(sys, stream, file)
            yield other_end


def test_stats_counts_by_tier_namespace_model_and_identity(cli):
    put(chain(3), dram_size="32m")
    put(chain(2), engine=Engine(dtype="float16", piece_bytes=100))
    put(chain(4), QWEN, namespace="b", disk_size=0)
    report = cli("stats", "--json").json
    assert [(tier["tier"], tier["blocks"], tier["bytes"]) for tier in report["tiers"]] == [
        ("dram", 9, 7 * SLOT + 2 * 4096),
        ("disk", 5, 3 * SLOT + 2 * 4096),
    ]
    assert report["tiers"][0]["capacity_bytes"] == 32 << 20
    assert [(row["namespace"], row["blocks"]["dram"]) for row in report["namespaces"]] == [("b", 4), ("default", 5)]
    assert [(row["model"], row["blocks"]["disk"]) for row in report["models"]] == [("qwen", 0), ("llama", 5)]
    assert sorted((row["dtype"], row["blocks"]["dram"]) for row in report["identities"][1:]) == [
        ("float16", 2),
        ("uint8", 3),
    ]


def test_inspecting_makes_no_store_and_neither_shrinks_nor_evicts_from_one(cli, store, monkeypatch, tmp_path):
    for command in INSPECTIONS:
        assert cli(*command).status == 0
    assert list(store["dram"].iterdir()) == list(tmp_path.iterdir()) == []

    def state():
        tables = ("blocks", "counters WHERE name = 'capacity'")
        return [query(folder, f"SELECT * FROM {table}") for folder in store.values() for table in tables]

    put(chain(8), dram_size=8 * SLOT)
    before = state()
    monkeypatch.setenv("KVC_DRAM_SIZE", "16k")
    monkeypatch.setenv("KVC_DISK_SIZE", "16k")
    for command in INSPECTIONS:
        assert cli(*command).status == 0
    assert state() == before


def test_names_stay_text(cli, store):
    put(chain(2), kvc.ModelIdentity("weights", name=NASTY), namespace=NASTY, disk_size=0)
    damage(store, "dram", 1)
    put(chain(1))
    for command in (["stats"], ["verify"], ["explain", NASTY], ["explain", "other"]):
        shown = cli(*command).out
        assert "[bold]x'; DROP TABLE blocks; --%\\x1b[2J:smile:\\u202e" in shown
        assert shown.replace("\n", "").isprintable()
    assert cli("stats", "--json").json["models"][0]["model"] == NASTY
    assert cli("clear", "--namespace", "%", "--yes").fails_with("nothing is stored for the namespace '%'")
    assert cli("clear", "--namespace", NASTY, "--model", NASTY, "--yes", "--json").json["removed_blocks"]["dram"] == 2
    assert held(chain(1)) == 1


@pytest.mark.parametrize("command", [*INSPECTIONS, ("clear", "--yes")], ids=lambda command: command[0])
def test_a_damaged_or_newer_store_is_named_and_left_alone(cli, store, command):
    put(chain(2))
    (index,) = files(store["disk"], "index.db")
    for path in files(store["disk"], "index.db-*"):
        path.unlink()
    index.unlink()
    index.write_bytes(b"rubbish" * 1000)
    assert cli(*command).fails_with("disk tier", "delete", str(store["disk"]))
    assert index.read_bytes() == b"rubbish" * 1000
    (store["dram"] / "dram/v99-0").mkdir()
    assert cli(*command).fails_with("format 99", "upgrade")


@pytest.mark.parametrize("tier", ["dram", "disk"])
def test_verify_finds_a_flipped_bit_and_drops_only_that_block(cli, store, tier, monkeypatch):
    monkeypatch.setattr(staging, "BATCH_BYTES", 3 * SLOT)  # several batches
    monkeypatch.setattr(staging, "_spare", [])
    put(chain(10))
    assert "Every block is intact" in cli("verify").out
    damage(store, tier, 7)
    found = cli("verify", "--json")
    assert found.fails_with("1 bad block,", "--drop")
    assert [(row["blocks"], row["bad_blocks"]) for row in found.json["tiers"]] == [
        (10, int(name == tier)) for name in ("dram", "disk")
    ]
    assert [(row["tier"], row["model"]) for row in found.json["damaged"]] == [(tier, "llama")]
    dropped = cli("verify", "--drop", "--json")
    assert (dropped.status, dropped.json["dropped_blocks"]) == (0, 1)
    assert sorted(query(store[tier], "SELECT depth FROM blocks")) == [(depth,) for depth in range(10) if depth != 7]
    assert cli("verify").status == 0
    check_arena(store["dram"])


def test_verify_counts_the_blocks_of_a_cut_file_and_of_a_bad_sector(cli, store, monkeypatch):
    put(chain(4), dram_size=0)
    ((last,),) = query(store["disk"], "SELECT max(position) FROM blocks")
    os.truncate(files(store["disk"], "segment-*")[-1], last % (1 << 36) + 1)
    read = Disk.read

    def read_all_but_one(disk, entries, staged):
        if last - SLOT in entries.positions:
            raise OSError(errno.EIO, "Input/output error")
        return read(disk, entries, staged)

    assert cli("verify").fails_with("1 bad block,")
    monkeypatch.setattr(Disk, "read", read_all_but_one)
    assert cli("verify").fails_with("2 bad blocks")


def test_a_block_replaced_while_verify_reads_it_is_neither_bad_nor_dropped(cli, monkeypatch):
    monkeypatch.setenv("KVC_DISK_SIZE", "0")
    put(chain(4), dram_size=4 * SLOT)
    intact = Maintenance._intact

    def replace_first(*arguments):
        with (engine := Engine()).connect(LLAMA) as connector:
            connector.clear()
            engine.save(connector, chain(4, name=1))
        good = intact(*arguments)
        assert not good.any()
        return good

    monkeypatch.setattr(Maintenance, "_intact", replace_first)
    assert cli("verify", "--drop", "--json").json["damaged"] == []
    assert held(chain(4, name=1)) == 4


def test_a_segment_whose_eviction_is_not_committed_yet_is_not_bad(cli, store, monkeypatch):
    put(chain(4), dram_size=0)
    with closing(sqlite3.connect(files(store["disk"], "index.db")[0], isolation_level=None)) as evicting:
        evicting.executescript("BEGIN IMMEDIATE; DELETE FROM runs;")
        for segment in files(store["disk"], "segment-*"):
            segment.unlink()
        with monkeypatch.context() as patch:
            patch.setattr(queries, "LOCK_WAIT_SECONDS", 0.05)
            assert cli("verify").fails_with("holds the lock", "resume or end it")
            assert cli("doctor").fails_with("holds the lock")
        evicting.execute("COMMIT")
    assert cli("verify").status == 0


def test_verify_and_clear_beside_an_engine_that_keeps_evicting(cli, store):
    done, turned = threading.Event(), threading.Semaphore(0)
    engine, wrong = Engine(), []

    def serve(connector):
        name = 0
        while not done.is_set():
            try:
                engine.save(connector, chain(8, name := name + 1))
                engine.load(connector, chain(8, max(1, name - 3)))
            except AssertionError as error:
                wrong.append(error)
            turned.release()

    with engine.connect(LLAMA, dram_size=16 * SLOT, disk_size=64 * SLOT, timeout=60) as connector:
        (thread := threading.Thread(target=serve, args=(connector,))).start()
        try:
            for round in range(12):
                turned.acquire()
                outcome = cli("verify") if round % 4 < 3 else cli("clear", "--yes")
                assert outcome.status == 0, outcome
        finally:
            done.set()
            thread.join()
        assert engine.save(connector, chain(8)).blocks == engine.load(connector, chain(8)).blocks == 8
    assert not wrong
    check_arena(store["dram"])


def test_a_block_on_its_way_to_the_disk_does_not_outlive_clear(cli, store, monkeypatch):
    reached, cleared, append = threading.Event(), threading.Event(), Disk.append

    def append_late(*arguments, **options):
        reached.set()
        cleared.wait()
        return append(*arguments, **options)

    with (engine := Engine()).connect(LLAMA) as connector:
        monkeypatch.setattr(Disk, "append", append_late)
        try:
            engine.save(connector, chain(3))
            reached.wait()
            assert cli("clear", "--yes").status == 0
        finally:
            cleared.set()
    assert query(store["disk"], "SELECT * FROM blocks") == []


def test_clear_takes_prefetched_blocks_too_and_their_room_is_used_again(cli, store, monkeypatch):
    monkeypatch.setenv("KVC_DISK_SIZE", "0")
    with (engine := Engine()).connect(LLAMA, dram_size=16 * SLOT, eviction="lru") as connector:
        engine.save(connector, chain(2))
        hint = connector.prefetch(chain(2))
        eventually(lambda: query(store["dram"], "SELECT 1 FROM blocks WHERE leases"))
        assert cli("clear", "--yes", "--json").json["removed_blocks"] == {"dram": 2}
        assert engine.save(connector, chain(16, name=1)).blocks == 16
        hint.withdraw()
    assert held(chain(16, name=1)) == 16
    check_arena(store["dram"])


def test_clear_takes_one_model_or_identity_or_namespace_and_nothing_else(cli, store):
    for model, namespace in [(LLAMA, "default"), (QWEN, "default"), (LLAMA, "b")]:
        put(chain(3), model, namespace=namespace)
    put(chain(2), QWEN, Engine(dtype="float16"))

    def left():
        return sorted(
            (row["namespace"], row["model"], row["dtype"]) for row in cli("stats", "--json").json["identities"]
        )

    assert cli("clear", "--model", "llama", "--yes", "--json").json["removed_blocks"] == {"dram": 3, "disk": 3}
    assert left() == [("b", "llama", "uint8"), ("default", "qwen", "float16"), ("default", "qwen", "uint8")]
    (half,) = (row["id"] for row in cli("stats", "--json").json["identities"] if row["dtype"] == "float16")
    assert "2 blocks from dram and 2 blocks from disk" in cli("clear", "--model", half, "--yes").out
    assert cli("clear", "--namespace", "b", "--yes").status == 0
    assert left() == [("default", "qwen", "uint8")]
    assert len(query(store["disk"], "SELECT * FROM scopes")) == 1
    assert (held(chain(3)), held(chain(3), QWEN)) == (0, 3)


@pytest.mark.parametrize("flag", ["--namespace", "--model"])
def test_clear_fails_for_a_name_that_is_not_stored_unless_nothing_is(cli, monkeypatch, flag):
    assert cli("clear", flag, "typo", "--yes").status == 0
    put(chain(3), namespace="a")
    assert cli("clear", flag, "typo", "--yes").fails_with("nothing is stored", "'typo'", "kvconnector stats")
    monkeypatch.setenv("KVC_NAMESPACE", "typo")
    assert cli("clear", "--yes").status == 0
    assert held(chain(3), namespace="a") == 3
    assert [cli("clear", "--namespace", "a", "--yes").status for _ in range(2)] == [0, 0]


def test_clear_asks_first_and_refuses_where_it_cannot(cli, monkeypatch):
    put(chain(3))
    assert cli("clear").fails_with("no terminal", "--yes")
    assert cli("clear", "--namespace", "", "--yes").fails_with("--namespace is empty")
    assert cli("clear", "--model", " ", "--yes").fails_with("--model is empty")
    assert cli("clear", "--model", "lama", "--yes").fails_with("'lama'", "kvconnector stats")
    for answer in ("\n", "no\n", "\x04"):
        with terminal(monkeypatch, "stdin", answer):
            refused = cli("clear")
        assert refused.status == 1
        assert "Clear the namespace 'default' (96.0 KiB on this machine)?" in refused.err
    assert held(chain(3)) == 3
    with terminal(monkeypatch, "stdin", "Y\n"):
        assert cli("clear", "--json").json["removed_blocks"] == {"dram": 3, "disk": 3}
    assert held(chain(3)) == 0


def test_progress_goes_to_a_terminal_and_nowhere_else(cli, monkeypatch):
    put(chain(3))
    assert cli("verify").err == ""
    monkeypatch.setenv("TERM", "xterm")
    with terminal(monkeypatch, "stderr") as screen:
        assert cli("verify", "--json").json["damaged"] == []
        shown = b""
        while b"100%" not in shown:
            shown += screen.read(4096)
    assert b"Verifying" in shown


def test_commands_say_what_a_remote_backend_cannot_answer(cli, sdk, monkeypatch):
    for command in ("stats", "verify"):
        assert cli(command).fails_with("attentionstore cannot answer", "SDK has no known call that lists")
    monkeypatch.setenv("KVC_BACKEND", "local,attentionstore")
    put(chain(3))
    for command in ("stats", "verify"):
        assert "This does not cover attentionstore: its blocks cannot be counted or verified" in cli(command).out
        assert cli(command, "--json").json["not_covered"] == ["attentionstore"]
    (identity,) = cli("stats", "--json").json["identities"]
    assert (identity["backends"], identity["blocks"]) == (["local", "attentionstore"], {"dram": 3, "disk": 3})
    assert cli("clear", "--model", "llama", "--yes").fails_with("cannot find one model's blocks")
    cleared = cli("clear", "--yes", "--json")
    assert cleared.fails_with("attentionstore backend did not clear")
    assert cleared.json["removed_blocks"] == {"dram": 3, "disk": 3}


def test_clear_reaches_a_backend_that_can_clear_without_resizing_the_store_beneath_it(cli, store, monkeypatch):
    monkeypatch.setenv("KVC_BACKEND", "attentionstore")
    monkeypatch.setenv("AS_DRIVER", "embedded")
    put(chain(3), namespace="a", dram_size="32m")
    put(chain(3), namespace="b")
    monkeypatch.setenv("KVC_DRAM_SIZE", "16k")
    assert cli("clear", "--namespace", "a", "--yes", "--json").json["removed_blocks"] == {"attentionstore": None}
    assert query(store["dram"], "SELECT value FROM counters WHERE name = 'capacity'") == [(32 << 20,)]
    assert [held(chain(3), namespace=namespace, dram_size="32m") for namespace in "ab"] == [0, 3]


def test_commands_import_no_torch_and_verify_holds_no_more_than_a_batch():
    put(chain(48), engine=Engine(48, piece_bytes=1 << 19), disk_size=0)
    code = """
        import re
        from kvconnector.cli import app

        def peak():
            return int(re.search(r"VmHWM:\\s*([0-9]+)", open("/proc/self/status").read())[1])

        for command in ("--help", "stats"):
            app([command], standalone_mode=False)
        before = peak()
        app(["verify"], standalone_mode=False)
        grown = peak() - before
        app(["doctor"], standalone_mode=False)
        print(grown, "torch" in sys.modules)
    """
    grown, torch = run(code).split()[-2:]
    assert int(grown) < 32 << 10  # KiB, for a store of 96 MiB
    assert torch == "False"


def test_the_embedded_driver_gives_no_false_near_miss_and_reports_all_that_it_drops(cli, store, monkeypatch, caplog):
    put(chain(9), namespace="other", disk_size=0)
    damage(store, "dram", 8)
    monkeypatch.setenv("KVC_BACKEND", "attentionstore")
    monkeypatch.setenv("AS_DRIVER", "embedded")
    put(chain(3))
    assert held(chain(3)) == 3 and "near miss" not in caplog.text
    assert cli("verify").status == 0
    assert cli("verify", "--drop", "--json").json["dropped_blocks"] == 1
