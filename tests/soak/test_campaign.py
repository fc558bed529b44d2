import subprocess
import sys

import pytest

from tests.soak import audit
from tests.soak.ledger import due_in, private_rows
from tests.support import ROOT


def campaign(*arguments):
    command = [sys.executable, "-m", "tests.soak", "--short", *arguments]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            output = process.stdout.read()
            return process.wait(), output
        finally:
            process.kill()


@pytest.mark.timeout(900)
def test_no_fault_breaks_a_promise():
    code, output = campaign()
    assert code == 0, output
    assert "nothing found" in output


@pytest.mark.timeout(900)
def test_with_verification_patched_out_the_campaign_finds_wrong_bytes():
    code, output = campaign("--fault", "flip_data", "--unverified", "--scale", "1000")
    assert code == 1, output
    assert "FOUND wrong bytes" in output


def test_a_late_call_is_recorded_unless_its_process_was_paused():
    rows = private_rows()
    with due_in(-1000, rows, rows[0]):
        pass
    with due_in(-1000, rows, rows[1]):
        rows[-1]["paused"] += 2000
    assert rows[0]["latest"] >= 1000
    assert rows[1]["latest"] == 0


def test_a_steady_leak_is_growth_and_a_pool_that_fills_early_is_not():
    samples = [{"MiB": 100, "descriptors": at // 4, "threads": min(at, 40)} for at in range(400)]
    assert [name for name, (*_, grew) in audit.growth(samples).items() if grew] == ["descriptors"]
