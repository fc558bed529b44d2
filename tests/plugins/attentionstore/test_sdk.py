"""What the SDK is asked, and what happens when it misbehaves."""

import ctypes
import re
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import kvconnector as kvc
from tests.plugins.attentionstore.fixtures import flip_a_bit
from tests.support import BLOCK, MODEL, Engine, chain, eventually, metric
from tests.without_catalog import without_catalog

__all__ = ["without_catalog"]


@pytest.fixture
def engine():
    return Engine()


@pytest.fixture
def connector(sdk, engine):
    with engine.connect(timeout=60) as connector:
        sdk.calls.clear()
        yield connector


def calls(sdk, verb):
    return [call for call in sdk.calls if call.verb == verb]


def written_files(sdk):
    return [call.instance.file(hash_id) for call in calls(sdk, "write") for hash_id in call.hash_ids]


def fail(sdk):
    def hook(call, proceed):
        raise sdk.AttentionStoreSDKError("out of order")

    return hook


def test_writes_go_in_slices_with_their_tokens_cut_and_end_at_the_first_short_one(sdk):
    engine = Engine(blocks=252, pieces=1, piece_bytes=64, block_size=64)
    with engine.connect(timeout=60) as connector:
        sdk.calls.clear()
        assert engine.save(connector, kvc.Prefix.from_tokens(range(252 * 64), 64), start=2).blocks == 250
        slices = [(call.start, len(call.pieces), call.tokens, call.timeout) for call in calls(sdk, "write")]
        expected = [(2, 100, 6528), (102, 100, 12928), (202, 50, 16128)]
        assert slices == [(start, ids, list(range(tokens)), 10.0) for start, ids, tokens in expected]

        sdk.calls.clear()
        sdk.hooks["write"] = lambda call, proceed: 40 if call.start == 102 else proceed()
        saved = engine.save(connector, kvc.Prefix.from_tokens(range(1, 252 * 64 + 1), 64), start=2)
        assert (saved.blocks, saved.reason, len(calls(sdk, "write"))) == (140, "full", 2)


@pytest.mark.parametrize(("salt", "blocks"), [(None, 3), ("s", 4)])
def test_failed_write_keeps_the_count_so_far(sdk, engine, monkeypatch, salt, blocks):
    monkeypatch.setenv("AS_WRITE_SLICE_BLOCK_NUM", "3")
    with engine.connect(timeout=60) as connector:
        sdk.calls.clear()
        sdk.hooks["write"] = lambda call, go: fail(sdk)(call, go) if len(written_files(sdk)) > 4 else go()
        saved = engine.save(connector, chain(9, salt=salt))
        assert (saved.blocks, saved.reason) == (blocks, "unavailable")
        assert metric(connector, "backend_faults_total", backend="attentionstore", kind="unavailable") == 1
        del sdk.hooks["write"]
        assert [engine.save(connector, chain(1, name)).blocks for name in range(10)] == [1] * 10


def test_stored_blocks_are_not_written_again(sdk, engine, connector):
    for blocks in (3, 5, 5):
        assert engine.save(connector, chain(blocks)).blocks == blocks
    assert [(call.start, len(call.pieces)) for call in calls(sdk, "write")] == [(0, 3), (3, 2)]


def test_read_from_a_later_start_gets_the_tokens_up_to_its_end(sdk, engine, connector):
    engine.save(connector, chain(6))
    assert engine.load(connector, chain(9), start=4).blocks == 2
    (read,) = calls(sdk, "read")
    assert (read.start, len(read.pieces), read.tokens) == (4, 2, list(range(6 * BLOCK)))


@pytest.mark.parametrize(
    ("variables", "core", "whole", "each"),
    [
        ({}, 40, 40, 10.0),
        ({"AS_WRITE_TOTAL_TIMEOUT": "90"}, 40, 90, 10.0),
        ({"AS_WRITE_TOTAL_TIMEOUT": "20", "AS_WRITE_SLICE_TIMEOUT": "70"}, 90, 20, 70.0),
        ({"AS_WRITE_SLICE_TIMEOUT": "70"}, 40, 70, 70.0),
    ],
)
def test_write_timeouts_govern_saves_and_no_other_call(sdk, engine, monkeypatch, variables, core, whole, each):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with engine.connect(timeout=core) as connector:
        engine.save(connector, chain(1))
        assert whole - 15 < calls(sdk, "match")[-1].timeout <= whole
        assert calls(sdk, "write")[-1].timeout == each
        engine.load(connector, chain(1))
        assert core - 15 < calls(sdk, "read")[-1].timeout <= core


def test_no_slice_begins_after_the_total_timeout(sdk, engine, monkeypatch, fast_forward):
    def write(call, proceed):
        if call.start:
            fast_forward(connector, 100)
            released.wait()
        return proceed()

    monkeypatch.setenv("AS_WRITE_TOTAL_TIMEOUT", "100")
    monkeypatch.setenv("AS_WRITE_SLICE_BLOCK_NUM", "2")
    released = threading.Event()
    with engine.connect(timeout=1000) as connector:
        sdk.calls.clear()
        sdk.hooks["write"] = write
        saved = engine.save(connector, chain(8))
        released.set()
        assert (saved.blocks, saved.reason) == (2, "timeout")
        eventually(lambda: calls(sdk, "report"))
        assert [call.start for call in calls(sdk, "write")] == [0, 2]


def test_index_hears_of_transfers_even_failed_ones_and_of_nothing_else(sdk, engine):
    with engine.connect(timeout=60) as connector:
        engine.load(connector, chain(5))
        for prefix in (chain(3), chain(3), chain(3, salt="s")):
            engine.save(connector, prefix)
        connector.lookup(chain(5))
        engine.load(connector, chain(5), start=1)
        sdk.hooks.update(read=fail(sdk), write=fail(sdk))
        assert (engine.load(connector, chain(2)).blocks, engine.save(connector, chain(4)).blocks) == (0, 3)
    reports = [(call.tokens, call.start, call.options["on_device"]) for call in calls(sdk, "report")]
    expected = [(3, False), (3, True), (2, True), (4, False)]
    assert reports == [(list(range(blocks * BLOCK)), 0, on_device) for blocks, on_device in expected]


def test_only_rank_zero_reports(sdk, engine):
    with engine.connect(timeout=60, rank=1) as connector:
        assert engine.save(connector, chain(2)).blocks == 2
    assert not calls(sdk, "report")


def test_failed_report_is_counted_and_costs_no_hit(sdk, engine, connector):
    sdk.hooks["report"] = fail(sdk)
    engine.save(connector, chain(2))
    assert [engine.load(connector, chain(2)).blocks for _ in range(4)] == [2] * 4
    assert metric(connector, "backend_faults_total", backend="attentionstore", kind="index") == 5


def test_report_that_hangs_holds_up_no_result_and_no_other_is_sent_meanwhile(sdk, engine, connector, monkeypatch):
    monkeypatch.setattr("kvconnector_attentionstore.sdk._REPORT_SECONDS", 0.01)
    released = threading.Event()
    sdk.hooks["report"] = lambda call, proceed: released.wait()
    try:
        assert engine.save(connector, chain(2)).blocks == 2
        eventually(lambda: calls(sdk, "report"))
        assert [engine.load(connector, chain(2)).blocks for _ in range(3)] == [2] * 3
        assert metric(connector, "backend_faults_total", backend="attentionstore", kind="index") == 4
        assert len(calls(sdk, "report")) == 1
    finally:
        released.set()
    eventually(lambda: engine.load(connector, chain(2)).blocks and len(calls(sdk, "report")) > 1)


def test_no_two_requests_that_differ_share_an_entry(sdk, engine, connector):
    image = [kvc.Media(offset=0, length=4, digest=digest) for digest in "ab"]
    prefixes = [
        chain(1),
        chain(1, salt="a"),
        chain(1, adapter="a"),
        chain(1, media=image[:1]),
        chain(1, media=image[1:]),
    ]
    engines = [engine, Engine(dtype="int8"), Engine(shard="1/2"), Engine(variant="x"), Engine(window=BLOCK)]
    for model in (MODEL, kvc.ModelIdentity("tuned")):
        for each in engines:
            for prefix in prefixes:
                assert each.save(connector.with_cache(each.cache, model), prefix).blocks == 1
    assert len(set(written_files(sdk))) == 2 * len(engines) * len(prefixes)


def test_prompt_that_copies_derived_tokens_does_not_reach_their_entry(sdk, engine, connector):
    engine.save(connector, chain(1, salt="secret"))
    (write,) = calls(sdk, "write")
    assert min(write.tokens) >= 1 << 30
    copy = kvc.Prefix.from_tokens(write.tokens, BLOCK)
    assert (connector.lookup(copy), engine.save(connector, copy).blocks) == (0, 1)
    assert len(set(written_files(sdk))) == 2


def test_token_too_large_for_the_sdk_is_not_given_to_it(engine, connector):
    prefix = kvc.Prefix.from_tokens([1 << 32, *range(1, BLOCK)], BLOCK)
    assert (engine.save(connector, prefix).blocks, engine.load(connector, prefix).blocks) == (1, 1)
    assert connector.lookup(chain(1)) == 0


def test_blocks_of_one_token_are_still_named_by_a_whole_key(sdk, connector):
    engine, prefix = Engine(block_size=1), kvc.Prefix.from_tokens(range(3), 1, salt="s")
    connector = connector.with_cache(engine.cache)
    assert (engine.save(connector, prefix).blocks, engine.load(connector, prefix).blocks) == (3, 3)
    assert [len(call.tokens) for call in calls(sdk, "write")] == [16] * 3


def test_lookup_stops_at_the_first_miss(sdk, engine, connector):
    engine.save(connector, chain(3, salt="s"))
    sdk.calls.clear()
    assert connector.lookup(chain(1000, salt="s")) == 3
    assert len(sdk.calls) == 4


def test_lookup_that_fails_part_way_keeps_what_it_found(sdk, engine, connector):
    engine.save(connector, chain(8, salt="s"))
    sdk.calls.clear()
    sdk.hooks["match"] = lambda call, proceed: proceed() if len(sdk.calls) <= 5 else fail(sdk)(call, proceed)
    assert connector.lookup(chain(8, salt="s")) == 5


def test_sdk_is_never_given_the_engines_memory(sdk, engine, connector):
    engine.save(connector, chain(4))
    engine.load(connector, chain(4))
    first, end = engine.memory.ctypes.data, engine.memory.ctypes.data + engine.memory.nbytes
    pieces = [piece for call in sdk.calls for block in call.pieces or () for piece in block]
    assert len(pieces) == 16 and all(address + size <= first or address >= end for address, size in pieces)


def test_padding_holds_nothing_of_an_earlier_block(sdk, engine, connector):
    engine.save(connector, chain(1))
    small = Engine(pieces=1, piece_bytes=10)
    small.save(connector.with_cache(small.cache), chain(1))
    assert not any(written_files(sdk)[-1].read_bytes()[10 + 32 + 4 :])


@pytest.mark.parametrize("ending", ["error", "short count"])
def test_buffer_that_the_sdk_may_still_write_to_is_not_used_again(sdk, engine, connector, ending):
    engine.save(connector, chain(4))
    abandoned = []

    def give_up(call, proceed):
        abandoned.extend(piece for block in call.pieces for piece in block)
        return 0 if ending == "short count" else fail(sdk)(call, proceed)

    def write_late(call, proceed):
        count = proceed()
        for address, size in abandoned:
            ctypes.memset(address, 0x55, size)
        return count

    for _ in range(10):
        sdk.hooks["read"] = give_up
        assert engine.load(connector, chain(4)).blocks == 0
        sdk.hooks["read"] = write_late
        assert engine.load(connector, chain(4)).blocks == 4
    connector.close()
    write_late(None, lambda: 0)  # which would be a segmentation fault, had closing unmapped them


def committed_bytes():
    """The size of this process's mappings that the kernel has to find memory for when it forks."""
    mappings = re.findall(r"(?ms)^Size: +(\d+) kB.*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text())
    return sum(int(size) << 10 for size, flags in mappings if "ac" in flags.split())


def test_buffers_given_up_to_a_full_store_do_not_count_as_memory(sdk, engine, connector):
    sdk.hooks["write"] = lambda call, proceed: 0
    before = committed_bytes()
    assert {engine.save(connector, chain(1)).reason for _ in range(64)} == {"full"}
    assert committed_bytes() - before < 512 << 20


def test_faults_neither_move_the_buffers_nor_use_them_up(sdk, engine, connector):
    sdk.hooks["write"] = lambda call, proceed: 0
    assert {engine.save(connector, chain(1)).reason for _ in range(64)} == {"full"}
    assert len({call.pieces[0][0] for call in calls(sdk, "write")}) == 13
    del sdk.hooks["write"]
    assert (engine.save(connector, chain(4)).blocks, engine.load(connector, chain(4)).blocks) == (4, 4)
    assert not sdk.misuses


def test_each_block_geometry_has_a_namespace_of_its_own(sdk, engine, connector):
    for each in (engine, Engine(piece_bytes=64), Engine(block_size=4), Engine(dtype="int8")):
        prefix = kvc.Prefix.from_tokens(range(BLOCK), each.cache.layout.block_size)
        assert each.save(connector.with_cache(each.cache), prefix).blocks
    names = [call.instance.namespace for call in calls(sdk, "write")]
    assert names == ["default_ns-16x8256", "default_ns-16x192", "default_ns-4x8256", "default_ns-16x8256"]


def test_a_second_read_of_an_instance_waits_for_the_first(sdk, engine, connector):
    engine.save(connector, chain(2))
    entered, released = threading.Event(), threading.Event()
    sdk.hooks["read"] = lambda call, proceed: entered.set() or (released.wait() and proceed())
    first = connector.load_async(chain(2), engine.ids)
    try:
        assert entered.wait(60)
        assert connector.load(chain(2), engine.ids[2:], timeout=0.2).reason == "timeout"
        assert len(calls(sdk, "read")) == 1
        third = connector.load_async(chain(2), engine.ids[4:])
    finally:
        released.set()
    assert (first.result().blocks, third.result().blocks) == (2, 2)


def test_instances_are_stopped_once_when_dropped_or_closed_but_not_during_a_call(sdk, engine, monkeypatch):
    monkeypatch.setenv("FAKE_AS_SHAPE", "config")
    monkeypatch.setattr("kvconnector_attentionstore.instances._MOST_INSTANCES", 2)
    entered, released = threading.Event(), threading.Event()
    with engine.connect(timeout=60) as connector:
        sdk.hooks["write"] = lambda call, proceed: entered.set() or (released.wait() and proceed())
        saving = connector.save_async(chain(1), engine.compute(chain(1)))
        try:
            assert entered.wait(60)
            for weights in "abc":
                assert connector.with_cache(engine.cache, kvc.ModelIdentity(weights)).lookup(chain(1)) == 0
            assert len(calls(sdk, "construct")) - len(calls(sdk, "stop")) == 2 + 1
        finally:
            released.set()
        assert saving.result().blocks == 1
    made, stopped = ([id(call.instance) for call in calls(sdk, verb)] for verb in ("construct", "stop"))
    assert sorted(made) == sorted(stopped)


def test_read_that_hangs_ends_at_the_deadline_and_its_late_bytes_go_nowhere(
    sdk, engine, connector, fast_forward, monkeypatch
):
    def hang(call, proceed):
        now = time.monotonic
        monkeypatch.setattr("kvconnector_attentionstore.instances.time", SimpleNamespace(monotonic=lambda: now() + 100))
        monkeypatch.setattr(sdk, "time", SimpleNamespace(monotonic=lambda: now() + 100))
        fast_forward(connector, 100)
        released.wait()
        return proceed()

    engine.save(connector, chain(4))
    released = threading.Event()
    sdk.hooks["read"] = hang
    assert connector.load(chain(4), engine.ids, timeout=100).reason == "timeout"
    del sdk.hooks["read"]
    assert engine.load(connector, chain(4)).blocks == 4
    engine.memory[:], reports = 0xEE, len(calls(sdk, "report"))
    released.set()
    eventually(lambda: len(calls(sdk, "report")) > reports)
    assert (engine.memory == 0xEE).all()


@pytest.mark.parametrize("verb", ["match", "read"])
@pytest.mark.parametrize("answer", [-1, 5, None, 2.0])
def test_impossible_count_is_a_fault_and_no_hit(sdk, engine, connector, verb, answer):
    engine.save(connector, chain(4))
    sdk.hooks[verb] = lambda call, proceed: answer
    loaded = engine.load(connector, chain(4))
    assert (loaded.blocks, loaded.reason) == (0, "unavailable")


def test_read_that_claims_blocks_it_never_filled_is_no_hit(sdk, engine, connector):
    engine.save(connector, chain(4))
    engine.save(connector, chain(4, 1))  # whose intact records are still in the buffer
    sdk.hooks["read"] = lambda call, proceed: len(call.pieces)
    assert engine.load(connector, chain(4)).blocks == 0


def test_block_evicted_after_the_match_shortens_the_load(sdk, engine, connector):
    engine.save(connector, chain(8))
    sdk.hooks["read"] = lambda call, proceed: written_files(sdk)[5].unlink() or proceed()
    loaded = engine.load(connector, chain(8))
    assert (loaded.blocks, loaded.reason) == (5, "miss")


@pytest.mark.parametrize("at", [0, 4 * 4096 - 1, 4 * 4096, 4 * 4096 + 32], ids=["K", "V", "key", "checksum"])
def test_damage_anywhere_in_a_record_ends_the_run(sdk, engine, connector, at):
    engine.save(connector, chain(8))
    flip_a_bit(written_files(sdk)[3], at)
    loaded = engine.load(connector, chain(8))
    assert (loaded.blocks, loaded.reason) == (3, "corrupt")
    block = engine.memory[:, engine.ids[3]]
    assert not block.any() or np.array_equal(block, engine.kv(chain(8), 3))


def test_corrupt_block_is_stored_again_under_a_spare_name_as_often_as_it_takes(sdk, engine, connector):
    engine.save(connector, chain(8))
    victim = written_files(sdk)[3]
    for _ in range(3):
        flip_a_bit(victim)
        assert engine.load(connector, chain(8)).blocks == 3
        assert connector.lookup(chain(8)) == 3
        sdk.calls.clear()
        assert engine.save(connector, chain(8), start=3).blocks == 5
        (victim,) = written_files(sdk)
        with engine.connect(timeout=60) as newcomer:
            assert (newcomer.lookup(chain(8)), engine.load(newcomer, chain(8)).blocks) == (8, 8)


def test_repair_by_another_client_brings_the_hit_back(sdk, engine, connector):
    engine.save(connector, chain(4))
    flip_a_bit(written_files(sdk)[1])
    with engine.connect(timeout=60) as other:
        assert (engine.load(connector, chain(4)).blocks, engine.load(other, chain(4)).blocks) == (1, 1)
        engine.save(other, chain(4))
    assert (connector.lookup(chain(4)), engine.load(connector, chain(4)).blocks) == (4, 4)


def test_corrupt_block_counts_as_saved_only_when_a_reader_can_reach_a_good_copy(sdk, engine, connector):
    engine.save(connector, chain(4))
    victim = written_files(sdk)[1]
    flip_a_bit(victim)
    engine.load(connector, chain(4))
    sdk.hooks["write"] = lambda call, proceed: 0
    saved = engine.save(connector, chain(4))
    assert (saved.blocks, saved.reason) == (1, "full")
    victim.unlink()
    sdk.hooks["write"] = lambda call, proceed: proceed() if call.instance.model_version.endswith("keys") else 0
    assert engine.save(connector, chain(4)).blocks == 1


def test_corrupt_warm_up_block_does_not_keep_the_backend_from_opening(sdk, engine):
    engine.connect().close()
    (block,) = sdk.folder().iterdir()
    flip_a_bit(block)
    for _ in range(3):
        engine.connect().close()
    assert len(list(sdk.folder().iterdir())) == 2


@pytest.mark.parametrize(("serial", "reason"), [("on", "timeout"), ("off", None)])
def test_calls_overlap_unless_they_are_to_be_serial(sdk, engine, monkeypatch, serial, reason):
    monkeypatch.setenv("AS_SDK_SERIAL", serial)
    entered, released = threading.Event(), threading.Event()
    with engine.connect(timeout=60) as connector:
        engine.save(connector, chain(1))
        sdk.hooks["write"] = lambda call, proceed: entered.set() or (released.wait() and proceed())
        saving = connector.save_async(chain(1, 1), engine.compute(chain(1, 1)))
        assert entered.wait(60)
        loaded = connector.load(chain(1), engine.ids[1:], timeout=0.2 if reason else 60)
        released.set()
        assert (loaded.reason, saving.result().blocks) == (reason, 1)
