"""A real master, holder or client that is killed or paused."""

import os
import signal
import time
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

import kvconnector as kvc
from kvconnector_mooncake import MooncakeBackend
from tests.plugins.mooncake.support import children, hits_resume, kill, paused
from tests.support import Engine, chain, eventually, metric
from tests.without_catalog import without_catalog

__all__ = ["without_catalog"]


@contextmanager
def master_killed(cluster):
    kill(cluster.master)
    yield
    cluster.restart_master()


@contextmanager
def holder_killed(cluster):
    kill(cluster.holder)
    yield
    cluster.restart_master()  # sooner than it would forget the holder by itself
    cluster.restart_holder()


OUTAGES = {
    "master killed": master_killed,
    "master paused": lambda cluster: paused(cluster.master.pid),
}


@pytest.mark.parametrize("outage", OUTAGES)
def test_an_outage_after_the_lookup_costs_a_miss_opens_the_breaker_and_passes(start_cluster, monkeypatch, outage):
    monkeypatch.setattr(
        "kvconnector.dispatch.runner._AMPLE", 0
    )  # a call that starts late still counts against the store
    cluster, engine = start_cluster("64MB", "--client_ttl=600"), Engine()
    with engine.connect(timeout=1) as connector:
        hits_resume(engine, connector, chain(4))
        assert eventually(lambda: connector.lookup(chain(4))) == 4
        with OUTAGES[outage](cluster), monkeypatch.context() as patch:
            now = time.monotonic()
            patch.setattr(connector._session._tiers[0]._breaker, "_clock", lambda: now)  # so that no trial falls due
            for _ in range(3):
                loaded = engine.load(connector, chain(4))
                assert (loaded.blocks, loaded.reason in ("timeout", "unavailable")) == (0, True)
            assert metric(connector, "breaker_open", backend="mooncake") == 1
            assert engine.load(connector, chain(4)).reason == "unavailable"
            assert engine.save(connector, chain(4, name=1)).blocks == 0
        assert (engine.memory[:, engine.ids[4:]] == 0xEE).all()
        hits_resume(engine, connector, chain(4, name=1))


@pytest.mark.parametrize(
    "outage", [holder_killed, lambda cluster: paused(cluster.holder.pid)], ids=["killed", "paused"]
)
def test_an_outage_of_the_holder_costs_misses_without_opening_the_breaker_and_passes(start_cluster, outage):
    cluster, engine = start_cluster("64MB", "--client_ttl=600"), Engine()
    with engine.connect(timeout=6) as connector:
        hits_resume(engine, connector, chain(4))
        with outage(cluster):
            assert [engine.load(connector, chain(4)).reason for _ in range(4)] == ["miss"] * 4
            assert metric(connector, "breaker_open", backend="mooncake") == 0
        assert (engine.memory == 0xEE).all()
        hits_resume(engine, connector, chain(4, name=1))


def test_hits_resume_once_the_master_has_noticed_a_replaced_holder(start_cluster):
    cluster, engine = start_cluster("64MB", "--client_ttl=3"), Engine()
    with engine.connect() as connector:
        hits_resume(engine, connector, chain(4))
        cluster.restart_holder()
        assert engine.load(connector, chain(4)).blocks == 0
        hits_resume(engine, connector, chain(4))


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSEGV, signal.SIGSTOP])
def test_a_client_that_dies_or_hangs_is_replaced(cluster, blow, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # for a core dump
    engine = Engine()
    with engine.connect(timeout=1) as connector:
        hits_resume(engine, connector, chain(4))
        (client,) = children(cluster=cluster)
        os.kill(client, blow)

        def replaced():
            before = children(cluster=cluster)
            return engine.load(connector, chain(4)).blocks == 4 and client not in before

        eventually(replaced)
        eventually(lambda: len(children(cluster=cluster)) == 1)
        assert metric(connector, "backend_faults_total", backend="mooncake", kind="restart") >= 1
    assert not children(cluster=cluster)


def test_a_client_whose_puts_keep_failing_is_replaced(start_cluster):
    cluster, engine = start_cluster("64MB", "--client_ttl=600"), Engine()
    with engine.connect(timeout=3) as connector:
        (client,) = children(cluster=cluster)
        kill(cluster.holder)
        for _ in range(3):
            assert engine.save(connector, chain(4)).reason in ("unavailable", "timeout")
        eventually(lambda: client not in children(cluster=cluster))


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("MOONCAKE_METADATA_SERVER", "redis://{master}", "Unable to find metadata storage plugin redis"),
        ("MOONCAKE_METADATA_SERVER", "zookeeper://user:secret@{master}", "Unable to find metadata storage plugin"),
        ("MOONCAKE_MASTER", "redis://{master}", "Invalid HA backend entry"),
        ("MOONCAKE_PROTOCOL", "ascend", "Unsupported transport ascend"),
    ],
)
def test_a_setting_that_the_wheel_cannot_serve_is_named_with_the_cause(cluster, monkeypatch, variable, value, cause):
    monkeypatch.setenv(variable, value.format(master=cluster.environment["MOONCAKE_MASTER"]))
    with pytest.raises(kvc.ConfigError, match=f"{variable}=.*{cause}") as refusal:
        Engine().connect()
    assert "secret" not in str(refusal.value)
    assert not children(cluster=cluster)


def test_a_segment_that_cannot_be_allocated_is_named(cluster, monkeypatch):
    monkeypatch.setenv("MOONCAKE_GLOBAL_SEGMENT_SIZE", str(1 << 48))
    with pytest.raises(kvc.BackendUnavailable, match=r"MOONCAKE_GLOBAL_SEGMENT_SIZE=.*Failed to allocate"):
        Engine().connect()


def test_a_master_that_takes_connections_but_is_silent_is_named(cluster, monkeypatch):
    monkeypatch.setattr("kvconnector_mooncake.backend._LEAST_TO_JOIN", 2)
    address = cluster.environment["MOONCAKE_MASTER"]
    with paused(cluster.master.pid), pytest.raises(kvc.BackendUnavailable, match=f"{address} did not finish in 2 s"):
        Engine().connect(timeout=1)
    assert not children(cluster=cluster)


def test_tiers_fill_from_mooncake_and_serve_while_it_is_down(cluster):
    engine = Engine()
    with engine.connect() as elsewhere:
        engine.save(elsewhere, chain(4))
    with engine.connect(backend="local,mooncake") as connector, engine.connect() as elsewhere:
        assert engine.load(connector, chain(4)).by_tier == {"mooncake": 4}
        assert engine.load(connector, chain(4)).by_tier == {"dram": 4}
        with master_killed(cluster):
            assert engine.save(connector, chain(2, name=1)).blocks == 2
            assert engine.load(connector, chain(2, name=1)).by_tier == {"dram": 2}
            assert engine.load(connector, chain(4)).blocks == 4
        eventually(lambda: engine.save(connector, chain(3, name=2)).by_tier.get("mooncake") == 3, 90)
        assert eventually(lambda: engine.load(elsewhere, chain(3, name=2)).blocks) == 3


def test_tiers_start_without_mooncake_and_take_it_up_later(cluster, caplog):
    engine = Engine()
    kill(cluster.master)
    with engine.connect(backend="local,mooncake") as connector:
        assert "no Mooncake master answers" in caplog.text
        assert engine.save(connector, chain(3)).by_tier == {"dram": 3}
        cluster.restart_master()
        eventually(lambda: engine.save(connector, chain(3)).by_tier.get("mooncake") == 3, 90)


@pytest.fixture
def quarantined(monkeypatch):
    """The staging memory that the backend has given up on."""
    seen, quarantine = [], MooncakeBackend.quarantine
    monkeypatch.setattr(MooncakeBackend, "quarantine", lambda *both: (quarantine(*both), seen.append(both[1])))
    return seen


@pytest.mark.parametrize("timeout", [3, pytest.param(100, marks=pytest.mark.slow)])
def test_a_get_that_writes_after_it_failed_reaches_only_quarantined_staging(
    start_cluster, quarantined, monkeypatch, timeout
):
    """With the long timeout it is Mooncake that gives up, after a minute, and still writes."""
    monkeypatch.setattr("kvconnector_mooncake.client._OVERDUE", 600)
    monkeypatch.setattr("kvconnector_mooncake.backend._TO_AVOID_SILENT", 1)
    if timeout > 60:
        monkeypatch.setattr("kvconnector_mooncake.client._has_answer", lambda *_: True)  # so that no holder is probed
    for name in ("MC_TCP_STATUS_TIMEOUT_SEC", "MC_TCP_PROGRESS_TIMEOUT_SEC"):
        monkeypatch.setenv(name, "600")
    cluster, engine = start_cluster("64MB", "--client_ttl=600"), Engine(blocks=1, piece_bytes=2 << 20)
    with engine.connect() as connector:
        hits_resume(engine, connector, chain(1))
        engine.memory[:] = 0xEE
        with paused(cluster.holder.pid):
            loaded = connector.load(chain(1), engine.ids, timeout=timeout)
            assert (loaded.blocks, loaded.reason) == (0, "miss")
            staging = np.frombuffer(eventually(lambda: quarantined)[0], np.uint8)[: 8 << 20]
            staging[:] = 0
        eventually(staging.any)
        assert (engine.memory == 0xEE).all()
        eventually(lambda: engine.load(connector, chain(1)).blocks == 1)


def test_a_put_that_finishes_after_its_deadline_stores_its_own_bytes(cluster, quarantined, monkeypatch):
    monkeypatch.setattr("kvconnector_mooncake.client._OVERDUE", 600)
    engine, put = Engine(), MooncakeBackend.put
    with engine.connect() as connector:
        with ExitStack() as stall, monkeypatch.context() as patch:

            def late_put(backend, names, buffers, seconds):
                stall.enter_context(paused(cluster.master.pid))
                return put(backend, names, buffers, 0.2)

            patch.setattr(MooncakeBackend, "put", late_put)
            assert engine.save(connector, chain(4)).reason == "timeout"
        eventually(lambda: connector.lookup(chain(4)) == 4)
        loaded = engine.load(connector, chain(4))
        assert (loaded.blocks, loaded.reason) == (4, None)
    eventually(lambda: not np.frombuffer(quarantined[0], np.uint8).any())  # its pages go with the client


@pytest.mark.slow
def test_a_failed_put_that_lands_in_another_object_costs_a_miss_and_is_repaired(start_cluster, monkeypatch):
    for name in ("MC_TCP_STATUS_TIMEOUT_SEC", "MC_TCP_PROGRESS_TIMEOUT_SEC"):
        monkeypatch.setenv(name, "1")
    cluster = start_cluster("64MB", "--client_ttl=600")
    # The new objects take the large one's place. Each has a writer of its own, so they overtake the old bytes.
    large, engines = Engine(blocks=1, piece_bytes=2 << 20), [Engine(blocks=1, piece_bytes=64 << 10) for _ in range(4)]
    with ExitStack() as stack:
        failing = stack.enter_context(large.connect())
        writers = [(engine, stack.enter_context(engine.connect()), chain(1, n)) for n, engine in enumerate(engines)]
        for _ in range(40):
            hits_resume(large, failing, chain(1))
            failing.clear()
            with paused(cluster.holder.pid):
                assert failing.save(chain(1), large.ids).reason == "unavailable"
                saves = [connector.save_async(prefix, engine.compute(prefix)) for engine, connector, prefix in writers]
                time.sleep(0.3)  # so that the old bytes and the new all wait at the holder
            wait(saves)
            time.sleep(0.2)
            for engine, connector, prefix in writers:
                if engine.load(connector, prefix).reason == "corrupt":
                    assert np.isin(engine.memory, (0, 0xEE)).all(), "none of the object's bytes stayed in the engine"
                    assert engine.save(connector, prefix).blocks == engine.load(connector, prefix).blocks == 1
                    return
    pytest.fail("Mooncake never corrupted an object, so this shows nothing")
