"""Servers that die, hang or are slow, and clients that fork, exit or are killed."""

import socket
import threading
import time
from contextlib import closing, suppress

import pytest

import kvconnector as kvc
from kvconnector.backend import Status
from kvconnector.settings import Settings
from kvconnector_redis import ValkeyBackend
from tests.plugins.valkey.server import PASSWORD, running
from tests.plugins.valkey.support import MIB, large, names_of, paused
from tests.support import Engine, chain, eventually, run, spawn

NAME = "kvc1-" + "0" * 32 + "-" + "0" * 64


def test_a_dead_server_is_an_outage_that_names_it(server, cli):
    server.kill()
    with pytest.raises(kvc.BackendUnavailable, match=f"127.0.0.1:{server.port}.*check VALKEY_URL"):
        Engine().connect()
    assert cli("doctor").fails_with("valkey backend is unavailable", "refused")


def test_hits_resume_after_a_restart_and_no_log_has_the_password(use, tmp_path, caplog):
    caplog.set_level("DEBUG", "kvconnector")
    durable = running(tmp_path, "--appendonly", "yes", "--appendfsync", "always")
    with durable as server, (engine := use(server) and Engine()).connect() as connector:
        engine.save(connector, chain(8))
        server.kill()
        assert engine.load(connector, chain(8)).reason == "unavailable"
        server.start()
        eventually(lambda: engine.load(connector, chain(8)).blocks == 8)
    assert f"valkey (127.0.0.1:{server.port})" in caplog.text and PASSWORD not in caplog.text


def test_connections_that_the_server_closed_while_they_were_idle_cost_nothing(server):
    with closing(ValkeyBackend(Settings.load())) as backend:
        assert server.client.client_kill_filter(_type="normal", skipme=True) == 1
        assert backend.exists([NAME], 60) == [False]


def test_a_hung_server_frees_each_call_and_its_late_replies_reach_no_other(server):
    with closing(ValkeyBackend(Settings.load())) as backend:
        value, names = memoryview(bytearray(3 * MIB)), [f"{NAME[:-2]}{number}" for number in range(10, 30)]
        for call in (
            lambda: backend.get([NAME], [value], 0.1),
            lambda: backend.put(names, [value] * 20, 0.1),
            lambda: backend.exists([NAME], 0.1),
        ):
            assert backend.put([NAME], [memoryview(b"x")], 60) == [Status.OK]
            with paused(server):
                for _ in ("with a connection", "while it connects"):
                    with pytest.raises(TimeoutError):
                        call()
        assert backend.exists([NAME[:-1] + "f", NAME], 60) == [False, True]


def test_a_value_that_trickles_in_ends_at_the_deadline(monkeypatch):
    def serve(listener):
        with listener.accept()[0] as client, suppress(OSError):
            while b"GET\r" not in (request := client.recv(1 << 16)):
                client.sendall(b"-ERR unknown\r\n" * request.count(b"*"))
            client.sendall(b"$1000000\r\n")
            while True:
                client.sendall(b"x")
                time.sleep(0.01)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=serve, args=[listener], daemon=True)).start()
        monkeypatch.setenv("VALKEY_URL", f"valkey://127.0.0.1:{listener.getsockname()[1]}")
        with closing(ValkeyBackend(Settings.load())) as backend, pytest.raises(TimeoutError):
            backend.get([NAME], [memoryview(bytearray(1_000_000))], 0.3)
        thread.join()


@pytest.mark.parametrize("value", [b"", b"short", bytes(3 * MIB), None], ids=["empty", "short", "long", "list"])
def test_a_foreign_value_under_a_blocks_name_is_replaced(server, value):
    with (engine := Engine()).connect() as connector:
        engine.save(connector, chain(3))
        server.client.delete(name := names_of(chain(3), engine)[1])
        assert server.client.lpush(name, b"a list") if value is None else server.client.set(name, value)
        loaded = engine.load(connector, chain(3))
        assert (loaded.blocks, loaded.reason, engine.load(connector, chain(3), start=2).blocks) == (1, "corrupt", 1)
        assert (engine.save(connector, chain(3)).blocks, engine.load(connector, chain(3)).blocks) == (3, 3)


def test_a_writer_killed_between_two_parts_leaves_a_miss_and_nothing_for_good(server, cli):
    code = """
        from kvconnector_redis.connection import Connection
        connector = (engine := Engine(1, 1, 16 << 20)).connect()
        send, sent = Connection._send, []
        def send_and_stop(connection, data):
            sent.extend([data] if len(data) > 1 << 20 else [])
            if len(sent) == 4:
                send(connection, data[:1000])
                print("stopped")
                input()
            send(connection, data)
        Connection._send = send_and_stop
        engine.save(connector, chain(1))
    """
    with spawn(code) as writer:
        assert writer.stdout.readline() == "stopped\n"
        writer.kill()
    eventually(lambda: sum("{" in name for name in server.names()) == 3)
    with (engine := large(1, 16)).connect() as connector:
        assert (connector.lookup(chain(1)), engine.load(connector, chain(1)).reason) == (0, "miss")
        assert cli("verify").status == 0
        assert (engine.save(connector, chain(1)).blocks, engine.load(connector, chain(1)).blocks) == (1, 1)
    assert sum("{" in name for name in server.names()) == 10


def test_a_forked_child_connects_anew_and_leaves_its_parents_connections_alone(server):
    code = """
        with (engine := Engine()).connect() as parent:
            engine.save(parent, chain(8))
            if not (child := os.fork()):
                with engine.connect() as own:
                    print(engine.load(own, chain(8)).blocks, engine.save(own, chain(3, 1)).blocks)
                os._exit(0)
            os.waitpid(child, 0)
            print(engine.load(parent, chain(3, 1)).blocks)
    """
    assert run(code).split() == ["8", "3", "3"]


def test_a_process_exits_while_the_server_hangs(server, monkeypatch):
    monkeypatch.setenv("KVC_TIMEOUT", "1")
    code = """
        connector = (engine := Engine()).connect()
        engine.save(connector, chain(8))
        print("saved")
        input()
        connector.save_async(chain(8, 1), engine.ids)
    """
    with spawn(code) as process:
        assert process.stdout.readline() == "saved\n"
        with paused(server):
            process.communicate("\n")
    assert process.returncode == 0
