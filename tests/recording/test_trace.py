"""KVC_TRACE_FILE through the Python API."""

import fcntl
import json
import os
import stat
import threading
from contextlib import ExitStack

import numpy as np
import pytest

import kvconnector as kvc
from kvconnector.cli.replay import caches, prompt_hits, trace
from kvconnector.recording import calls, request_trace, trace_file
from tests.eviction.workloads import chat
from tests.support import BLOCK, MODEL, Engine, chain, eventually, run, spawn


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("KVC_TRACE_FILE", str(path := tmp_path / "a %s trace"))
    monkeypatch.setenv("KVC_DISK_SIZE", "0")
    return path


def lines(path):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda line: line["timestamp"])


def shapes(path):
    return [(len(line["hash_ids"]), len(line["output_hash_ids"])) for line in lines(path)]


def small_engine(**layout):
    return Engine(blocks=128, pieces=1, piece_bytes=8, **layout)


def serve(*prefixes, model=MODEL, **settings):
    with (engine := small_engine()).connect(model, **settings) as connector:
        for prefix in prefixes:
            found = connector.lookup(prefix)
            assert connector.load(prefix.head(found), engine.ids).blocks == found
            assert connector.save(prefix, engine.ids, found).blocks == len(prefix.keys) - found


@pytest.mark.parametrize("policy", ["lru", "default"])
def test_replaying_a_recorded_trace_gives_the_hit_rate_that_the_store_had(path, policy):
    """Each turn generates its last block, which the next turn hits."""
    engine, hits, asked = small_engine(), 0, 0
    workload = list({tuple(ids): ids for ids in chat(200)}.values())
    with engine.connect(dram_size=300 * 4096, eviction=policy) as connector:
        for ids in workload:
            prompt = kvc.Prefix.from_tokens(np.repeat(ids[:-1], BLOCK), BLOCK, prompt_length=BLOCK * (len(ids) - 1))
            found = connector.load(prompt.head(connector.lookup(prompt)), engine.ids).blocks
            connector.save(prompt.extended([ids[-1]] * BLOCK), engine.ids, found)
            hits, asked = hits + found, asked + len(prompt.keys)
    read = trace.read(path)
    assert (len(read.chains), sum(read.prompt_blocks), read.block_tokens) == (len(workload), asked, BLOCK)
    replayed = prompt_hits.hit_rate(read, caches.make(policy, 300, read.chains, BLOCK), lambda _: None)
    assert replayed == pytest.approx(hits / asked, abs=0 if policy == "lru" else 0.02)
    assert 0.1 < replayed < prompt_hits.ceiling(read)


@pytest.mark.parametrize("prompt_length", [8 * BLOCK, None])
def test_a_request_has_one_line_however_many_ranks_and_calls_it_has(path, prompt_length):
    engines = [small_engine(shard=f"{rank}/8") for rank in range(8)]
    with ExitStack() as stack:
        for connector in [stack.enter_context(engine.connect()) for engine in engines]:
            for _ in range(2):
                prompt = chain(8, prompt_length=prompt_length)
                found = max(connector.lookup(prompt), connector.lookup_async(prompt, limit=7).result())
                for start in range(0, found, 4):
                    connector.load(prompt.head(start + 4), engines[0].ids, start)
                for start in range(found, 8, 2):
                    connector.save(prompt.head(start + 2), engines[0].ids, start)
                for start in (8, 9):
                    connector.save(chain(start + 1, prompt_length=prompt_length), engines[0].ids, start)
    assert shapes(path) == [(8, 2), (8, 2)]


def test_a_scheduler_records_the_requests_that_no_worker_sees(path):
    engine = small_engine()
    with kvc.connect(MODEL, engine.cache.layout) as scheduler:
        for prefix in (chain(4), chain(4), chain(5)):
            assert scheduler.lookup(prefix) == scheduler.locate_async(prefix).result().blocks == 0
    serve(chain(4), chain(5))
    assert shapes(path) == [(4, 0), (4, 0), (5, 0)]


def test_a_quiet_request_is_written_without_a_close(path, monkeypatch):
    monkeypatch.setattr(calls, "_QUIET_SECONDS_AFTER_SAVE", 0)
    monkeypatch.setattr(request_trace, "_TICK_SECONDS", 0.01)
    with (engine := small_engine()).connect() as connector:
        connector.save(chain(3, prompt_length=3 * BLOCK), engine.ids)
        eventually(lambda: path.exists() and path.stat().st_size)
        connector.save(chain(4, prompt_length=3 * BLOCK), engine.ids, 3)
    assert shapes(path) == [(3, 0)]


def test_ids_last_over_restarts_and_depend_on_the_secret_key_and_the_model(path, tmp_path):
    path.touch(0o666)
    serve(chain(3))
    serve(chain(4))
    serve(chain(3), model=kvc.ModelIdentity("other weights"))
    serve(chain(3), trace_file=tmp_path / "other")
    first, longer, other_model, other_key = (line["hash_ids"] for line in [*lines(path), *lines(tmp_path / "other")])
    assert first == longer[:3] and len({*first, *other_model, *other_key}) == 9
    assert set(lines(path)[0]) == {"trace_block_size", "timestamp", "input_length", "hash_ids", "output_hash_ids"}
    assert [stat.S_IMODE(each.stat().st_mode) for each in tmp_path.glob(f"{path.name}*")] == [0o600] * 3


def test_replicas_in_several_processes_share_a_file(path):
    code = """
        with (engine := Engine()).connect() as connector:
            print("ready"), input()
            for name in range(40):
                connector.save(chain(5, name), engine.ids)
    """
    with ExitStack() as stack:
        replicas = [stack.enter_context(spawn(code)) for _ in range(2)]
        assert [replica.stdout.readline() for replica in replicas] == ["ready\n"] * 2
        for replica in replicas:
            print(file=replica.stdin, flush=True)
        assert [replica.wait() for replica in replicas] == [0, 0]
    read = trace.read(path)
    assert (len(read.chains), read.distinct_blocks) == (80, 200)


@pytest.mark.parametrize("kept", [1, 7, 60, -3])
def test_a_torn_line_stops_neither_replay_nor_the_next_engine(path, kept):
    serve(chain(3))
    path.write_bytes(path.read_bytes() + path.read_bytes()[:kept])
    assert len(trace.read(path).chains) == 1
    serve(chain(4))
    read = trace.read(path)
    assert read.prompt_blocks == [3, 4] and "1 line that an engine had not finished" in read.notes[0]


def test_a_full_trace_replaces_the_one_before(path, monkeypatch):
    monkeypatch.setattr(trace_file, "MOST_BYTES", 1000)
    serve(*(chain(blocks) for blocks in range(1, 21)))
    before = path.with_name(f"{path.name}.1")
    assert max(path.stat().st_size, before.stat().st_size) <= 1000
    kept = [blocks for blocks, _ in shapes(before) + shapes(path)]
    assert kept[0] > 1 and kept == list(range(kept[0], 21))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.mkdir(), "not a file"),
        (os.mkfifo, "not a file"),
        (lambda path: path.write_text("my notes"), "something other than a recorded trace"),
        (lambda path: path.parent.rmdir(), "No such file"),
    ],
)
def test_a_bad_path_costs_one_warning_and_no_call(tmp_path, caplog, make, cause):
    (path := tmp_path / "folder" / "trace").parent.mkdir()
    make(path)
    serve(chain(3), chain(4), trace_file=path)
    (warning,) = (record.message for record in caplog.records if "trace" in record.message)
    assert cause in warning and "KVC_TRACE_FILE" in warning
    assert not path.is_file() or path.read_text() == "my notes"


def test_a_full_disk_leaves_whole_lines(path):
    code = """
        import resource, signal
        from kvconnector.recording import trace_file
        trace_file._BUCKETS = 1
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        with (engine := Engine()).connect() as connector:
            for name in range(20):
                assert connector.save(chain(5, name), engine.ids).blocks == 5
            connector._session.trace._writer.submit(lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, -1)), 0)
    """
    run(code)
    assert 0 < len(lines(path)) < 20


def test_a_file_that_hangs_holds_up_no_call(path, monkeypatch, caplog):
    monkeypatch.setattr(request_trace, "_MOST_TASKS", 4)
    with open(f"{path}.lock", "w") as lock, (engine := small_engine()).connect() as connector:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert [connector.save(chain(2, name), engine.ids).blocks for name in range(20)] == [2] * 20
        fcntl.flock(lock, fcntl.LOCK_UN)
    assert len(lines(path)) in (4, 5)
    assert sum("faster disk" in record.message for record in caplog.records) == 1


def test_a_thread_starts_only_for_a_trace_file(tmp_path):
    before = set(threading.enumerate())
    for setting, threads in ((None, 0), (os.devnull, 0), (tmp_path / "trace", 1)):
        with small_engine().connect(trace_file=setting):
            assert sum(each.name == "kvconnector-trace" for each in set(threading.enumerate()) - before) == threads
