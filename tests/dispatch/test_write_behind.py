"""A later tier is fed from the earlier ones: a save's own blocks, and the earlier ones that it lacks."""

import errno
import threading
from contextlib import contextmanager

import pytest

import kvconnector as kvc
from kvconnector.dispatch import backlog, feed
from kvconnector.memory import engine_lock
from tests.memory_store import far
from tests.plugins.attentionstore.fixtures import sdk
from tests.support import BLOCK, Engine, chain, eventually, metric, run, without_notices

__all__ = ["far", "sdk"]

SIZE = 16384


@pytest.fixture
def engine(far, monkeypatch):
    monkeypatch.setenv("KVC_BACKEND", "local,packs")
    monkeypatch.setenv("KVC_DISK_SIZE", "0")
    monkeypatch.setattr(feed, "_RETRY_PAUSE", 0.01)
    return Engine()


def elsewhere(prefix, backend="packs", **layout):
    """How many blocks another machine can load."""
    with (engine := Engine(**layout)).connect(backend=backend) as connector:
        return engine.load(connector, prefix).blocks


def settle(connector):
    for each in connector._session.feeds.values():
        each.settle(120)


def waiting(connector):
    return metric(connector, "backlog_bytes", backend="packs") // SIZE


def dropped(connector):
    return metric(connector, "backlog_dropped_bytes_total", backend="packs") // SIZE


@contextmanager
def holding(far, is_held=lambda verb, name: verb == "put"):
    """Keeps requests waiting, and gives a semaphore that counts them."""
    reached, released = threading.Semaphore(0), threading.Event()
    far.before = lambda verb, name: is_held(verb, name) and (reached.release() or released.wait())
    try:
        yield reached
    finally:
        released.set()


def conversation(number, blocks=12):
    tokens = [1] * 5 * BLOCK + [number + 2] * (blocks - 5) * BLOCK
    return kvc.Prefix.from_tokens(tokens, BLOCK, prompt_length=12 * BLOCK)


def test_save_ends_before_the_slow_tier_answers_and_needs_the_engines_blocks_no_more(far, engine):
    with engine.connect() as connector:
        with holding(far, lambda *_: True) as reached:
            saved = engine.save(connector, chain(20))
            engine.memory[:] = 0xEE
            assert (saved.blocks, saved.by_tier, saved.reason) == (20, {"dram": 20}, None)
            assert reached.acquire(timeout=60) and waiting(connector) == 20
        eventually(lambda: not waiting(connector))
        assert (metric(connector, "tokens_saved_total", tier="packs"), dropped(connector)) == (20 * BLOCK, 0)
        assert elsewhere(chain(20)) == 20


def test_close_sends_the_backlog_and_a_requests_small_saves_go_together(far, engine, monkeypatch):
    monkeypatch.setattr(feed, "_OUTPUT_DELAY", 1000)
    with engine.connect() as connector:
        engine.save(connector, conversation(0))
        settle(connector)
        far.counted()
        for end in range(13, 17):
            engine.save(connector, conversation(0, end), end - 1)
        assert (waiting(connector), far.requests) == (4, [])
    assert (far.counted()["put"], elsewhere(conversation(0, 16))) == (1, 16)


def test_program_that_never_closes_sends_its_backlog_at_exit(tmp_path, monkeypatch):
    monkeypatch.setenv("KVC_FILES_DIR", str(tmp_path / "shared"))
    run("engine = Engine(); engine.save(engine.connect(backend='local,files'), chain(20))")
    assert elsewhere(chain(20), "files") == 20


def test_blocks_that_the_first_tier_has_no_room_for_are_written_at_once(far, engine):
    with engine.connect(dram_size=16 * SIZE) as connector:
        saved = engine.save(connector, chain(64))
        assert saved.blocks == 64 and 0 < saved.by_tier["dram"] < 64
    assert elsewhere(chain(64)) == 64


def test_backlog_is_bounded_and_drops_its_oldest(far, engine, monkeypatch, caplog):
    monkeypatch.setattr(backlog, "MOST_BYTES", 10 * SIZE)
    monkeypatch.setattr(feed, "_WORKERS", 1)
    with engine.connect() as connector, holding(far) as reached:
        engine.save(connector, chain(4))
        assert reached.acquire(timeout=60)
        for name in range(1, 6):
            engine.save(connector, chain(3, name))
            assert waiting(connector) <= 10
        assert dropped(connector) == 9
    assert [elsewhere(chain(3, name)) for name in range(6)] == [3, 0, 0, 0, 3, 3]
    assert [message for message in caplog.messages if "packs is not keeping up" in message] == caplog.messages[:1]


def test_awaited_save_passes_the_backlog_and_ends_once_another_machine_can_read_its_whole_chain(far, engine):
    with engine.connect(backend="local") as alone:
        engine.save(alone, conversation(0))
    with engine.connect() as connector:
        keys = connector._model_scopes.scopes().full[0].stored_keys
        others = {keys(chain(4, name).keys)[0].hex() for name in range(1, 21)}
        with holding(far, lambda verb, name: name[-64:] in others):
            for name in range(1, 21):
                engine.save(connector, chain(4, name))
            saved = connector.save(conversation(1), engine.compute(conversation(1)), 5, awaited=True)
            assert (saved.by_tier, waiting(connector)) == ({"dram": 7, "packs": 7}, 80)
            assert elsewhere(conversation(1)) == 12


def test_backlog_waits_while_an_awaited_save_is_being_written(far, engine, monkeypatch):
    monkeypatch.setattr(feed, "_DELAY", 0)
    other = Engine()
    with engine.connect() as connector:
        with holding(far) as reached:
            awaited = connector.with_cache(other.cache).save_async(chain(4), other.compute(chain(4)), awaited=True)
            assert reached.acquire(timeout=60)
            engine.save(connector, chain(4, 1))
            assert not reached.acquire(timeout=0.3)
        assert awaited.result().by_tier == {"dram": 4, "packs": 4}
        eventually(lambda: elsewhere(chain(4, 1)) == 4)


def test_blocks_saved_during_an_outage_arrive_after_it(far, engine, monkeypatch):
    monkeypatch.setattr(feed, "_MOST_FAILURES", 1 << 30)

    def refuse(verb, name):
        raise ConnectionRefusedError

    with engine.connect() as connector:
        far.before = refuse
        assert engine.save(connector, chain(9)).blocks == 9
        eventually(lambda: metric(connector, "breaker_open", backend="packs"))
        far.before = lambda *_: None
        eventually(lambda: elsewhere(chain(9)) == 9)


def test_full_tier_costs_a_counted_drop_and_no_retries(far, engine, caplog):
    def full(verb, name):
        if verb == "put":
            raise OSError(errno.ENOSPC, "no room")

    with engine.connect() as connector:
        far.before = full
        assert engine.save(connector, chain(6)).reason is None
        eventually(lambda: dropped(connector) == 6 and caplog.messages)
        assert waiting(connector) == 0 and "packs is full" in caplog.messages[0]


def test_blocks_that_the_first_tier_lost_meanwhile_are_dropped_with_those_after_them(far, engine, monkeypatch):
    monkeypatch.setattr(feed, "_DELAY", 1000)
    with engine.connect() as connector:
        engine.save(connector, chain(20))
        (arena,) = (path for path in connector.settings.dram_dir.rglob("arena*") if path.stat().st_size > 20 * SIZE)
        with arena.open("r+b") as file:
            file.seek(file.read(64 << 20).index(engine.kv(chain(20), 11).tobytes()))
            file.write(b"damage")
        settle(connector)
        assert (waiting(connector), dropped(connector), elsewhere(chain(20))) == (0, 9, 11)


def test_clear_takes_the_backlog_and_the_slice_in_flight_with_it(far, engine, monkeypatch):
    monkeypatch.setattr(feed, "_WORKERS", 1)
    with engine.connect() as connector:
        with holding(far) as reached:
            for name in range(3):
                engine.save(connector, chain(4, name))
            assert reached.acquire(timeout=60)
            (clearing := threading.Thread(target=connector.clear)).start()
            eventually(lambda: not waiting(connector))
        clearing.join()
    assert without_notices(far.objects) == []


def test_close_keeps_its_deadline_while_the_tier_hangs_and_says_what_was_left(far, engine, caplog):
    connector = engine.connect()
    with holding(far) as reached:
        engine.save(connector, chain(4))
        assert reached.acquire(timeout=60)
        connector.close(timeout=0.5)
    assert dropped(connector) == 4 and "packs was still behind at close" in caplog.text


@pytest.mark.parametrize("shared", ["packs", "attentionstore"])
@pytest.mark.parametrize("new_blocks", [7, 0])
def test_shared_tier_gets_back_a_head_each_time_it_loses_it(far, sdk, engine, shared, new_blocks):
    with engine.connect(backend=f"local,{shared}") as connector:
        for number in range(3):
            prefix = conversation(number, 5 + new_blocks)
            engine.save(connector, prefix, connector.lookup(prefix))
            settle(connector)
            assert elsewhere(prefix, shared) == 5 + new_blocks
            far.objects.clear()
            for block in sdk.folder().glob("*.block"):
                block.unlink()
            assert elsewhere(prefix, shared) == 0


def test_pack_lost_in_the_middle_of_a_long_head_comes_back(far, engine):
    with engine.connect() as connector:
        engine.save(connector, chain(60))
        settle(connector)
        del far.objects[far.name_of(connector, chain(60), 24)]
        engine.save(connector, chain(64), 60)
    assert elsewhere(chain(64)) == 64


def test_only_a_requests_first_save_checks_the_head(far, engine):
    prefix = chain(64)
    with engine.connect() as connector:
        for start in (0, 32):
            far.counted()
            engine.save(connector, prefix.head(start + 32), start)
            settle(connector)
            assert far.counted() == {"get": 1, "put": 4}


def test_chain_of_hashes_that_is_loaded_from_the_first_tier_reaches_the_later_one(far, engine):
    head = kvc.Prefix.from_hashes(list("abcdef"), BLOCK)
    with engine.connect(backend="local") as alone:
        engine.save(alone, head)
    with engine.connect() as connector:
        assert engine.load(connector, head).by_tier == {"dram": 6}
    assert elsewhere(head) == 6


def test_window_group_is_fed_with_its_holes(far, engine):
    engine = Engine(window=2 * BLOCK)
    table = [block if place in (4, 5, 18, 19) else None for place, block in enumerate(engine.compute(chain(20)))]
    with engine.connect(backend="local") as alone:
        alone.save(chain(6), table)
    with engine.connect() as connector:
        connector.save(chain(20), table, 6)
    with engine.connect(backend="packs") as other:
        assert [other.lookup(chain(20), limit=limit) for limit in (20, 19, 5)] == [20, 6, 0]


def test_feeding_does_not_wait_for_the_engines_lock(far, engine, tmp_path, monkeypatch):
    monkeypatch.setattr(feed, "_DELAY", 1000)
    (tmp_path / "lock").touch()
    with engine.connect(lock_file=tmp_path / "lock") as connector:
        engine.save(connector, chain(4))
        monkeypatch.setattr(engine_lock, "held", None)
        settle(connector)
        assert (waiting(connector), dropped(connector)) == (0, 0)


def test_only_one_request_is_tried_in_each_pause_while_the_tier_is_down(far, engine, monkeypatch):
    def refuse(verb, name):
        raise ConnectionRefusedError

    monkeypatch.setattr(feed, "_RETRY_PAUSE", 1000)
    with engine.connect() as connector:
        far.before = refuse
        for name in range(3):
            engine.save(connector, chain(2, name))
        eventually(lambda: metric(connector, "breaker_open", backend="packs"))
        (feeding,) = connector._session.feeds.values()
        for name in range(3, 30):
            engine.save(connector, chain(2, name))
        eventually(lambda: sum(entry.failures for entry in list(feeding._backlog)) == 4)
        with pytest.raises(AssertionError):
            eventually(lambda: sum(entry.failures for entry in list(feeding._backlog)) > 4, 0.2)
        assert waiting(connector) == 60


def test_each_awaited_save_of_a_request_restores_the_head(far, engine):
    with engine.connect() as connector:
        for start in (0, 10):
            far.objects.clear()
            connector.save(chain(20).head(start + 10), engine.compute(chain(20)), start, awaited=True)
            assert elsewhere(chain(20)) == start + 10
