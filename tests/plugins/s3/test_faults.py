"""A slow, dead or full store costs at most a recompute."""

import threading

import pytest

import kvconnector as kvc
from tests.plugins.s3.proxy import HANG, Cut, CutUpload
from tests.plugins.s3.test_objects import first
from tests.support import Engine, chain, eventually, run, spawn


def test_round_trips_are_whole_through_a_slow_link_with_503s(proxy):
    proxy.delay, proxy.busy_share = 0.03, 0.25
    engine = Engine(40, 4, 256 << 10)
    with engine.connect() as writer, engine.connect() as reader:
        assert engine.save(writer, chain(20)).blocks == 20
        assert engine.save(writer, chain(40), 20).blocks == 20
        assert reader.lookup(chain(40)) == engine.load(reader, chain(40)).blocks == 40
        assert reader.clear()
        assert reader.lookup(chain(40)) == 0
    assert {each.method for each in proxy.take() if each.status == 503} >= {"GET", "PUT"}


def test_a_load_goes_on_after_a_broken_connection(proxy):
    engine = Engine(12, 4, 256 << 10)
    with engine.connect() as connector:
        engine.save(connector, chain(12))
        proxy.take()
        proxy.fault = first(Cut(6 << 20))
        assert engine.load(connector, chain(12)).blocks == 12
        assert [each.method for each in proxy.take()] == ["GET", "GET"], "it took the cut for damage"


def test_a_save_whose_answer_is_lost_finds_its_own_pack(proxy):
    with (engine := Engine()).connect() as connector:
        proxy.take()
        proxy.fault = first(None, Cut())
        assert engine.save(connector, chain(5)).blocks == 5
        assert [each.status for each in proxy.take() if each.method == "PUT"] == [200, 412]
        assert engine.load(connector, chain(5)).blocks == 5


def test_a_bucket_at_its_quota_ends_saves_with_full_and_still_hits(server):
    with (engine := Engine()).connect() as connector:
        engine.save(connector, chain(5))
        server.set_quota(1000)
        assert engine.save(connector, chain(5, 1)).reason == "full"
        with engine.connect() as late:
            assert engine.load(late, chain(5)).blocks == 5
        server.set_quota(0)
        assert engine.save(connector, chain(5, 1)).blocks == 5


def test_a_killed_store_is_an_outage_and_its_blocks_hit_again_after_a_restart(server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.direct_url)
    with (engine := Engine()).connect() as connector:
        engine.save(connector, chain(5))
        server.kill()
        try:
            assert engine.load(connector, chain(5)).reason == "unavailable"
            with pytest.raises(kvc.BackendUnavailable, match=rf"{server.direct_url} failed \(Connection refused\)"):
                engine.connect()
        finally:
            server.start()
        eventually(lambda: engine.load(connector, chain(5)).blocks == 5)


def test_a_writer_killed_during_a_put_leaves_nothing(server, proxy):
    fault = CutUpload(20_000, threading.Event())
    with spawn("c = (e := Engine()).connect(); print(); input(); e.save(c, chain(5))") as writer:
        try:
            writer.stdout.readline()
            proxy.fault = lambda request: request.method == "PUT" and fault
            print(file=writer.stdin, flush=True)
            assert fault.reached.wait(120)
        finally:
            writer.kill()
    proxy.reset()
    assert server.names() == []
    with (engine := Engine()).connect() as connector:
        assert engine.save(connector, chain(5)).blocks == engine.load(connector, chain(5)).blocks == 5


def test_a_process_exits_cleanly_while_the_store_hangs(proxy, capfd):
    code = """
        connector = (engine := Engine()).connect(timeout=3600)
        print()
        input()
        connector.save_async(chain(5), engine.ids)
        input()
        connector.close(timeout=0.1)
    """
    with spawn(code) as process:
        try:
            process.stdout.readline()
            proxy.take()
            proxy.fault = lambda request: request.method == "PUT" and HANG
            print(file=process.stdin, flush=True)
            eventually(lambda: any(each.method == "PUT" for each in proxy.requests))
            process.communicate("\n", timeout=120)
        finally:
            process.kill()
    assert process.returncode == 0
    assert "panic" not in capfd.readouterr().err


def test_a_forked_child_and_its_own_child_connect_again(server):
    code = """
        import signal
        def generation(number):
            signal.alarm(200)
            with (engine := Engine()).connect() as connector:
                assert engine.save(connector, chain(3, number)).blocks == 3
                if number < 2:
                    if not os.fork():
                        generation(number + 1)
                        os._exit(0)
                    assert os.wait()[1] == 0
                print([engine.load(connector, chain(3, each)).blocks for each in range(4)])
        generation(0)
    """
    assert run(code).splitlines() == ["[3, 3, 3, 0]"] * 3


def test_a_program_that_uses_obstore_itself_can_fork_and_connect(server):
    code = """
        import obstore, signal
        from obstore.store import S3Store
        S3Store.from_url(os.environ["KVC_S3_URL"], client_options={"allow_http": True}).put("own", b"")
        if os.fork():
            sys.exit(os.wait()[1] != 0)
        signal.alarm(200)
        with (engine := Engine()).connect() as connector:
            print(engine.save(connector, chain(3)).blocks)
        assert sys.modules["obstore.exceptions"] is obstore.exceptions
    """
    assert run(code) == "3\n"
