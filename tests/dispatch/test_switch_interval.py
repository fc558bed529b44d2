"""A load shortens Python's thread switch interval, and leaves it as it found it."""

import sys
import threading
from contextlib import closing

import pytest

from kvconnector.base.parallel import for_each
from kvconnector.base.switch_interval import short_interval
from kvconnector.base.threads import ThreadPool
from kvconnector.local.backend import LocalBackend
from tests.support import Engine, chain, eventually, run

USUAL = 0.004


@pytest.fixture
def connector():
    before = sys.getswitchinterval()
    sys.setswitchinterval(USUAL)
    with Engine().connect() as connector:
        yield connector
    sys.setswitchinterval(before)


def test_it_is_short_until_the_last_load_has_ended(connector, monkeypatch):
    turns = threading.Semaphore(0)
    monkeypatch.setattr(LocalBackend, "load", lambda *_: turns.acquire(timeout=120))
    connector.load_async(chain(1), [0])
    turns.release()
    turns.release()
    connector.load(chain(1), [1])
    eventually(lambda: sys.getswitchinterval() == USUAL)
    loads = [connector.load_async(chain(1), [block]) for block in range(2)]
    turns.release()
    eventually(lambda: any(load.done() for load in loads))
    assert sys.getswitchinterval() < USUAL / 10
    turns.release()
    eventually(lambda: sys.getswitchinterval() == USUAL)
    with pytest.raises(ValueError, match="block id"):
        connector.load(chain(1), [-1])
    assert sys.getswitchinterval() == USUAL


def test_it_grows_with_the_threads_that_work_in_parallel(connector):
    seen = []
    together = threading.Barrier(32, lambda: seen.append(sys.getswitchinterval()), timeout=120)
    with closing(ThreadPool("test", 32, 32)) as pool:
        with short_interval.held():
            for_each(pool, range(32), lambda _: together.wait() >= 0, 32)
            seen.append(sys.getswitchinterval())
        for_each(pool, range(32), lambda _: together.wait() >= 0, 32)
    assert seen == pytest.approx([800e-6, 50e-6, USUAL])


def test_an_interval_that_the_program_sets_during_a_load_stays(connector, monkeypatch):
    monkeypatch.setattr(LocalBackend, "load", lambda *_: sys.setswitchinterval(0.002))
    connector.load(chain(1), [0])
    assert sys.getswitchinterval() == 0.002


def test_a_child_forked_during_a_load_has_the_usual_interval():
    code = """
        import threading
        from kvconnector.local.backend import LocalBackend
        with Engine().connect() as connector:
            forked = threading.Event()
            LocalBackend.load = lambda *_: forked.wait()
            connector.load_async(chain(1), [0])
            if not os.fork():
                print(sys.getswitchinterval())
                os._exit(0)
            os.wait()
            print(sys.getswitchinterval() < 0.001)
            forked.set()
    """
    assert run(code).split() == ["0.005", "True"]
