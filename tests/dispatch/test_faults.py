"""The core's promises, with faults injected into the real `local` backend."""

import fcntl
import logging
import threading

import pytest

import kvconnector as kvc
from kvconnector.backend import Status
from kvconnector.dispatch.breaker import Breaker
from kvconnector.local.backend import LocalBackend
from tests.support import Engine, chain, eventually, metric, run


class Fault:
    """Runs `action(real, request)` in place of one of the backend's methods, until it is set to None."""

    def __init__(self, monkeypatch, verb, action):
        self.action, self.calls, real = action, 0, getattr(LocalBackend, verb)

        def replacement(backend, request):
            self.calls += 1
            return self.action(lambda: real(backend, request), request) if self.action else real(backend, request)

        monkeypatch.setattr(LocalBackend, verb, replacement)


class Stall:
    """Holds a call until it is released, then lets it go on as a late backend would."""

    def __init__(self):
        self.entered, self.released, self.finished = (threading.Event() for _ in range(3))

    def __call__(self, real, request):
        self.entered.set()
        self.released.wait(120)
        try:
            real()
        finally:
            self.finished.set()


def raising(error):
    def action(real, request):
        raise error

    return action


@pytest.fixture
def stall():
    yield (stall := Stall())
    stall.released.set()


@pytest.fixture
def engine():
    return Engine()


@pytest.fixture
def connector(engine):
    with engine.connect() as connector:
        engine.save(connector, chain(8))
        yield connector


def test_a_late_load_cannot_write_into_reused_blocks(monkeypatch, engine, connector, stall, fast_forward):
    Fault(monkeypatch, "load", stall)
    loading = connector.load_async(chain(8), engine.ids, timeout=100)
    assert stall.entered.wait(60)
    fast_forward(connector, 100)
    assert loading.result(60) == kvc.Transfer(0, 0, {}, "timeout")
    engine.memory[:] = 7
    stall.released.set()
    assert stall.finished.wait(60)
    assert (engine.memory == 7).all()


def test_a_late_save_cannot_store_another_requests_blocks(monkeypatch, engine, connector, stall, fast_forward):
    Fault(monkeypatch, "save", stall)
    saving = connector.save_async(chain(4, 1), engine.compute(chain(4, 1)), timeout=100)
    assert stall.entered.wait(60)
    fast_forward(connector, 100)
    assert saving.result(60).reason == "timeout"
    engine.compute(chain(4, 2))
    stall.released.set()
    assert stall.finished.wait(60)
    assert connector.lookup(chain(4, 1)) == 0


def test_what_arrived_before_the_deadline_counts(monkeypatch, engine, connector, stall, fast_forward):
    def three_blocks_then_stall(real, request):
        request.wanted = request.wanted[:3]
        real()
        fast_forward(connector, 100)
        stall.released.wait(120)

    Fault(monkeypatch, "load", three_blocks_then_stall)
    assert connector.load(chain(8), engine.ids, timeout=100) == kvc.Transfer(3, 48, {"dram": 3}, "timeout")


def test_a_save_in_flight_stays_with_the_old_weights(monkeypatch, engine, connector, stall):
    Fault(monkeypatch, "save", stall)
    saving = connector.save_async(chain(4, 1), engine.compute(chain(4, 1)))
    assert stall.entered.wait(60)
    connector.switch_model(kvc.ModelIdentity("version 2"))
    stall.released.set()
    assert saving.result().blocks == 4
    assert (connector.lookup(chain(4, 1)), connector.lookup(chain(8))) == (0, 0)
    with engine.connect() as other_deployment:
        assert engine.load(other_deployment, chain(4, 1)).blocks == 4


def test_a_backend_cannot_claim_a_block_that_it_did_not_verify(monkeypatch, engine, connector):
    Fault(monkeypatch, "load", lambda real, request: request.report(request.wanted, Status.OK))
    assert connector.load(chain(8), engine.ids) == kvc.Transfer(0, 0, {}, "unavailable")


def test_one_failed_save_is_counted_and_the_next_hundred_are_stored(monkeypatch, engine, connector):
    fault = Fault(monkeypatch, "save", raising(RuntimeError("broken")))
    assert engine.save(connector, chain(1, 1)).reason == "unavailable"
    assert fault.calls == metric(connector, "backend_faults_total", backend="local", kind="unavailable") == 1
    fault.action = None
    assert [engine.save(connector, chain(1, name)).blocks for name in range(2, 102)] == [1] * 100


def test_a_connection_error_is_retried_and_a_miss_is_not(monkeypatch, engine, connector):
    def twice(real, request):
        if fault.calls <= 2:
            raise ConnectionResetError
        real()

    fault = Fault(monkeypatch, "load", twice)
    assert (engine.load(connector, chain(8)).blocks, fault.calls) == (8, 3)
    assert (engine.load(connector, chain(8, 1)).reason, fault.calls) == ("miss", 4)


def test_the_breaker_spares_a_dead_store_and_hits_resume(monkeypatch, engine, connector, caplog):
    fault = Fault(monkeypatch, "load", raising(OSError("redis://me:secret@host is gone")))
    with caplog.at_level(logging.WARNING):
        assert {connector.load(chain(8), engine.ids).reason for _ in range(50)} == {"unavailable"}
    assert fault.calls < 10
    assert metric(connector, "breaker_open", backend="local") == 1
    assert caplog.messages == [
        "local: a load failed: redis://me:***@host is gone; run `kvconnector doctor` if this goes on"
    ]
    fault.action = None
    eventually(lambda: engine.load(connector, chain(8)).blocks == 8)
    assert metric(connector, "breaker_open", backend="local") == 0


def test_the_breaker_tells_reads_from_writes():
    now = [0.0]
    breaker = Breaker(lambda: now[0])
    for _ in range(3):
        breaker.failed("save")
    assert [breaker.admits(verb, 1) for verb in ("save", "load", "lookup")] == [False, True, True]
    for _ in range(3):
        breaker.succeeded("lookup")
        breaker.failed("load")
    assert [breaker.admits(verb, 1) for verb in ("load", "lookup")] == [False, True]
    now[0] = 10
    assert [breaker.admits("load", 1) for _ in range(2)] == [True, False]


def test_calls_that_hang_for_good_do_not_use_up_the_threads(monkeypatch, engine, connector, stall, fast_forward):
    fault = Fault(monkeypatch, "save", stall)
    hung = [connector.save_async(chain(1, name), engine.ids, timeout=100) for name in (1, 2)]
    eventually(lambda: fault.calls == 2)
    fast_forward(connector, 100)
    assert {future.result(60).reason for future in hung} == {"timeout"}
    fault.action = None
    assert engine.save(connector, chain(1, 3)).blocks == 1


def test_a_full_queue_drops_saves_while_loads_go_on(monkeypatch, engine, connector, stall):
    Fault(monkeypatch, "save", stall)
    saves = [connector.save_async(chain(1, name), [engine.ids[-1]], timeout=120) for name in range(1, 301)]
    dropped = [future.result() for future in saves if future.done()]
    assert {transfer.reason for transfer in dropped} == {"full"}
    assert 0 < len(dropped) == metric(connector, "saves_dropped_total")
    assert connector.load(chain(8), engine.ids).blocks == 8
    assert saves[100].cancel()
    stall.released.set()
    assert sum(future.result().blocks for future in saves if not future.cancelled()) == 299 - len(dropped)
    assert connector.lookup(chain(1, 101)) == 0


def test_a_process_with_a_hung_backend_still_exits():
    code = """
        import threading
        from kvconnector.local.backend import LocalBackend
        engine = Engine()
        connector = engine.connect()
        LocalBackend.load = lambda *_: threading.Event().wait()
        print(connector.load(chain(2), engine.ids, timeout=0.2).reason)
    """
    assert run(code).strip() == "timeout"


def test_connect_refuses_a_store_that_fails_its_warm_up(monkeypatch, engine):
    Fault(monkeypatch, "load", lambda real, request: None)
    with pytest.raises(kvc.BackendUnavailable, match=r"local.*warm-up"):
        engine.connect()


class TestEngineLock:
    @pytest.fixture
    def lock(self, tmp_path):
        with (tmp_path / "kv.lock").open("w") as file:
            yield file

    @pytest.fixture
    def connector(self, engine, lock):
        with engine.connect(lock_file=lock.name) as connector:
            engine.save(connector, chain(8))
            yield connector
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # raises if any path leaked the lock

    def test_nothing_is_touched_while_the_engine_holds_it(self, engine, lock, connector):
        fcntl.flock(lock, fcntl.LOCK_EX)
        engine.memory[:] = 7
        assert {connector.load(chain(8), engine.ids, timeout=1.1).reason for _ in range(3)} == {"timeout"}
        assert connector.save_async(chain(2, 1), engine.ids, timeout=0.2).result(60).reason == "timeout"
        assert (engine.memory == 7).all()
        assert connector.lookup(chain(8)) == 8
        waiting = connector.load_async(chain(8), engine.ids)
        fcntl.flock(lock, fcntl.LOCK_UN)
        assert waiting.result().blocks == 8

    def test_a_mismatch_raises_without_waiting_for_it(self, lock, connector):
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(ValueError, match="entries"):
            connector.save(chain(3), [0])

    def test_it_is_free_while_the_store_is_slow(self, monkeypatch, engine, lock, connector, stall):
        Fault(monkeypatch, "load", stall)
        loading = connector.load_async(chain(8), engine.ids)
        assert stall.entered.wait(60)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(lock, fcntl.LOCK_UN)
        stall.released.set()
        assert loading.result().blocks == 8

    def test_it_is_released_when_the_copy_raises(self, monkeypatch, engine, connector):
        monkeypatch.setattr("kvconnector.memory.host.HostCopy._step", lambda *_: 1 / 0)
        assert connector.load(chain(8), engine.ids).reason == "unavailable"

    def test_a_file_that_cannot_be_made_is_named(self, engine, tmp_path):
        with pytest.raises(kvc.ConfigError, match="KVC_LOCK_FILE"):
            engine.connect(lock_file=tmp_path / "missing" / "kv.lock")
