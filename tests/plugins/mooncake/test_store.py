"""What the backend keeps in a real Mooncake Store, and how it meets the store's quirks."""

import itertools
import logging
import socket
import subprocess
import sys

import pytest

import kvconnector as kvc
from kvconnector_mooncake import throwaway_cluster
from tests.plugins.mooncake.support import children, kill, raw_client, rewrite, stored_names
from tests.support import MODEL, Engine, chain, eventually, without_notices
from tests.without_catalog import without_catalog

__all__ = ["without_catalog"]


def names_in_order(cluster, engine, connector, blocks):
    names = []
    for count in range(1, blocks + 1):
        engine.save(connector, chain(count))
        names += stored_names(cluster).difference(names)
    return names


def test_warm_up_leaves_nothing_and_a_block_is_one_object(cluster):
    engine = Engine()
    with engine.connect() as connector:
        assert not stored_names(cluster)
        engine.save(connector, chain(5))
        assert len(stored_names(cluster)) == 5


def test_clearing_touches_only_our_namespace(cluster):
    engine = Engine()
    raw_client("assert client.put('another program', b'x') == 0")
    with engine.connect(namespace=".*") as ours, engine.connect(namespace="theirs") as theirs:
        engine.save(theirs, chain(3))
        before = stored_names(cluster)
        engine.save(ours, chain(4))
        assert ours.lookup(chain(4)) == 4  # which leases them
        assert ours.clear()
        assert set(without_notices(stored_names(cluster), ".*")) == before
        assert engine.load(theirs, chain(3)).blocks == 3


def test_one_save_by_another_client_replaces_objects_damaged_in_any_way(cluster):
    engine = Engine()
    with engine.connect() as reader, engine.connect() as writer:
        names = names_in_order(cluster, engine, writer, 8)
        rewrite(names[2:6], "[value[:-1], value + b'x', value[::-1], b'\\0' * 9 + value[9:]][names.index(name)]")
        loaded = engine.load(reader, chain(8))
        assert (loaded.blocks, loaded.reason) == (2, "corrupt")
        assert stored_names(cluster) == {*names[:2], *names[6:]}
        assert engine.save(writer, chain(8)).blocks == 8
        assert engine.load(reader, chain(8)).blocks == 8


def test_a_block_that_a_dead_writer_had_claimed_is_really_stored(cluster):
    engine = Engine()
    with engine.connect() as connector:
        names = names_in_order(cluster, engine, connector, 3)
        connector.clear()
        claim = """
            assert client.batch_put_session_start(names, [16400]) == [0]
            assert (client.put(names[0], b"x"), client.is_exist(names[0])) == (0, 0), "the hazard is there"
        """
        raw_client(claim, names[1])
        assert engine.save(connector, chain(3)).blocks == 3
        assert engine.load(connector, chain(3)).blocks == 3


def test_thousands_of_small_blocks_from_several_threads_do_not_wedge_the_client(cluster):
    engine, prefix = Engine(blocks=4800, pieces=2, piece_bytes=64), chain(1200)
    with engine.connect() as connector:
        assert engine.save(connector, prefix).blocks == 1200
        tables = [engine.ids[first : first + 1200] for first in range(0, 4800, 1200)]
        loads = [connector.load_async(prefix, table) for table in tables]
        assert [load.result().blocks for load in loads] == [1200] * 4
    assert all((engine.memory[:, table] == engine.memory[:, tables[0]]).all() for table in tables)
    assert engine.holds(prefix, range(1200))


@pytest.mark.parametrize(
    ("cores", "long_trip", "in_flight"), [(1, 600, (4, 4)), (1 << 20, 0, (2, 2)), (1 << 20, 600, (1, 2))]
)
def test_blocks_come_back_with_as_many_batches_in_flight_as_suit_the_host(
    cluster, monkeypatch, cores, long_trip, in_flight
):
    monkeypatch.setattr("kvconnector_mooncake.backend._MANY_CORES", cores)
    monkeypatch.setattr("kvconnector_mooncake.backend._LONG_ROUND_TRIP", long_trip)
    engine = Engine(blocks=40, piece_bytes=256 << 10)
    with engine.connect() as connector:
        (backend,) = (tier._backend for tier in connector._session._tiers)
        assert (backend.gets_in_flight, backend.puts_in_flight) == in_flight
        assert engine.save(connector, chain(40)).blocks == engine.load(connector, chain(40)).blocks == 40


def test_objects_that_cross_registered_pieces_come_back(cluster, monkeypatch):
    monkeypatch.setenv("MC_MAX_MR_SIZE", "1048576")
    engine = Engine(blocks=9, pieces=3, piece_bytes=700_001)
    with engine.connect() as connector:
        assert engine.save(connector, chain(8)).blocks == 8
        loaded = engine.load(connector, chain(9))
        assert (loaded.blocks, loaded.reason) == (8, "miss")


def test_a_chain_that_overfills_the_pool_keeps_its_head_and_reports_only_that(start_cluster):
    start_cluster("32MB", "--default_kv_lease_ttl=600000")
    engine = Engine(piece_bytes=256 << 10)
    with engine.connect() as connector:
        saved = engine.save(connector, chain(64))
        assert (20 < saved.blocks < 32, saved.reason) == (True, "full")
        assert engine.load(connector, chain(64)).blocks == saved.blocks


@pytest.mark.parametrize("last_use", ["save", "lookup", "load"])
def test_a_full_pool_evicts_tails_before_heads(start_cluster, last_use):
    cluster, engine = start_cluster("32MB", "--default_kv_lease_ttl=1000"), Engine(piece_bytes=256 << 10)
    with engine.connect() as connector:
        for end in range(4, 25, 4):  # as a chunked prefill saves it
            assert engine.save(connector, chain(end), start=end - 4).blocks == 4
    names = stored_names(cluster)
    with engine.connect() as connector:
        assert last_use != "lookup" or connector.lookup(chain(24)) == 24
        assert last_use != "load" or eventually(lambda: engine.load(connector, chain(24)).blocks == 24)
    with engine.connect() as connector:
        others = itertools.count(1)
        eventually(lambda: (engine.save(connector, chain(1, next(others))), len(names & stored_names(cluster)))[1] < 19)
        eventually(lambda: 0 < connector.lookup(chain(24)) == len(names & stored_names(cluster)), 10)


def test_a_pool_with_no_room_is_full_and_not_down(start_cluster):
    start_cluster("16MB")
    engine = Engine(blocks=1, piece_bytes=5 << 20)
    with engine.connect() as connector:
        assert [engine.save(connector, chain(1)).reason for _ in range(4)] == ["full"] * 4


def test_given_memory_outlives_the_client_but_not_the_connector(cluster, monkeypatch):
    monkeypatch.setattr("kvconnector_mooncake.client._TO_LEAVE", 60)  # a holder that is killed stays listed
    kill(cluster.holder)
    cluster.restart_master()
    engine = Engine()
    monkeypatch.setenv("MOONCAKE_GLOBAL_SEGMENT_SIZE", "64MB")
    with kvc.connect(MODEL, engine.cache.layout) as scheduler:
        (scheduler_client,) = children(cluster=cluster)
        with engine.connect() as connector:
            assert len(children(cluster=cluster)) == 3
            engine.save(connector, chain(3))
            (backend,) = (tier._backend for tier in connector._session._tiers)
            backend._client._run.process.popen.kill()
            assert eventually(lambda: engine.load(connector, chain(3)).blocks) == 3
            assert scheduler.lookup(chain(3)) == 3
        assert children(cluster=cluster) == {scheduler_client}
        assert scheduler.lookup(chain(3)) == 0


def test_a_connector_opened_for_lookups_gives_memory_once_it_saves(cluster, monkeypatch):
    kill(cluster.holder)
    cluster.restart_master()
    monkeypatch.setenv("MOONCAKE_GLOBAL_SEGMENT_SIZE", "64MB")
    engine = Engine()
    with kvc.connect(MODEL, engine.cache.layout) as bare, bare.with_cache(engine.cache) as connector:
        assert engine.save(connector, chain(3)).blocks == engine.load(connector, chain(3)).blocks == 3
        assert len(children(cluster=cluster)) == 2
    assert not children(cluster=cluster)


def test_a_killed_holder_that_is_still_listed_stops_neither_warm_up_nor_saves(start_cluster, monkeypatch):
    kill(start_cluster("64MB", "--client_ttl=600").holder)
    monkeypatch.setenv("MOONCAKE_GLOBAL_SEGMENT_SIZE", "64MB")
    engine = Engine()
    with engine.connect() as connector:
        assert engine.save(connector, chain(8)).blocks == engine.load(connector, chain(8)).blocks == 8


def test_a_block_whose_holder_cannot_be_reached_is_not_taken_for_damaged(start_cluster, monkeypatch):
    cluster, engine = start_cluster("64MB", "--client_ttl=600"), Engine()
    with engine.connect() as writer:
        engine.save(writer, chain(2))
    kill(cluster.holder)
    monkeypatch.setenv("MOONCAKE_GLOBAL_SEGMENT_SIZE", "64MB")
    with engine.connect() as stranger:
        assert engine.load(stranger, chain(2)).reason == "miss"
    assert len(stored_names(cluster)) == 2


def test_by_default_memory_is_given_only_to_a_pool_that_has_none(cluster, monkeypatch, caplog):
    monkeypatch.delenv("MOONCAKE_GLOBAL_SEGMENT_SIZE")
    engine = Engine()
    with engine.connect():
        assert len(children(cluster=cluster)) == 1
        assert not stored_names(cluster)
    kill(cluster.holder)
    cluster.restart_master()
    with engine.connect() as connector:
        assert "gives it 1 GiB" in caplog.text
        assert engine.save(connector, chain(3)).blocks == engine.load(connector, chain(3)).blocks == 3


def test_a_metadata_server_can_stand_in_for_the_handshake(monkeypatch, caplog):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "mooncake.http_metadata_server", "--host=127.0.0.1", f"--port={port}"]
    engine = Engine()
    caplog.set_level(logging.DEBUG, "kvconnector")
    with subprocess.Popen(command) as server, throwaway_cluster("16MB") as cluster:
        try:
            eventually(lambda: is_listening(port), 60)
            kill(cluster.holder)
            cluster.restart_master()
            url = f"http://127.0.0.1:{port}/metadata"
            variables = {"MOONCAKE_METADATA_SERVER": url, "MOONCAKE_GLOBAL_SEGMENT_SIZE": "64MB"}
            for name, value in (cluster.environment | variables).items():
                monkeypatch.setenv(name, value)
            with engine.connect(backend="mooncake", timeout=60) as connector:
                assert engine.save(connector, chain(3)).blocks == engine.load(connector, chain(3)).blocks == 3
        finally:
            server.kill()
    assert f"metadata_server={url}" in caplog.text


def is_listening(port):
    with socket.socket() as link:
        return link.connect_ex(("127.0.0.1", port)) == 0


def test_pool_gets_the_head_that_only_local_had(cluster):
    engine = Engine()
    with engine.connect(backend="local") as alone:
        engine.save(alone, chain(5))
    with engine.connect(backend="local,mooncake") as connector:
        assert engine.save(connector, chain(9), 5).by_tier == {"dram": 4, "mooncake": 4}
    with engine.connect() as elsewhere:
        assert engine.load(elsewhere, chain(9)).by_tier == {"mooncake": 9}
