"""The backend inside the kinds of process that engines run, and across machines."""

import subprocess
import sys

import pytest

from tests.plugins.mooncake.support import children, is_running, paused, stored_names
from tests.support import ROOT, eventually, run, spawn

UNSHARE = ["unshare", "--user", "--map-root-user"]


def test_children_die_with_a_killed_parent_even_when_paused_or_held_by_a_fork(cluster, monkeypatch):
    monkeypatch.setenv("MOONCAKE_GLOBAL_SEGMENT_SIZE", "16MB")
    code = """
        import threading
        opened = []
        thread = threading.Thread(target=lambda: opened.append(Engine().connect()))
        thread.start()
        thread.join()
        if os.fork():
            print(Engine().save(opened[0], chain(2)).blocks)
        sys.stdin.read()
        os._exit(0)
    """
    with spawn(code) as parent:
        assert parent.stdout.readline() == "2\n"
        first, second = children(parent.pid)
        with paused(first):
            parent.kill()
            eventually(lambda: not is_running(first) and not is_running(second))


@pytest.mark.parametrize("victim", ["master", "holder"])
def test_a_process_exits_cleanly_while_its_calls_hang(cluster, victim):
    code = """
        raise_time_floors()
        engine = Engine()
        connector = engine.connect(timeout=1)
        eventually(lambda: engine.save(connector, chain(4)).blocks == 4)
        print("saved")
        sys.stdin.readline()
        connector.load_async(chain(4), engine.ids)
        connector.save_async(chain(4, 1), engine.ids[4:])
    """
    with spawn(code, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == "saved\n"
        (client,) = children(process.pid)
        with paused(getattr(cluster, victim).pid):
            _, complaints = process.communicate("\n", timeout=25)  # Mooncake's own calls would take 30 s or more
    assert (process.returncode, is_running(client)) == (0, False)
    assert "Traceback" not in complaints


def test_a_daemonic_worker_with_a_tiny_dev_shm_never_imports_mooncake(cluster):
    code = """
        import multiprocessing
        def work():
            engine = Engine(blocks=40, piece_bytes=512 << 10)
            with engine.connect() as connector:
                print(engine.save(connector, chain(40)).blocks, engine.load(connector, chain(40)).blocks)
            print("mooncake" in sys.modules, "torch" in sys.modules)
        worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
        worker.start()
        worker.join()
    """
    launcher = [*UNSHARE, "--mount", "sh", "-c", 'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"', "sh"]
    assert run(code, launcher=launcher).split() == ["40", "40", "False", "False"]


def test_connectors_leave_no_descriptor_thread_or_process_behind(cluster):
    code = """
        import gc, threading
        def held():
            gc.collect()
            return len(os.listdir("/proc/self/fd")), threading.active_count()
        engine, before = Engine(), held()
        for name in range(3):
            with engine.connect() as connector:
                engine.save(connector, chain(3, name))
                assert engine.load(connector, chain(3, name)).blocks == 3
        eventually(lambda: held() == before)
        from tests.plugins.mooncake.support import children
        print(len(children()))
    """
    assert run(code) == "0\n"


@pytest.mark.parametrize(
    "hosts", [("10.77.0.{}", "10.77.0.{}/24"), ("[fd77::{}]", "fd77::{}/64 nodad")], ids=["4", "6"]
)
def test_writer_reader_and_store_on_three_networks_share_blocks(hosts):
    command = [*UNSHARE, "--net", sys.executable, "-m", "tests.plugins.mooncake.three_hosts", *hosts]
    finished = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, timeout=240, check=True)
    assert finished.stdout.split() == ["saved", "6", "found", "6", "loaded", "6"]


def test_a_command_runs_against_a_cluster_that_ends_with_it():
    code = """
from tests.support import *
from tests.plugins.mooncake.support import *
with Engine().connect(timeout=60) as connector:
    print(Engine().save(connector, chain(2)).by_tier["mooncake"], *children(os.getppid()))
sys.exit(7)
"""
    command = [sys.executable, "-m", "kvconnector_mooncake", "--segment-size=64m", "--", sys.executable, "-c", code]
    finished = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, timeout=120)
    saved, *processes = map(int, finished.stdout.split())
    assert (finished.returncode, saved) == (7, 2)
    assert processes and not any(map(is_running, processes))


def test_the_benchmarks_contenders_move_the_blocks_and_clean_up(cluster):
    code = """
        from kvconnector_mooncake.bench import contenders
        engine = Engine(blocks=40)
        engine.compute(chain(40))
        before = dict(os.environ)
        with contenders([(piece.ctypes.data, 4096, 4096) for piece in engine.memory], engine.ids) as raw:
            engine.memory[:] = 0
            raw["raw client, contiguous get"]()
            assert not engine.memory.any()
            raw["raw client, scattered get"]()
        print(engine.holds(chain(40), range(40)), before == os.environ)
    """
    assert run(code) == "True True\n"
    assert not stored_names(cluster)
