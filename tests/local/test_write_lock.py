"""Writers get an index's lock in order of arrival, and give up early only on a holder that has stopped."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvconnector.local.blocks import within
from kvconnector.local.index import database
from kvconnector.local.index.database import Database
from kvconnector.local.index.write_queue import WriteQueue
from tests.support import eventually


@pytest.fixture
def open_index(tmp_path):
    """Each `Database` has its own connections and its own place in the queue, as another process would."""
    Database.create(tmp_path / "index.db", "CREATE TABLE turns (name);")
    return lambda: Database(tmp_path / "index.db", within(60))


def write(index, name):
    with index.writing(within(200)) as txn:
        txn.run("INSERT INTO turns VALUES (:name)", name=name)


def turns(index):
    with index.reading(within(60)) as txn:
        return txn.run("SELECT group_concat(name, '') FROM turns")


def test_waiters_go_in_order_and_the_last_holder_cannot_get_ahead_of_them(open_index, monkeypatch):
    for limit in ("_STALL_SECONDS", "_TURN_SECONDS"):
        monkeypatch.setattr(database, limit, 200)
    first = open_index()
    with ThreadPoolExecutor(4) as threads:
        with first.writing(within(60)):
            for name in "abcd":
                threads.submit(write, index := open_index(), name)
                eventually(lambda index=index: index._queue._ticket and WriteQueue(index._path.parent).ahead())
                time.sleep(0.01)
        write(first, "e")
    assert turns(first) == "abcde"


def test_a_stopped_waiter_loses_its_turn(open_index, tmp_path):
    (stopped := WriteQueue(tmp_path)).join()
    write(index := open_index(), "a")
    assert index._queue.ahead() is None
    assert open_index()._queue.ahead() == stopped._ticket


def test_a_queue_that_moves_is_waited_out_however_long_it_is(open_index, tmp_path, monkeypatch):
    monkeypatch.setattr(database, "_TURN_SECONDS", 10**6)
    busy, waiter, ahead = open_index(), open_index(), WriteQueue(tmp_path)
    clock, main, real_sleep = [time.monotonic()], threading.current_thread(), time.sleep

    def a_second_with_one_commit(seconds):
        if threading.current_thread() is not main:
            real_sleep(seconds)
            return
        clock[0] += 1
        with busy.reading(within(60)) as txn:
            txn.run("INSERT INTO turns VALUES ('a')")
        if len(turns(busy)) == 20:
            ahead.leave()

    ahead.join()
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(time, "sleep", a_second_with_one_commit)
    write(waiter, "b")
    assert turns(busy) == "a" * 20 + "b"


def test_a_holder_that_commits_nothing_is_given_up_on_before_the_deadline(open_index, monkeypatch):
    monkeypatch.setattr(database, "_STALL_SECONDS", 0.1)
    with open_index().writing(within(60)), pytest.raises(TimeoutError), open_index().writing(lambda: 10**6):
        pass
