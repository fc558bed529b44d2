import subprocess
import sys

import pytest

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
