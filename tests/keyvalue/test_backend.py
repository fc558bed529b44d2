"""KeyValueBackend over a dictionary that faults can be put into."""

import mmap
import re
import threading

import google_crc32c
import numpy as np
import pytest

import kvconnector as kvc
from kvconnector.backend import Status
from kvconnector.backend.request import Request
from kvconnector.dispatch import guarded_backend
from kvconnector.keyvalue import KeyValueBackend, objects, staging
from kvconnector.keyvalue.leases import Leases
from tests.support import Engine, chain, eventually, metric
from tests.without_catalog import without_catalog

__all__ = ["without_catalog"]

BATCH = 4


class Overwriting(KeyValueBackend):
    """A store that cannot delete."""

    def exists(self, names, seconds):
        self.calls.append(("exists", len(names)))
        return [name in self.values for name in names]

    def get(self, names, buffers, seconds):
        self.calls.append(("get", len(names)))
        for name, buffer in zip(names, buffers, strict=True):
            if name not in self.values:
                yield Status.MISS
            elif len(self.values[name]) != len(buffer):
                yield Status.CORRUPT
            else:
                buffer[:] = self.values[name]
                yield Status.OK

    def put(self, names, buffers, seconds):
        self.calls.append(("put", len(names)))
        self.values.update(zip(names, map(bytearray, buffers), strict=True))
        return [Status.OK] * len(names)


class FirstWriteWins(Overwriting):
    def put(self, names, buffers, seconds):
        self.calls.append(("put", len(names)))
        for name, buffer in zip(names, buffers, strict=True):
            self.values.setdefault(name, bytearray(buffer))
        return [Status.OK] * len(names)

    def delete(self, names, seconds):
        for name in names:
            self.values.pop(name, None)


@pytest.fixture
def backend(request, monkeypatch):
    """The class that `connect` opens. Its instances share only `values`, as processes share a store."""
    chosen = type("Chosen", (getattr(request, "param", FirstWriteWins),), {"values": {}, "calls": []})
    monkeypatch.setattr(guarded_backend, "backend_class", lambda name: chosen)
    monkeypatch.setattr(staging, "BATCH_OBJECTS", BATCH)
    return chosen


@pytest.fixture
def engine():
    return Engine()


@pytest.fixture
def connector(backend, engine):
    with engine.connect(timeout=60) as connector:
        backend.values.clear()
        backend.calls.clear()
        yield connector


def asked(backend, verb):
    return sum(count for name, count in backend.calls if name == verb)


@pytest.mark.parametrize("blocks", [1, BATCH, BATCH + 1, 5 * BATCH - 1])
def test_saved_blocks_come_back(backend, engine, connector, blocks):
    assert engine.save(connector, chain(blocks)).blocks == blocks
    assert connector.lookup(chain(blocks + 3)) == blocks
    loaded = engine.load(connector, chain(blocks + 3))
    assert (loaded.blocks, loaded.reason) == (blocks, "miss")
    assert len(backend.values) == blocks


def test_blocks_larger_than_a_batch_and_odd_sizes_share_a_connector(backend):
    small, large = Engine(4, 1, 1001, group="small"), Engine(3, 1, (33 << 20) + 3, group="large")
    prefix = chain(3)
    with kvc.connect(kvc.ModelIdentity("m"), [small.cache, large.cache], timeout=60) as connector:
        assert connector.save(prefix, [small.compute(prefix), large.compute(prefix)]).blocks == 3
        small.memory[:] = large.memory[:] = 0
        assert connector.load(prefix, [small.ids, large.ids]).blocks == 3
    assert small.holds(prefix, range(3)) and large.holds(prefix, range(3))


def test_an_object_is_the_block_then_a_trailer_bound_to_its_name(backend, engine, connector):
    engine.save(connector, chain(1))
    ((name, value),) = backend.values.items()
    assert name[:38] == "kvc1-c45e3277051080aaa8dcab3faea1bc3f-"
    block = engine.kv(chain(1), 0).tobytes()
    checksum = google_crc32c.value(bytes.fromhex(name[38:]) + block)
    assert value == block + b"KVC1" + checksum.to_bytes(4, "little") + len(block).to_bytes(8, "little")


def test_any_namespace_gives_a_plain_prefix_of_its_own():
    namespaces = ["a", "a-", "A", ".*", "a b\n\0", "*?[", "名前", "\udcff", "x" * 100_000]
    prefixes = {objects.name_prefix(namespace) for namespace in namespaces}
    assert len(prefixes) == len(namespaces)
    assert all(re.fullmatch("kvc1-[0-9a-f]{32}-", prefix) for prefix in prefixes)


def test_warm_up_leaves_nothing_behind(backend, engine):
    engine.connect().close()
    assert asked(backend, "put") == 1
    assert not backend.values


def test_a_save_writes_only_what_is_lacking(backend, engine, connector):
    engine.save(connector, chain(6))
    assert engine.save(connector, chain(9)).blocks == 9
    assert asked(backend, "put") == 9


def test_a_lookup_asks_in_bounded_batches_and_stops_at_the_first_miss(backend):
    engine = Engine(5000, 1, 8)
    with engine.connect(timeout=120) as connector:
        connector.save(chain(5000), engine.ids)
        backend.calls.clear()
        assert connector.lookup(chain(5000)) == 5000
        assert max(count for _, count in backend.calls) == 1024
        del backend.values[list(backend.values)[10]]
        backend.calls.clear()
        assert connector.lookup(chain(5000)) == 10
        assert asked(backend, "exists") == 32


def test_a_load_stops_at_the_first_miss(backend, engine, connector):
    engine.save(connector, chain(40))
    del backend.values[list(backend.values)[5]]
    assert engine.load(connector, chain(40)).blocks == 5
    assert asked(backend, "get") == 2 * BATCH


def test_a_window_group_is_found_and_loaded_beyond_a_miss(backend):
    engine, prefix = Engine(window=32), chain(50)
    with engine.connect(timeout=60) as connector:
        engine.save(connector, prefix, start=48)
        engine.memory[:] = 0
        assert connector.lookup(prefix) == connector.load(prefix, engine.ids).blocks == 50
    assert engine.holds(prefix, [48, 49])


def flip(at):
    return lambda value, other: value.__setitem__(at, value[at] ^ 1)


DAMAGE = {
    "block": flip(100),
    "magic": flip(-16),
    "checksum": flip(-12),
    "size": flip(-8),
    "shorter": lambda value, other: value.pop(),
    "longer": lambda value, other: value.append(0),
    "another key's": lambda value, other: value.__setitem__(slice(None), other),
}


@pytest.mark.parametrize("backend", [FirstWriteWins, Overwriting], indirect=True)
@pytest.mark.parametrize("damage", DAMAGE)
def test_one_save_by_another_client_replaces_every_damaged_block(backend, engine, connector, damage):
    prefix = chain(20)
    engine.save(connector, prefix)
    names = list(backend.values)
    for place in (2, 9, 19):
        DAMAGE[damage](backend.values[names[place]], backend.values[names[0]])
    del backend.values[names[3]]
    loaded = engine.load(connector, prefix)
    assert (loaded.blocks, loaded.reason) == (2, "corrupt")
    with engine.connect(timeout=60) as other:
        assert engine.save(other, prefix).blocks == 20
    assert engine.load(connector, prefix).blocks == 20


def test_a_damaged_block_that_could_not_be_deleted_is_still_replaced(backend, engine, connector):
    def refuse(self, names, seconds):
        raise OSError("read-only for now")

    engine.save(connector, chain(3))
    list(backend.values.values())[1][0] ^= 1
    backend.delete = refuse
    assert engine.load(connector, chain(3)).reason == "corrupt"
    assert not engine.memory[:, engine.ids[1]].any()
    assert metric(connector, "backend_faults_total", backend="local", kind="delete") == 1
    del backend.delete
    for _ in range(2):
        engine.save(connector, chain(3))
    assert engine.load(connector, chain(3)).blocks == 3
    assert asked(backend, "put") == 4


def test_blocks_that_arrived_before_a_failure_count_and_its_buffer_is_never_used_again(backend, engine, connector):
    engine.save(connector, chain(12))
    sixth, failed, later = list(backend.values)[6], [], []

    def get(self, names, buffers, seconds):
        later.extend(buffer.obj for buffer in buffers if failed)
        for name, status in zip(names, Overwriting.get(self, names, buffers, seconds), strict=True):
            if name == sixth and not failed:
                failed.append(buffers[0].obj)
                raise OSError("the transfer failed")
            yield status

    backend.get = get
    loaded = engine.load(connector, chain(12))
    assert (loaded.blocks, loaded.reason) == (6, "unavailable")
    failed[0][:] = b"\xff" * len(failed[0])
    assert engine.load(connector, chain(12)).blocks == 12
    assert later and not any(memory is failed[0] for memory in later)


def test_a_failed_put_can_still_read_its_bytes_until_later_failures_take_its_pages(backend, engine, connector):
    in_flight = []

    def put(self, names, buffers, seconds):
        in_flight.append((names, buffers))
        raise TimeoutError("the store is slow")

    def save_slowly(name):
        backend.put = put
        assert engine.save(connector, chain(2, name)).reason == "timeout"
        del backend.put
        assert engine.save(connector, chain(1, 100 + name)).blocks == 1  # for the breaker's sake

    save_slowly(0)
    names, buffers = in_flight[0]
    backend.values.update(zip(names, map(bytearray, buffers), strict=True))
    assert engine.load(connector, chain(2)).blocks == 2
    for name in range(1, 5):
        save_slowly(name)
    assert not np.frombuffer(buffers[0], np.uint8).any(), "its pages went back to the system"


def test_a_get_that_answers_after_the_deadline_reaches_neither_the_engine_nor_another_load(
    backend, engine, fast_forward
):
    release, returned = threading.Event(), threading.Event()

    def get(self, names, buffers, seconds):
        del backend.get
        fast_forward(connector, 100)
        release.wait()
        yield from Overwriting.get(self, names, buffers, seconds)
        returned.set()

    with engine.connect(timeout=100) as connector:
        engine.save(connector, chain(3))
        engine.save(connector, chain(3, name=1))
        backend.get = get
        assert engine.load(connector, chain(3)).reason == "timeout"
        assert engine.load(connector, chain(3, name=1)).blocks == 3
        before = engine.memory.copy()
        release.set()
        assert returned.wait(30)
    assert np.array_equal(engine.memory, before)


def test_hits_resume_after_any_number_of_failed_gets(backend, engine, connector):
    def fail(self, names, buffers, seconds):
        raise OSError("the transfer failed")

    engine.save(connector, chain(8))
    for _ in range(40):
        backend.get = fail
        assert engine.load(connector, chain(8)).blocks == 0
        del backend.get
        assert engine.load(connector, chain(8)).blocks == 8


@pytest.mark.parametrize(("verb", "copy"), [("get", "scatter"), ("put", "gather")])
def test_the_copy_overlaps_the_transfer(backend, engine, connector, monkeypatch, verb, copy):
    both, plain_copy, moves = threading.Barrier(2, timeout=30), getattr(Request, copy), []

    def copying(request, places, *rest):
        if places[0] == (0 if verb == "get" else BATCH):
            both.wait()
        return plain_copy(request, places, *rest)

    def moving(self, *arguments):
        moves.append(None)
        if len(moves) == (2 if verb == "get" else 1):
            both.wait()
        return getattr(FirstWriteWins, verb)(self, *arguments)

    monkeypatch.setattr(Request, copy, copying)
    setattr(backend, verb, moving)
    assert engine.save(connector, chain(2 * BATCH)).blocks == 2 * BATCH
    assert engine.load(connector, chain(2 * BATCH)).blocks == 2 * BATCH


def test_a_save_ends_when_the_store_is_full(backend, engine, connector):
    def put(self, names, buffers, seconds):
        room = max(0, 6 - len(self.values))
        return FirstWriteWins.put(self, names[:room], buffers[:room], seconds) + [Status.FULL] * len(names[room:])

    backend.put = put
    saved = engine.save(connector, chain(40))
    assert (saved.blocks, saved.reason) == (6, "full")
    assert [verb for verb, _ in backend.calls].count("put") == 2


@pytest.mark.parametrize("answer", [[], [True, True], [Status.MISS] * 3])
def test_a_store_that_answers_wrongly_is_a_fault_and_no_hit(backend, engine, connector, answer):
    backend.get = backend.put = lambda *_: answer
    assert engine.save(connector, chain(2)).blocks == 0
    assert engine.load(connector, chain(2)).reason == "unavailable"


def test_calls_wait_for_staging_rather_than_exceed_its_budget(backend, engine, monkeypatch):
    monkeypatch.setattr("kvconnector.keyvalue.backend._LOAD_BUFFERS", 1)
    made, release, inside = [], threading.Event(), []

    def allocate(self, size):
        made.append(size)
        return mmap.mmap(-1, size)

    def get(self, *arguments):
        inside.append(None)
        release.wait()
        return Overwriting.get(self, *arguments)

    backend.allocate = allocate
    with engine.connect(timeout=60) as connector:
        engine.save(connector, chain(2))
        backend.get = get
        loads = [connector.load_async(chain(2), engine.ids[2 * n :]) for n in range(4)]
        eventually(lambda: inside and all(load.running() for load in loads))
        release.set()
        assert [load.result().blocks for load in loads] == [2] * 4
    assert len(made) == 2, "one buffer for saves and one for loads"


class Concurrent(FirstWriteWins):
    gets_in_flight = puts_in_flight = 3


@pytest.mark.parametrize("backend", [Concurrent], indirect=True)
@pytest.mark.parametrize("verb", ["get", "put"])
def test_as_many_batches_as_the_backend_allows_are_in_flight_in_memory_of_their_own(backend, engine, connector, verb):
    together, running, most = threading.Barrier(3, timeout=30), set(), []

    def moving(self, names, buffers, seconds):
        running.add(names[0])
        together.wait()
        most.append(len(running))
        statuses = list(getattr(FirstWriteWins, verb)(self, names, buffers, seconds))
        together.wait()
        running.remove(names[0])
        return statuses

    setattr(backend, verb, moving)
    assert engine.save(connector, chain(9 * BATCH)).blocks == 9 * BATCH
    assert engine.load(connector, chain(9 * BATCH)).blocks == 9 * BATCH
    assert most == [3] * 9


@pytest.mark.parametrize("backend", [Concurrent], indirect=True)
@pytest.mark.parametrize("block_bytes", [1001, 3 << 20, (9 << 20) + 1, (17 << 20) + 1])
def test_blocks_of_any_size_come_back_with_batches_in_flight(backend, block_bytes):
    engine = Engine(7, 1, block_bytes)
    with engine.connect(timeout=60) as connector:
        assert engine.save(connector, chain(7)).blocks == engine.load(connector, chain(7)).blocks == 7


@pytest.mark.parametrize("backend", [Concurrent], indirect=True)
def test_a_miss_ends_a_load_after_the_batches_in_flight(backend, engine, connector):
    names = names_of(backend, engine, connector, 60)
    del backend.values[names[5]]
    assert engine.load(connector, chain(60)).blocks == 5
    assert asked(backend, "get") <= 4 * BATCH


@pytest.mark.parametrize("backend", [Concurrent], indirect=True)
def test_a_batch_that_fails_among_others_spoils_its_buffer_and_keeps_the_earlier_blocks(backend, engine, connector):
    names, failed, later = names_of(backend, engine, connector, 40), [], []

    def get(self, asked, buffers, seconds):
        if names[BATCH] in asked and not failed:
            failed.append(buffers[0].obj)
            raise OSError("the transfer failed")
        later.append(buffers[0].obj)
        return Overwriting.get(self, asked, buffers, seconds)

    backend.get = get
    loaded = engine.load(connector, chain(40))
    assert (loaded.blocks, loaded.reason) == (BATCH, "unavailable")
    later.clear()
    assert engine.load(connector, chain(40)).blocks == 40
    assert not any(memory is failed[0] for memory in later)


@pytest.mark.parametrize("backend", [Concurrent], indirect=True)
def test_a_batch_that_took_the_last_room_from_an_earlier_one_gives_it_back(backend, engine, connector):
    names, overtaken, lock = names_of(backend, engine, connector, 20), threading.Event(), threading.Lock()
    backend.values.clear()

    def put(self, asked, buffers, seconds):
        assert names[0] not in asked or overtaken.wait(30)
        with lock:
            room = max(0, 6 - len(self.values))
            stored = FirstWriteWins.put(self, asked[:room], buffers[:room], seconds)
            if len(self.values) == 6:
                overtaken.set()
        return stored + [Status.FULL] * len(asked[room:])

    backend.put = put
    saved = engine.save(connector, chain(20))
    assert (saved.blocks, saved.reason) == (6, "full")
    assert set(backend.values) == set(names[:6])


@pytest.mark.parametrize("backend", [Concurrent], indirect=True)
def test_a_block_that_took_the_last_room_from_an_earlier_one_in_its_batch_gives_it_back(backend, engine, connector):
    names, refused = names_of(backend, engine, connector, 20), []
    backend.values.clear()

    def put(self, asked, buffers, seconds):
        for name, buffer in zip(asked, buffers, strict=True):
            if name == names[1] and not refused:
                refused.append(name)
            elif name in names[:3] and len(self.values) < 2:
                yield from FirstWriteWins.put(self, [name], [buffer], seconds)
                continue
            yield Status.FULL

    backend.put = put
    saved = engine.save(connector, chain(20))
    assert (saved.blocks, saved.reason) == (2, "full")
    assert set(backend.values) == set(names[:2])


@pytest.mark.parametrize("backend", [Concurrent], indirect=True)
def test_a_refused_batch_that_another_writer_has_stored_costs_no_later_block(backend, engine, connector):
    names, overtaken, deleted = names_of(backend, engine, connector, 20), threading.Event(), []
    theirs = dict(backend.values)
    backend.values.clear()

    def put(self, asked, buffers, seconds):
        if names[0] in asked and names[0] not in self.values:
            assert overtaken.wait(30)
            self.values.update(theirs)
            return [Status.FULL] * len(asked)
        overtaken.set()
        return FirstWriteWins.put(self, asked, buffers, seconds)

    backend.put, backend.delete = put, lambda self, asked, seconds: deleted.extend(asked)
    assert engine.save(connector, chain(20)).blocks == 20 and not deleted


def names_of(backend, engine, connector, blocks):
    """Save a chain one block at a time, and return its names in order."""
    before = len(backend.values)
    for end in range(1, blocks + 1):
        engine.save(connector, chain(end), start=end - 1)
    return list(backend.values)[before:]


class Leasing(FirstWriteWins):
    def renew_leases(self, groups, seconds):
        self.calls.append(("renew", [list(group) for group in groups]))


def last_renewed(backend):
    """Each name that was renewed, in the order of its latest renewal."""
    names = [name for verb, groups in backend.calls if verb == "renew" for group in groups for name in group]
    return list(dict.fromkeys(reversed(names)))[::-1]


@pytest.mark.parametrize("backend", [Leasing], indirect=True)
def test_leases_are_renewed_in_the_background_from_the_last_stored_block_to_the_head(backend, engine, connector):
    names = names_of(backend, engine, connector, 12)
    eventually(lambda: last_renewed(backend) == names[::-1])
    for name in names[7:]:
        del backend.values[name]
    for use in (lambda: connector.lookup(chain(12)), lambda: engine.load(connector, chain(12))):
        backend.calls.clear()
        use()
        eventually(lambda: last_renewed(backend) == names[6::-1])


def test_leases_of_chains_given_in_parts_are_renewed_once_each_and_children_first():
    renewed = []
    leases = Leases(lambda groups, seconds: renewed.extend(groups), 60)
    leases.close()  # so that only `flush` renews
    trunk, branch = [b"t%d" % number for number in range(5000)], [b"b0", b"b1"]
    leases.record_use(trunk[:100], None)
    leases.record_use(trunk[100:], trunk[99])
    leases.record_use(branch, trunk[9])
    leases.record_use([b"loop", b"loop"], None)
    leases.flush(60)
    turn = {key: number for number, group in enumerate(renewed) for key in group}
    assert sum(map(len, renewed)) == len(turn) == 5003
    assert turn[b"b1"] < turn[b"b0"] < turn[trunk[9]]
    turns = [turn[key] for key in trunk]
    assert turns == sorted(turns, reverse=True)
    assert len(set(turns[:64])) == 64
    assert len(renewed) < 250


def test_the_keys_that_are_remembered_for_renewal_are_bounded(monkeypatch):
    monkeypatch.setattr("kvconnector.keyvalue.leases._MAX_REMEMBERED", 100)
    leases = Leases(lambda groups, seconds: None, 60)
    leases.close()
    for name in range(50):
        leases.record_use([b"%d-%d" % (name, number) for number in range(30)], None)
        leases.flush(60)
        assert len(leases._parents) <= 100
