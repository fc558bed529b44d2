"""Blocks that are too large for one value."""

import pytest
from redis.crc import key_slot

from kvconnector_redis.connection import Connection
from tests.plugins.valkey.support import MIB, large, names_of
from tests.support import Engine, chain, without_notices

LIMIT = 4_000_000


def parts_of(servers, name):
    return [stored for stored in servers.names() if f"{name[-64:]}}}-" in stored]


def counted(cli):
    return [(row["blocks"], row["bytes"]) for row in cli("stats", "--json").json["tiers"]]


@pytest.mark.parametrize("size", [3_899_984, 3_899_985, 2 * (2 * MIB - 64) - 16, 5 * MIB, 16 * MIB, 64 * MIB])
def test_no_value_or_command_is_above_4_mb_and_the_commands_count_blocks(server, cli, size):
    server.client.config_set("commandlog-request-larger-than", LIMIT, "commandlog-reply-larger-than", LIMIT)
    server.client.config_set("client-query-buffer-limit", LIMIT)
    with (engine := Engine(1, 1, size)).connect() as connector:
        assert (engine.save(connector, chain(1)).blocks, connector.lookup(chain(2))) == (1, 1)
        assert engine.load(connector, chain(1)).blocks == 1
    assert MIB < max(map(server.client.strlen, server.names())) < LIMIT
    assert counted(cli) == [(1, size + 16)]
    assert "Every block is intact" in cli("verify").out
    logs = [server.client.execute_command("COMMANDLOG", "LEN", kind) for kind in ("large-request", "large-reply")]
    assert logs == [0, 0]
    assert (cli("clear", "--yes").status, without_notices(server.names())) == (0, [])


def test_the_parts_of_a_block_share_a_slot(cluster):
    with (engine := large()).connect() as connector:
        engine.save(connector, chain(2))
    for name in names_of(chain(2), engine):
        stored = [each for each in cluster.names() if name[-64:] in each]
        assert (len(stored), len({key_slot(each.encode()) for each in stored})) == (4, 1)


@pytest.mark.parametrize("lost", range(4), ids=["manifest", "first", "middle", "last"])
def test_a_lost_part_is_a_miss_that_any_save_repairs(server, cli, lost):
    with (engine := large()).connect() as connector:
        engine.save(connector, chain(2))
        tail = names_of(chain(2), engine)[1]
        server.client.delete([name for name in server.names() if tail[-64:] in name][lost])
        loaded = engine.load(connector, chain(2))
        assert (connector.lookup(chain(2)), loaded.blocks, loaded.reason) == (1, 1, "miss")
        assert (counted(cli), cli("verify").status) == ([(1, 5 * MIB + 16)], 0)
        with engine.connect() as other:
            assert engine.save(other, chain(2)).blocks == 2
        assert engine.load(connector, chain(2)).blocks == 2


HARMS = {
    "flipped": lambda client, part: client.setrange(part, 9, b"damage"),
    "shortened": lambda client, part: client.set(part, b"short"),
    "lengthened": lambda client, part: client.append(part, bytes(3 * MIB)),
    "manifest": lambda client, part: client.set(part.partition("}")[0] + "}", b"99999999999999999 x"),
    "type": lambda client, part: client.delete(part) and client.lpush(part, b"a list"),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_damaged_part_is_found_by_verify_and_by_a_load(server, cli, harm):
    with (engine := large(1)).connect() as connector:
        (name,) = names_of(chain(1), engine)
        engine.save(connector, chain(1))
        HARMS[harm](server.client, parts_of(server, name)[1])
        assert cli("verify").fails_with("1 bad block,")
        assert engine.load(connector, chain(1)).reason == "corrupt"
        assert (engine.save(connector, chain(1)).blocks, engine.load(connector, chain(1)).blocks) == (1, 1)
        HARMS[harm](server.client, parts_of(server, name)[1])
        assert (cli("verify", "--drop").status, connector.lookup(chain(1))) == (0, 0)


def test_two_writers_with_different_bytes_leave_one_whole_block(server, monkeypatch):
    """The second writes the whole block after the first has sent one part."""
    first, second, send = large(1), large(1), Connection._send_round
    with first.connect() as one, second.connect() as other:
        rounds = []

        def send_and_let_the_other_write(connection, pipeline, asking):
            rounds.extend(buffer for buffer in pipeline.buffers if len(buffer) > MIB)
            if len(rounds) == 2:
                rounds.append(None)
                assert second.save(other, chain(1)).blocks == 1
            send(connection, pipeline, asking)

        monkeypatch.setattr(Connection, "_send_round", send_and_let_the_other_write)
        first.memory[:] = 1
        assert one.save(chain(1), [0]).blocks == 1
        assert None in rounds
        assert other.load(chain(1), [0]).blocks == 1
    assert (second.memory == 1).all()
    assert len(parts_of(server, names_of(chain(1), first)[0])) == 3


def test_a_block_that_does_not_fit_leaves_no_parts(server):
    with (engine := large(1, 16)).connect() as connector:
        server.limit(8 * MIB)
        assert engine.save(connector, chain(1)).reason == "full"
    assert parts_of(server, names_of(chain(1), engine)[0]) == []
