"""Servers with a limit on their memory."""

import pytest

from kvconnector_redis import renewal
from tests.cli import put
from tests.plugins.valkey.support import MIB, calls, large
from tests.support import Engine, chain, eventually


@pytest.mark.parametrize("kind", ["server", "cluster"])
def test_a_server_that_never_evicts_is_full_and_goes_on_serving(request, kind):
    servers = request.getfixturevalue(kind)
    with (engine := Engine(200, 1, 100_000)).connect() as connector:
        assert engine.save(connector, chain(4)).blocks == 4
        servers.limit(6 * MIB)
        saved = engine.save(connector, chain(200))
        assert (saved.reason, 4 < saved.blocks < 200) == ("full", True)
        assert engine.load(connector, chain(200)).blocks == saved.blocks
        servers.limit(None)
        assert engine.save(connector, chain(200)).blocks == 200


def test_a_server_with_lru_evicts_a_chains_tail_and_keeps_its_head(server):
    blocks, size = 400, 30_000
    with (engine := Engine(blocks, 1, size)).connect() as connector:
        server.limit(None, "allkeys-lru")
        assert engine.save(connector, chain(blocks)).blocks == blocks
        # One renewal, and then three quarters and a half of it again.
        eventually(lambda: calls(server).get("touch", 0) >= blocks * 9 // 4)
        server.client.config_set("maxmemory-samples", 64)  # with fewer, chance decides a test now and then
        server.limit(-blocks * size // 5, "allkeys-lru")
        eventually(lambda: server.client.info()["used_memory"] <= server.client.info()["maxmemory"])
        assert server.client.info()["evicted_keys"] >= blocks // 6
        assert blocks // 2 <= engine.load(connector, chain(blocks)).blocks < blocks


def test_a_renewal_reaches_every_part_of_a_split_block(server):
    with (engine := large()).connect() as writer:
        engine.save(writer, chain(2))
    with server.client.monitor() as monitor, engine.connect() as reader:
        engine.load(reader, chain(2))
        untouched = {name for name in server.names() if "{" in name}
        assert len(untouched) == 8
        while untouched:
            verb, _, name = monitor.next_command()["command"].partition(" ")
            untouched -= {name} if verb == "TOUCH" else set()


def test_a_renewal_that_comes_in_several_calls_repeats_only_its_heads(monkeypatch):
    monkeypatch.setattr(renewal, "_SAME_RENEWAL", 1000)
    monkeypatch.setattr(renewal, "_FIRST_DELAY", 0.001)
    touched, names = [], list(map(str, range(64)))
    renewals = renewal.Renewals(lambda some, deadline: touched.append(some), 60)
    with renewals._changed:  # keeps its thread from starting on the first half alone
        renewals.renew(names[:32], 0)
        renewals.renew(names[32:], 0)
    eventually(lambda: not renewals._has_thread)
    assert touched[2:] == [names[-count:] for count in (48, 32, 16, 8, 4, 2, 1)]


def test_counting_and_verifying_blocks_is_no_use_of_them(server, cli):
    put(chain(1))
    name = max(server.names(), key=server.client.strlen)
    server.client.restore(name, 0, server.client.dump(name), replace=True, idletime=1000)
    assert (cli("stats").status, cli("verify").status) == (0, 0)
    assert server.client.object("idletime", name) >= 1000


def test_a_long_load_does_not_pile_up_replies_in_the_server(server):
    with (engine := Engine(200, 1, 640 << 10)).connect() as connector:
        engine.save(connector, chain(200))
        server.client.config_set("min-string-size-avoid-copy-reply", 0)  # so that it copies them, as Redis does
        server.client.config_set("client-output-buffer-limit", f"normal {6 * MIB} 0 0")
        assert engine.load(connector, chain(200)).blocks == 200
    assert server.client.info()["client_output_buffer_limit_disconnections"] == 0
