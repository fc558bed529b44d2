"""Keeps every test away from the user's own settings and stores, and defines the `--quick` option of `make check`."""

import gc
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import hypothesis
import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # torch's spinning threads are very slow on a busy machine

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

pytest.register_assert_rewrite("tests.tenants.suite")

TESTS = Path(__file__).parent

# What `--quick` leaves out: folders, files and single tests. Every other test, and so any new one, is quick.
NOT_QUICK = [
    # These need root, namespaces or system packages.
    "examples/test_valkey_backend.py",
    "local/test_full.py",
    "memory/test_sanitizers.py",
    "monitoring",
    "plugins/files",
    "plugins/mooncake",
    "plugins/s3",
    "plugins/valkey",
    "pods",
    "soak",
    # These need the network, a model or git's history.
    "examples/test_quickstart.py",
    "keys/test_identity.py::test_a_hub_id_and_its_folder_are_the_same_model",
    "keys/weights/test_large_checkpoints.py::test_the_real_hub_cache_has_the_digest_that_reading_gives",
    "packaging",
    "release",
    "test_docs.py::test_a_pages_example_runs",
    # These are slow.
    "cli/test_bench.py",
    "cli/test_estimate.py::test_a_part_of_much_traffic_gives_the_policys_gain",
    "cli/test_estimate.py::test_the_estimate_is_close_to_replay",
    "fuzz",
    "keys/weights/test_weights_in_memory.py",
    "local/test_capacity.py::test_a_transfer_allocates_little_however_much_it_moves",
    "local/test_damage.py::test_a_file_harmed_under_a_running_engine_costs_at_most_a_recompute",
    "local/test_damage.py::test_flipped_bytes_in_the_index_cost_at_most_a_recompute",
    "local/test_eviction.py::test_the_real_store_gets_the_hits_that_replay_gives",
    "local/test_processes.py",
    "plugins/transformers",
    "recording/test_trace.py::test_replaying_a_recorded_trace_gives_the_hit_rate_that_the_store_had",
    "test_limits.py",
    "tenants/test_erasure.py::test_a_clear_that_is_killed_at_any_step_is_finished_by_the_next",
    "tenants/test_histories.py",
    "testing/test_attentionstore.py",
]


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the tests that are fast and need nothing special")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # in a shell's background job, children would ignore it
    if not config.getoption("quick"):
        return
    os.environ["HF_HUB_OFFLINE"] = "1"
    for entry in NOT_QUICK:
        name, _, test = entry.partition("::")
        if not (TESTS / name).exists() or (test and f"def {test}(" not in (TESTS / name).read_text()):
            raise pytest.UsageError(f"NOT_QUICK in tests/conftest.py lists {entry}, which does not exist")
    config.option.ignore = [*(config.option.ignore or ()), *(TESTS / name for name in NOT_QUICK if "::" not in name)]
    config.option.deselect = [*(config.option.deselect or ()), *(f"tests/{name}" for name in NOT_QUICK if "::" in name)]


def pytest_collection_finish():
    """Spare the tests a garbage collection over all that torch and the engines import, which stops every thread."""
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def store(monkeypatch, tmp_path):
    """Gives fresh DRAM and disk folders, and sets them in the environment so that child processes use them too."""
    for name in list(os.environ):
        if name.startswith(("KVC_", "AS_", "AWS_", "MOONCAKE_", "VALKEY_")) or name == "ENABLE_EP_DP_IN_FD":
            monkeypatch.delenv(name)
    folders = {"dram": Path(tempfile.mkdtemp(prefix="kvconnector-test-", dir="/dev/shm")), "disk": tmp_path / "disk"}
    monkeypatch.setenv("KVC_DRAM_DIR", str(folders["dram"]))
    monkeypatch.setenv("KVC_DISK_DIR", str(folders["disk"]))
    monkeypatch.setenv("KVC_TIMEOUT", "120")  # by default a lookup gets one second, which a busy machine can miss
    yield folders
    for folder in folders.values():
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(autouse=True)
def no_timed_reads_of_erasure_notices(monkeypatch):
    """They would come at any moment of a test that counts or fails requests. tests/tenants/suite.py has them on."""
    monkeypatch.setattr("kvconnector.keyvalue.recall.PAUSE_SECONDS", 3600)


@pytest.fixture
def fast_forward(monkeypatch):
    """Gives a function that moves the clock on, so that a deadline passes just when a call is where the test wants it.

    The connector's own alarm still has to end the call.
    """

    def fast_forward(connector, seconds):
        before = time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: before() + seconds)
        connector._session.alarm.set(0, lambda: None)  # wakes it to look at the clock

    return fast_forward


@pytest.fixture
def later(monkeypatch):
    """Gives a function that moves on the clock by which this process dates blocks."""
    ahead = []
    shifted = SimpleNamespace(time_ns=lambda: time.time_ns() + int(sum(ahead) * 1e9))
    monkeypatch.setattr("kvconnector.base.clock.time", shifted)
    return ahead.append


@pytest.fixture
def use_keys(store, monkeypatch, tmp_path):
    """Gives a function that puts keys in KVC_ENCRYPTION_KEY_FILE, or unsets it, and returns the file's path."""

    def use_keys(*keys):
        (path := tmp_path / "keys").write_text("".join(f"{key}\n" for key in keys))
        path.chmod(0o600)
        monkeypatch.setenv("KVC_ENCRYPTION_KEY_FILE", str(path) if keys else "")
        return path

    return use_keys
