"""After `clear`, the blocks' bytes are in none of our files, and stay out of them."""

import io
import signal
import sys
import threading

import pytest

import kvconnector as kvc
from kvconnector.local.disk.store import Disk
from kvconnector.testing import faults
from tests.cli import LLAMA, QWEN, held, put
from tests.local import SLOT, check_arena
from tests.support import Engine, chain, eventually, spawn
from tests.tenants import KEYS, allocated, by_tenant, content_of, digest, traces

ALICE, BOB = chain(12, salt="alice"), chain(12, salt="bob")
WAYS = {"salt": ["--salt", "alice"], "model": ["--model", "llama"], "namespace": []}


def save_interleaved(way):
    """Give Alice and Bob neighbouring slots. Returns the arguments with which Bob's blocks are found."""
    bobs = {"model": QWEN if way == "model" else LLAMA, "namespace": "b" if way == "namespace" else "default"}
    with (engine := Engine()).connect(LLAMA) as ours, engine.connect(**bobs) as theirs:
        for end in range(2, 13, 2):
            engine.save(ours, ALICE.head(end), end - 2)
            engine.save(theirs, BOB.head(end), end - 2)
    return bobs


@pytest.mark.parametrize("way", WAYS)
def test_erased_blocks_leave_no_bytes_and_give_their_room_back(cli, store, way):
    bobs = save_interleaved(way)
    assert [traces(content_of(folder), ALICE) for folder in store.values()] == [12, 12]
    assert cli("clear", *WAYS[way], "--yes", "--json").json["removed_blocks"] == {"dram": 12, "disk": 12}
    assert traces(content_of(*store.values()), ALICE) == 0
    assert allocated(store["dram"], "arena") == 12 * SLOT
    assert allocated(store["disk"], "segment-*") < 14 * SLOT
    assert [held(BOB, **bobs, **{size: 0}) for size in ("disk_size", "dram_size")] == [12, 12]
    put(ALICE)
    assert (held(ALICE), cli("verify").status) == (12, 0)
    check_arena(store["dram"])


def test_the_connectors_own_clear_erases_too(store):
    with (engine := Engine()).connect() as connector:
        engine.save(connector, ALICE)
        eventually(lambda: traces(content_of(store["disk"]), ALICE))
        assert connector.clear()
    assert (traces(content_of(*store.values()), ALICE), allocated(store["dram"], "arena")) == (0, 0)


def test_what_eviction_left_of_a_tenant_is_erased_too(cli, store, monkeypatch):
    """Smaller blocks took the slots, and did not fill them."""
    monkeypatch.setenv("KVC_DRAM_SIZE", str(12 * SLOT))
    monkeypatch.setenv("KVC_DISK_SIZE", "0")
    put(ALICE, eviction="lru")
    small = Engine(pieces=1, piece_bytes=100)
    put(chain(20, salt="bob"), engine=small, eviction="lru")
    assert traces(content_of(store["dram"]), ALICE) > held(ALICE)
    assert cli("clear", "--salt", "alice", "--yes").status == 0
    assert traces(content_of(store["dram"]), ALICE) == 0
    with small.connect(LLAMA) as connector:
        assert small.load(connector, chain(20, salt="bob")).blocks == 20


def test_a_salt_is_erased_under_every_key_even_by_someone_who_has_none(cli, store, use_keys):
    for key in KEYS[:2]:
        use_keys(key)
        put(ALICE, dram_size=0)
    use_keys()
    assert cli("clear", "--salt", "alice", "--yes", "--json").json["removed_blocks"]["disk"] == 24
    assert allocated(store["disk"], "segment-*") == 0


KILLED = """
import signal
from kvconnector import cli
from kvconnector.local import wiping
from kvconnector.local.index import database
steps = [int(sys.argv.pop(1))]
def counted(function):
    def call(*arguments, **options):
        steps[0] -= 1
        if not steps[0]:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments, **options)
    return call
wiping.punch, database.Database.writing = counted(wiping.punch), counted(database.Database.writing)
cli.main()
"""


@pytest.mark.parametrize("way", ["salt", "namespace"])
def test_a_clear_that_is_killed_at_any_step_is_finished_by_the_next(cli, store, way):
    arguments, left = ["clear", *WAYS[way], "--namespace", "default", "--yes"], []
    for step in range(2, 200, 4):
        bobs = save_interleaved(way)
        with spawn(KILLED, step, *arguments) as process:
            if (status := process.wait()) == 0:
                break
        assert status == -signal.SIGKILL
        left.append((held(ALICE), traces(content_of(*store.values()), ALICE)))
        assert cli(*arguments).status == 0
        assert (traces(content_of(*store.values()), ALICE), held(BOB, **bobs)) == (0, 12)
        check_arena(store["dram"])
    assert status == 0 and (0, 12) in left, "no kill came between the removal and the scrubbing"


def test_a_clear_that_was_killed_does_not_keep_the_tenant_out():
    put(ALICE)
    with spawn(KILLED, 4, "clear", "--salt", "alice", "--yes") as process:
        assert process.wait() == -signal.SIGKILL
    put(chain(5, 1, salt="alice"))
    assert [held(chain(5, 1, salt="alice"), **{size: 0}) for size in ("disk_size", "dram_size")] == [5, 5]


def test_what_a_killed_writer_had_copied_is_erased(cli, store):
    writer = """
    from kvconnector.local.dram.store import Dram
    with (engine := Engine()).connect() as connector:
        Dram._publish = lambda *_: os.kill(os.getpid(), 9)
        engine.save(connector, chain(12, salt="alice"))
    """
    with spawn(writer) as process:
        assert process.wait() == -signal.SIGKILL
    assert traces(content_of(store["dram"]), ALICE) == 12
    assert cli("clear", "--salt", "alice", "--yes").status == 0
    assert traces(content_of(*store.values()), ALICE) == 0


def test_a_write_back_that_has_read_the_blocks_does_not_bring_them_back(cli, store, monkeypatch):
    reached, released, append = threading.Event(), threading.Event(), Disk.append

    def append_late(*arguments, **options):
        reached.set()
        released.wait(120)
        return append(*arguments, **options)

    with (engine := Engine()).connect() as connector:
        monkeypatch.setattr(Disk, "append", append_late)
        engine.save(connector, ALICE)
        engine.save(connector, BOB)
        assert reached.wait(120)
        status = cli("clear", "--salt", "alice", "--yes").status
        released.set()
    assert (status, traces(content_of(*store.values()), ALICE), traces(content_of(store["disk"]), BOB)) == (0, 0, 12)


@pytest.mark.parametrize("way", ["salt", "namespace"])
def test_a_write_behind_that_is_on_its_way_does_not_bring_the_blocks_back(cli, far, monkeypatch, way):
    monkeypatch.setenv("KVC_BACKEND", "local,packs")
    reached, released = threading.Event(), threading.Event()
    with (engine := Engine()).connect(LLAMA) as connector:
        far.before = lambda verb, name: verb == "put" and name.split("/")[1].endswith("-16384") and hold()

        def hold():
            reached.set()
            released.wait(120)

        engine.save(connector, ALICE)
        assert reached.wait(120)
        status = cli("clear", *WAYS[way], "--yes").status
        released.set()
    assert (status, traces(b"".join(far.objects.values()), ALICE), held(ALICE)) == (0, 0, 0)


def test_another_tenants_save_in_flight_is_stored_whole(cli, monkeypatch):
    monkeypatch.setattr("kvconnector.local.dram.scrubbing._WRITER_SECONDS", 0)
    put(ALICE)
    with (engine := Engine()).connect(LLAMA) as connector:
        with faults.injected(connector._session._tiers[0].unguarded(), "save", hang := faults.Hang("save")):
            saving = connector.save_async(BOB, engine.compute(BOB))
            hang.wait_until_reached()
            status = cli("clear", "--salt", "alice", "--yes").status
            hang.release()
            assert (status, saving.result().blocks) == (0, 12)
        assert engine.load(connector, BOB).by_tier == {"dram": 12}


@pytest.mark.parametrize("salt", ["-x", "%", " padded ", "sn\N{SNOWMAN}w", "'; DROP TABLE runs; --", "none", "?"])
def test_any_text_is_a_salt_and_may_come_from_standard_input(cli, monkeypatch, salt):
    for prefix in (chain(2, salt=salt), BOB, chain(3)):
        put(prefix)
    assert by_tenant(cli, "dram")["default", digest(salt)] == 2
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"{salt}\r\n".encode())))
    assert cli("clear", "--salt", "-", "--yes", "--json").json["salt_digest"] == digest(salt)
    assert by_tenant(cli, "disk") == {("default", digest("bob")): 12, ("default", "none"): 3}


def test_an_empty_salt_erases_nothing(cli):
    put(chain(3))
    assert cli("clear", "--salt", "", "--yes").fails_with("--salt is empty")
    assert (cli("clear", "--salt", "nobody", "--yes").status, held(chain(3))) == (0, 3)


def test_a_likely_mistake_is_not_reported_as_an_erasure(cli, monkeypatch):
    put(ALICE)
    for flag in ("--namespace", "--model"):
        assert cli("clear", "--salt", "alice", flag, "typo", "--yes").fails_with("nothing is stored", "typo")
    assert cli("clear", "--salt", digest("alice"), "--yes").fails_with("the salt itself")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"alice\nbob\n")))
    assert cli("clear", "--salt", "-", "--yes").fails_with("one salt at a time")
    assert held(ALICE) == 12


def test_blocks_whose_salt_is_hidden_in_their_hashes_are_reported(cli):
    named = kvc.Prefix.from_hashes(["c"], 16, tenant="alice")
    for prefix in (kvc.Prefix.from_hashes(["a", "b"], 16), named):
        put(prefix)
    assert cli("clear", "--salt", "alice", "--yes").fails_with("dram still has 2 blocks", "disk still has 2 blocks")
    assert held(named) == 0
