import pytest
from redis.crc import key_slot

import kvconnector as kvc
from kvconnector_redis.pool import Pool
from tests.plugins.valkey.server import node_flags, running
from tests.plugins.valkey.support import calls, large, names_of
from tests.support import MODEL, Engine, chain, eventually, without_notices


def errors(node, code):
    return node.client.info("errorstats").get(f"errorstat_{code}", {"count": 0})["count"]


@pytest.mark.parametrize("kind", ["server", "cluster"])
def test_a_long_lookup_takes_two_round_trips_for_each_shard_and_lists_nothing(request, kind, monkeypatch):
    servers = request.getfixturevalue(kind)
    nodes, shards = getattr(servers, "nodes", [servers]), [Engine(2048, 1, 8, shard=str(n)) for n in range(8)]
    for engine in shards:
        with engine.connect() as connector:
            assert connector.save(chain(2048), engine.ids).blocks == 2048
    with kvc.connect(MODEL, [engine.cache.layout for engine in shards]) as scheduler:
        trips, run = [], Pool.run

        def counting(pool, work, deadline):
            trips.extend([len(work)] if len(work[0][1].commands) > 4 else [])  # the catalog's are shorter
            return run(pool, work, deadline)

        monkeypatch.setattr(Pool, "run", counting)
        assert (scheduler.lookup(chain(2048)), trips) == (2048, [len(nodes)] * 16)
        assert (scheduler.lookup(chain(2048, 1)), len(trips)) == (0, 17)
    if kind == "server":
        assert not {"keys", "scan"} & calls(servers).keys()


@pytest.mark.parametrize(("make", "blocks"), [(Engine, 30), (lambda: large(12), 12)], ids=["whole", "split"])
def test_blocks_are_saved_and_loaded_while_their_slots_move(cluster, make, blocks):
    engine, prefix = make(), chain(blocks)
    with engine.connect() as connector:
        engine.save(connector, prefix)
        source, target, _ = sorted(cluster.nodes, key=lambda node: -len(node.names()))
        slots = {key_slot(name.encode()) for name in source.names()}
        asked, moved = errors(source, "ASK"), errors(source, "MOVED")
        with cluster.moving(slots, source, target) as move_keys:
            assert engine.load(connector, prefix).blocks == blocks
            move_keys()
            assert (connector.lookup(prefix), engine.load(connector, prefix).blocks) == (blocks, blocks)
            target.flush()
            assert connector.lookup(prefix) < blocks
            assert (engine.save(connector, prefix).blocks, engine.load(connector, prefix).blocks) == (blocks, blocks)
        assert engine.load(connector, prefix).blocks == blocks
        assert slots.isdisjoint(key_slot(name.encode()) for name in source.names())
        assert errors(source, "ASK") > asked and errors(source, "MOVED") > moved

        def is_redirected():
            before = errors(source, "MOVED")
            assert connector.lookup(prefix) == blocks
            return errors(source, "MOVED") > before

        eventually(lambda: not is_redirected())


def test_commands_cover_every_node(cluster, cli):
    with (engine := Engine(2500, 1, 100)).connect() as connector:
        engine.save(connector, chain(2500))
    cluster.limit(300 << 20, "allkeys-lru")
    limit = sum(node.client.info()["maxmemory"] for node in cluster.nodes)
    (tier,) = cli("stats", "--json").json["tiers"]
    assert (tier["blocks"], tier["bytes"], tier["capacity_bytes"]) == (2500, 2500 * 116, limit)
    for node in cluster.nodes:
        node.client.setrange(min(set(node.names()) & set(names_of(chain(2500), engine))), 0, b"damage")
    assert cli("verify").fails_with("3 bad blocks")
    assert (cli("clear", "--yes").status, without_notices(cluster.names())) == (0, [])


def test_a_lost_node_costs_misses_until_it_is_back(cluster):
    with (engine := Engine()).connect() as connector:
        engine.save(connector, chain(64))
        cluster.nodes[1].kill()
        try:
            assert engine.load(connector, chain(64)).reason == "unavailable"
        finally:
            cluster.nodes[1].start()
        eventually(lambda: engine.save(connector, chain(64)).blocks == engine.load(connector, chain(64)).blocks == 64)


def test_a_replica_takes_over_from_the_hung_node_that_the_url_names(use, tmp_path):
    quick = ["--cluster-node-timeout", 1000]
    with running(tmp_path, *quick, nodes=3) as cluster, running(tmp_path / "replica", *node_flags(), *quick) as replica:
        primary = use(cluster).nodes[0]
        cluster.add_replica(replica, primary)
        with (engine := Engine()).connect(timeout=2) as connector:
            eventually(lambda: engine.save(connector, chain(64)).blocks == 64)
            eventually(lambda: replica.names() == primary.names())
            primary.pause()
            assert engine.load(connector, chain(64)).blocks < 64
            eventually(lambda: engine.load(connector, chain(64)).blocks == 64)
            assert replica.client.info()["role"] == "master"


def test_a_node_that_is_in_no_cluster_yet_is_an_outage(use, tmp_path):
    with running(tmp_path, *node_flags()) as node, pytest.raises(kvc.BackendUnavailable, match="no slots assigned"):
        use(node)
        Engine().connect()


def test_a_user_who_may_not_see_the_slots_is_told(cluster, monkeypatch):
    for node in cluster.nodes:
        node.client.execute_command("ACL", "SETUSER", "blind", "on", ">word", "~*", "+@all", "-cluster")
    monkeypatch.setenv("VALKEY_URL", f"valkey://blind:word@127.0.0.1:{cluster.nodes[0].port}")
    with pytest.raises(kvc.ConfigError, match="did not answer CLUSTER SLOTS"):
        for _ in range(50):  # one warm-up in three has its block on the node that was asked
            Engine().connect().close()
