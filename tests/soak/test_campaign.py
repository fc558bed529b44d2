import re
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.soak import audit, planted
from tests.soak.bugs import BUGS, StaleBug
from tests.soak.campaign import SHORT, Mode
from tests.soak.ledger import due_in, private_rows
from tests.support import ROOT

pytestmark = pytest.mark.timeout(900)


def campaign(folder, *arguments):
    """Run the short campaign, insist that it finds nothing, and return its log."""
    command = [sys.executable, "-m", "tests.soak", "--short", "--log", folder / "log", *arguments]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            output = process.stdout.read()
            assert process.wait() == 0, output
        finally:
            process.kill()
    assert "nothing found" in output
    return (folder / "log").read_text().splitlines()


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return campaign(tmp_path_factory.mktemp("campaign"))


def test_no_fault_breaks_a_promise(log):
    for stage in SHORT:
        faults = re.findall(rf"^{stage.name} (?:[0-9.]+ fault|round [0-9]+): (\w+)", "\n".join(log), re.MULTILINE)
        assert set(faults) >= set(stage.weights)


def test_the_same_seed_gives_the_same_requests_faults_and_results(log, tmp_path):
    names = [stage.name for stage in SHORT if stage.mode is not Mode.BRIEF]
    first = [line for line in log if line.split()[0] in names]
    second = campaign(tmp_path, *(f"--stage={name}" for name in names))
    for line, again in zip(first, second, strict=True):  # a diff of the whole logs would take minutes
        assert line == again


def test_another_seed_gives_other_requests_turns_and_faults(log, tmp_path):
    other = campaign(tmp_path, "--seed=1", "--stage=objects", "--scale=0")
    for kind in (r"request \d+:", r"[0-9.]+ worker \d:", "fault:"):
        ours, theirs = ([line for line in lines if re.match(f"objects .*{kind}", line)][:8] for lines in (log, other))
        assert len(ours) == len(theirs) == 8
        assert ours != theirs


def test_a_failure_replays_with_the_same_findings():
    (bug,) = (bug for bug in BUGS if bug.name == "A key without its salt")
    results = [planted.hunt(ROOT, bug.finder, 0, bug) for _ in range(2)]
    assert results[0].finding("wrong bytes"), results[0].output
    first, second = (re.sub(r"^\w+: \d+ s", "", result.output, flags=re.MULTILINE) for result in results)
    assert first == second
    assert "--seed=0" in first.splitlines()[-1]


def test_every_bug_can_be_planted_in_the_product_as_it_is():
    sources = planted.sources(ROOT)
    for bug in BUGS:
        changed = bug.applied_to(sources)
        assert changed and all(text != sources[path] for path, text in changed.items())


def test_a_bug_follows_its_code_to_another_file_but_is_never_planted_by_guess():
    bug = replace(BUGS[0], edits={"check(one, two)": "first()\nsecond()"})
    moved = {"old.py": "", "new.py": "def f():\n    check(one,\n          two)\n"}
    assert bug.applied_to(moved) == {"new.py": "def f():\n    first()\n    second()\n"}
    for sources in ({"old.py": "check(one)"}, moved | {"old.py": "check(one, two)"}):
        with pytest.raises(StaleBug, match="not once"):
            bug.applied_to(sources)


def test_a_bug_counts_as_found_only_if_the_run_fails_for_the_expected_reason():
    assert planted.Result(1, "  FOUND late: a call\n  FOUND leak: 2\n").finding("leak") == "leak: 2"
    assert not planted.Result(1, "  FOUND late: a call\nTo run it again: --until=leak\n").finding("leak")
    assert not planted.Result(0, "  FOUND leak: 2\n").finding("leak")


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
