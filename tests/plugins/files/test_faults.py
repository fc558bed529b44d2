"""Writers that die or stop, and mounts that fail."""

import errno
import os
import signal
import time
from pathlib import Path

import pytest

import kvconnector as kvc
from kvconnector_files import backend
from kvconnector_files.drafts import Draft
from kvconnector_files.scan import Scan
from tests.plugins.files.server import running
from tests.plugins.files.support import (
    MIB,
    backend_of,
    counted_bytes,
    host,
    hosts,
    large_engine,
    on_host,
    settle,
    stop_in,
    taken_bytes,
)
from tests.support import Engine, chain, eventually, spawn

YEAR = 365 * 86400


def save_and_stop(owner, method, reached):
    engine = large_engine(4)
    with engine.connect(files_size="10m") as connector:
        stop_in(owner, method, reached)
        engine.save(connector, chain(4, 100))
        settle(connector)


def save(name):
    with (engine := large_engine(1)).connect(files_size="10m") as connector:
        assert engine.save(connector, chain(1, name)).blocks == 1


def await_stop(process, reached):
    assert reached.wait(60)
    eventually(lambda: Path(f"/proc/{process.pid}/stat").read_text().rpartition(") ")[2][0] == "T")


def age(paths, seconds=31):
    for path in paths:
        os.utime(path, (time.time() - seconds,) * 2)


def test_draft_of_a_killed_writer_is_cleared_by_the_file_systems_clock(folder):
    with host(save_and_stop, Draft, "fill", reached := hosts.Event()) as writer:
        await_stop(writer, reached)
    assert writer.exitcode == -signal.SIGKILL
    (draft,) = folder.drafts()
    on_host(save, 0, clock=YEAR)
    assert draft.stat().st_size > 4 * MIB, "a draft that may be alive was deleted"
    age([draft])
    on_host(save, 1, clock=-YEAR)
    assert folder.drafts() == []
    with Engine().connect() as connector:
        assert counted_bytes(connector) == taken_bytes(folder) < 3 * MIB


@pytest.mark.parametrize(("owner", "method"), [(Draft, "fill"), (Scan, "_clear_drafts")], ids=["writing", "scanning"])
def test_stopped_process_blocks_nobody_and_harms_nothing_when_it_goes_on(folder, owner, method):
    engine = large_engine(4)
    with host(save_and_stop, owner, method, reached := hosts.Event()) as stopped:
        await_stop(stopped, reached)
        with engine.connect(files_size="10m") as connector:
            for name in range(6):
                age(folder.drafts() if name == 3 else ())
                assert engine.save(connector, chain(4, name)).blocks == 4
                assert folder.stored_bytes() <= 10 * MIB
            settle(connector)
            os.kill(stopped.pid, signal.SIGCONT)
            stopped.join()
            assert stopped.exitcode == 0
            assert folder.drafts() == []
            assert taken_bytes(folder) <= counted_bytes(connector) <= 10 * MIB
            assert engine.load(connector, chain(4, 100)).reason != "corrupt"


def test_hosts_that_cache_misses_share_blocks_whatever_the_servers_clock(base):
    engine = Engine()
    with running(base, fuse=True, cache_seconds=0.2) as here, running(base, fuse=True, cache_seconds=0.2) as there:
        for mount in (here, there):
            mount.set(clock_offset=-YEAR * 10**9, latency=0.001)
        with (
            engine.connect(backend="files", files_dir=here.path) as writer,
            engine.connect(backend="files", files_dir=there.path) as reader,
        ):
            assert reader.lookup(chain(8)) == 0
            assert engine.save(writer, chain(8)).blocks == 8
            eventually(lambda: engine.load(reader, chain(8)).blocks == 8)


def test_lookup_lists_nothing_and_writes_nothing(mount):
    with (engine := Engine()).connect() as connector:
        engine.save(connector, chain(8))
        settle(connector)
        before = mount.calls()
        assert (connector.lookup(chain(8)), connector.lookup(chain(8, 1))) == (8, 0)
        made = {call for call, count in mount.calls().items() if count != before.get(call)}
        assert made == {"getattr", "open", "read"}


def test_pack_that_another_host_deletes_during_a_load_is_a_miss(mount, monkeypatch, caplog):
    readinto = backend._PackFile.readinto

    def delete_and_read(file, buffer):
        if len(buffer) >= MIB:
            mount.packs()[0].unlink()
        return readinto(file, buffer)

    with (engine := large_engine(2)).connect() as connector:
        engine.save(connector, chain(2))
        monkeypatch.setattr(backend._PackFile, "readinto", delete_and_read)
        loaded = engine.load(connector, chain(2))
    assert (loaded.blocks, loaded.reason, caplog.messages) == (0, "miss", [])


@pytest.mark.parametrize("error", [errno.EIO, errno.ESTALE, errno.ENOSPC], ids=errno.errorcode.get)
def test_random_errors_give_no_wrong_block_and_break_no_limit(mount, error):
    engine, reasons = Engine(16), set()
    with engine.connect(files_size="1m") as connector:
        mount.fail(error, share=0.01)
        for name in range(12):
            reasons |= {engine.save(connector, chain(16, name)).reason, engine.load(connector, chain(16, name)).reason}
            assert mount.stored_bytes() <= MIB
        mount.heal()
        eventually(
            lambda: engine.save(connector, chain(16, 30)).blocks == engine.load(connector, chain(16, 30)).blocks == 16
        )
    assert "corrupt" not in reasons


@pytest.mark.parametrize("error", [errno.EIO, errno.ESTALE], ids=errno.errorcode.get)
def test_pack_is_counted_when_its_link_works_but_reports_an_error(folder, monkeypatch, error):
    link = os.link

    def link_and_lose_the_reply(*names, **folders):
        link(*names, **folders)
        raise OSError(error, os.strerror(error))

    with (engine := Engine()).connect() as connector:
        monkeypatch.setattr(os, "link", link_and_lose_the_reply)
        assert engine.save(connector, chain(4)).blocks == 4
        assert counted_bytes(connector) == taken_bytes(folder) > 0


def test_failing_reads_are_an_outage_and_delete_nothing(mount):
    with (engine := Engine()).connect() as connector:
        engine.save(connector, chain(4))
        mount.fail(errno.EIO, "read")
        assert engine.load(connector, chain(4)).reason == "unavailable"
        mount.heal()
        assert engine.load(connector, chain(4)).blocks == 4


def test_hits_resume_after_a_new_mount_and_nothing_is_written_below_it(mount):
    with (engine := Engine()).connect() as connector:
        engine.save(connector, chain(4))
        mount.kill()
        assert engine.load(connector, chain(4)).reason == "unavailable"
        with pytest.raises(kvc.BackendUnavailable, match="not connected"):
            engine.connect()
        mount.stop()
        assert engine.save(connector, chain(4, 1)).reason == "unavailable"
        assert list(mount.path.iterdir()) == []
        mount.start()
        eventually(lambda: engine.load(connector, chain(4)).blocks == 4)


def test_save_that_hangs_in_a_write_blocks_no_load(mount):
    with (engine := Engine()).connect() as connector:
        engine.save(connector, chain(4))
        mount.hang("write")
        assert connector.save(chain(4, 1), engine.compute(chain(4, 1)), timeout=0.2).reason == "timeout"
        assert engine.load(connector, chain(4)).blocks == 4
        mount.heal()
        assert engine.save(connector, chain(4, 1)).blocks == engine.load(connector, chain(4, 1)).blocks == 4
        eventually(lambda: not mount.drafts())


def test_hung_mount_holds_up_neither_connect_nor_close_nor_exit(mount):
    code = """
        import threading
        from kvconnector.dispatch import runner
        from kvconnector_files import backend
        from tests.plugins.files.support import settle
        engine = Engine()
        closed, left_open = engine.connect(timeout=0.2), engine.connect(timeout=0.2)
        # A call that the daemon has accepted cannot be killed, so none may be running when it is paused.
        settle(closed), settle(left_open)
        eventually(lambda: not any("near-miss" in thread.name for thread in threading.enumerate()))
        print("connected")
        input()
        backend._LEAST_TO_OPEN = runner._LEAST_TO_CLOSE = 0.2
        assert engine.load(closed, chain(4)).reason == engine.save(left_open, chain(4)).reason == "timeout"
        closed.close()
        try:
            engine.connect(timeout=0.2)
        except kvc.BackendUnavailable as error:
            print(error)
    """
    with spawn(code) as process:
        try:
            assert process.stdout.readline() == "connected\n"
            mount.pause()
            output, _ = process.communicate("\n", timeout=60)
        finally:
            mount.resume()
            process.kill()
    assert process.returncode == 0 and "gave no answer" in output


def test_forked_child_connects_again(folder):
    on_host(fork_and_save)
    with (engine := Engine()).connect() as connector:
        assert engine.load(connector, chain(4, 1)).blocks == 4
        assert backend_of(connector).health().used_bytes == taken_bytes(folder)


def fork_and_save():
    with (engine := Engine()).connect() as connector:
        engine.save(connector, chain(4))
        if not (child := os.fork()):
            with engine.connect() as again:
                blocks = engine.save(again, chain(4, 1)).blocks
            os._exit(blocks)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 4
