"""The methods that PackedBackend asks of a store, against MinIO."""

import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvconnector.settings import Settings
from kvconnector_s3 import S3Backend
from kvconnector_s3 import backend as backend_module
from tests.plugins.s3.proxy import HANG, Cut, Refuse

NAME, PATIENCE = "a/b/c", 60


def write(backend, data, name=NAME, replace=False):
    backend.write_object(name, memoryview(data), PATIENCE, replace=replace)


def read(backend, offset=0, size=1 << 30, name=NAME, seconds=PATIENCE):
    with backend.open_object(name, offset, size, seconds) as stream:
        return stream.read()


def first(*faults):
    """A fault for each of the first requests, and then none."""
    left = iter(faults)
    return lambda request: next(left, None)


def test_a_range_ends_with_the_object(backend):
    write(backend, b"0123456789")
    write(backend, b"", "a/b/empty")
    assert [read(backend, *each) for each in [(2, 3), (8, 100), (10, 1), (99, 1)]] == [b"234", b"89", b"", b""]
    assert read(backend, name="a/b/empty") == b""
    with pytest.raises(FileNotFoundError):
        read(backend, name="a/b/absent")


def test_an_object_is_one_put_and_is_read_before_its_end_has_arrived(backend, proxy):
    write(backend, data := os.urandom(24 << 20), replace=True)
    assert [(each.method, each.query) for each in proxy.take()] == [("PUT", "")]
    proxy.fault = first(Cut(4 << 20, hangs=True))
    with backend.open_object(NAME, 0, len(data), PATIENCE) as stream:
        assert stream.read(1000) == data[:1000]


def test_only_one_of_many_writers_gets_a_name(backend):
    def wins(number):
        try:
            write(backend, bytes([number]) * (2 << 20))
        except FileExistsError:
            return False
        return True

    with ThreadPoolExecutor(8) as pool:
        (winner,) = [number for number, has_won in enumerate(pool.map(wins, range(8))) if has_won]
    assert read(backend, 0, 1) == bytes([winner])
    write(backend, b"new", replace=True)
    assert read(backend) == b"new"


def test_a_put_that_conflicts_with_one_in_progress_finds_the_name_taken(backend, proxy):
    proxy.fault = first(Refuse(409, "ConditionalRequestConflict"))
    with pytest.raises(FileExistsError):
        write(backend, b"x")


def test_a_store_that_refuses_conditional_puts_is_asked_before_each_put(backend, proxy):
    proxy.fault = lambda request: "if-none-match" in request.headers and Refuse(501, "NotImplemented")
    write(backend, b"first")
    with pytest.raises(FileExistsError):
        write(backend, b"second")
    assert [(each.method, each.status) for each in proxy.take()] == [
        ("PUT", 501),
        ("HEAD", 404),
        ("PUT", 200),
        ("HEAD", 200),
    ]
    assert read(backend) == b"first"


@pytest.mark.parametrize("answer", [(507, "XMinioStorageFull"), (403, "QuotaExceeded")])
def test_no_room_is_enospc_and_is_not_tried_again(backend, proxy, answer):
    proxy.fault = lambda request: Refuse(*answer)
    with pytest.raises(OSError) as caught:
        write(backend, b"x")
    assert (caught.value.errno, len(proxy.take())) == (errno.ENOSPC, 1)


def test_a_body_that_is_cut_short_is_an_error_and_not_a_short_object(backend, proxy):
    write(backend, bytes(1 << 20))
    proxy.fault = first(Cut(1000))
    with pytest.raises(ConnectionError):
        read(backend)


@pytest.mark.parametrize("fault", [HANG, Cut(1000, hangs=True), Refuse()], ids=["no answer", "no body", "503"])
def test_a_request_ends_by_its_own_time_limit_and_not_by_kvc_timeout(server, proxy, fault):
    """With the wrong limit this would take an hour, and so fail by pytest's timeout."""
    backend = S3Backend(Settings.load(timeout=3600))
    write(backend, bytes(1 << 20))
    proxy.fault = lambda request: fault
    with pytest.raises(TimeoutError):
        read(backend, seconds=0.3)
    backend.close()


def test_a_stream_is_not_read_past_its_deadline(backend, monkeypatch):
    write(backend, b"x")
    with backend.open_object(NAME, 0, 1, PATIENCE) as stream, monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda before=time.monotonic: before() + PATIENCE)
        with pytest.raises(TimeoutError):
            stream.read()


def test_503_is_tried_again_for_longer_than_other_errors(backend, proxy):
    proxy.fault = first(Refuse(), Refuse(429, "TooManyRequests"), Refuse(), Refuse())
    write(backend, b"x")
    assert [each.status for each in proxy.take()] == [503, 429, 503, 503, 200]
    proxy.fault = lambda request: Refuse(502, "BadGateway")
    with pytest.raises(ConnectionError, match="502"):
        read(backend)
    assert len(proxy.take()) == 3


def test_a_listing_goes_on_after_a_503_between_its_pages(backend, proxy, monkeypatch):
    monkeypatch.setattr(backend_module, "_PAGE_NAMES", 3)
    sizes = {f"a/b/{number}": number for number in range(6)}
    for name, size in {**sizes, "a/bb/other": 1}.items():
        write(backend, bytes(size), name)
    proxy.fault = first(None, Refuse())
    assert list(backend.list_object_sizes("a/b/", PATIENCE)) == list(sizes.items())
    assert backend.list_folders("a/", PATIENCE) == ["a/b/", "a/bb/"]
    assert backend.list_folders("none/", PATIENCE) == []
    backend.delete([*sizes, "a/b/absent"], PATIENCE)
    assert backend.list_folders("a/", PATIENCE) == ["a/bb/"]
