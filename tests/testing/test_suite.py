"""The suite, run as a plugin's author would run it, passes a sound backend and fails each broken one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from kvconnector.testing import BackendConformance
from tests.testing.entry_points import register

CAUGHT_BY = {
    "GoesByTokensAlone": "test_salts_adapters_images_and_models_keep_their_own_blocks",
    "StopsAtHoles": "test_window_group_is_served_past_its_holes",
    "NeedsTheHead": "test_start_skips_blocks_and_a_gap_ends_the_run",
    "TakesPlacesForDepths": "test_chain_of_hashes_can_be_entered_in_the_middle",
    "DropsLongBatches": "test_blocks_of_any_size_and_number_come_back[300-70001]",
    "KeepsCorruptBlocks": "test_corrupt_block_ends_the_run_and_the_next_save_replaces_it",
    "AnswersBeforeStoring": "test_save_that_outlives_its_call_stores_its_own_bytes_or_nothing",
    "HidesOutages": "test_outage_costs_only_misses_and_hits_resume_after_it",
    "SharesNothingBetweenProcesses": "test_second_process_shares_the_store_and_exits_cleanly",
    "OnlyClaimsToRemove": "test_removal_is_as_declared",
    "ClearsEveryNamespace": "test_clearing_is_as_answered_and_spares_other_namespaces",
    "ReusesABufferInUse": "test_save_that_outlives_its_call_stores_its_own_bytes_or_nothing",
    "LeaksBuffersOnErrors": "test_errors_leak_nothing_and_store_nothing_unwritten",
    "WritesLate": "test_load_that_outlives_its_call_leaves_the_engine_alone",
    "RemembersMisses": "test_random_histories_match_a_model_of_the_store",
}
INVENTORY_CAUGHT_BY = {
    "CountsEveryNamespace": "test_inventory_counts_the_blocks_of_its_namespace_or_refuses",
    "CallsEveryKeyIntact": "test_inventory_tells_stored_keys_from_missing_ones_or_refuses",
    "ListsOneScope": "test_inventory_lists_and_removes_scopes_as_declared",
    "RemovesEveryScope": "test_inventory_lists_and_removes_scopes_as_declared",
    "VerifiesWithoutReading": "test_inventory_finds_damage_in_the_store_or_refuses",
    "NeverDrops": "test_inventory_finds_damage_in_the_store_or_refuses",
}
CAUGHT_BY |= INVENTORY_CAUGHT_BY

AUTHORS_TESTS = """
import contextlib, sys
sys.modules["torch"] = sys.modules["tests"] = None  # importing either now fails

import pytest
from kvconnector.testing import BackendConformance

class Files(BackendConformance):
    @pytest.fixture(autouse=True)
    def folder(self, monkeypatch, tmp_path):
        monkeypatch.setenv("FILES_DIR", str(tmp_path))

    @pytest.fixture
    def damage(self, tmp_path):
        blocks = lambda: [file for file in tmp_path.glob("*/*") if not file.suffix]
        return lambda: [file.write_bytes(b"damage" + file.read_bytes()[6:]) for file in blocks()]

    @pytest.fixture
    def outage(self, tmp_path):
        @contextlib.contextmanager
        def down():
            (tmp_path / "down").touch()
            yield
            (tmp_path / "down").unlink()
        return down

class TestUnnamed(Files): pass
"""


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """Runs pytest once, outside the repository. Maps each backend and test that ran to its failure, or to None."""
    folder, names = tmp_path_factory.mktemp("author"), ["Sound", "Inventoried", *CAUGHT_BY]
    shutil.copy(Path(__file__).with_name("broken_backends.py"), folder)
    register(folder, {name: f"broken_backends:{name}" for name in names})
    classes = "".join(f"class Test{name}(Files): backend = {name!r}\n" for name in names)
    (folder / "test_mine.py").write_text(AUTHORS_TESTS + classes)
    chosen = [*CAUGHT_BY.items(), *(("Sound", test) for test in sorted(set(CAUGHT_BY.values())))]
    chosen += [("Inventoried", test) for test in sorted(set(INVENTORY_CAUGHT_BY.values()))]
    chosen.append(("Unnamed", "test_removal_is_as_declared"))
    nodes = [f"test_mine.py::Test{name}::{test}" for name, test in chosen]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("KVC_", "PYTEST_"))}
    command = [sys.executable, "-m", "pytest", "--tb=line", "--junitxml=report.xml", "--basetemp=temporary", *nodes]
    finished = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=280)
    assert finished.returncode == 1, finished.stdout + finished.stderr
    shutil.rmtree(folder / "temporary")
    return {
        (case.get("classname").removeprefix("test_mine.Test"), case.get("name")): case[0].get("message")
        if len(case)
        else None
        for case in ElementTree.parse(folder / "report.xml").iter("testcase")
    }


@pytest.mark.parametrize("backend", CAUGHT_BY)
def test_broken_backend_fails_a_test_that_the_sound_one_passes(failures, backend):
    assert failures["Sound", CAUGHT_BY[backend]] is None
    assert backend not in INVENTORY_CAUGHT_BY or failures["Inventoried", CAUGHT_BY[backend]] is None
    assert (failures[backend, CAUGHT_BY[backend]] or "passed").startswith(("assert ", "AssertionError"))


def test_subclass_that_names_no_backend_is_told_so(failures):
    assert "set TestUnnamed.backend" in failures["Unnamed", "test_removal_is_as_declared"]


def test_test_that_needs_a_hook_exists_only_where_the_hook_does():
    class Bare(BackendConformance):
        pass

    class Hooked(Bare):
        damage = staticmethod(print)

    assert Bare.test_damage_in_the_store_is_never_loaded_and_saves_repair_it is None
    assert callable(Hooked.test_damage_in_the_store_is_never_loaded_and_saves_repair_it)
    assert Hooked.test_outage_costs_only_misses_and_hits_resume_after_it is None
