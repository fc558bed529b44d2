"""Plants bugs in copies of the product, one at a time, and fails unless the campaign or a fuzzer finds each."""

import argparse
import itertools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tests.soak.bugs import BUGS, StaleBug
from tests.support import ROOT

_PRODUCT = ("kvconnector", "plugins")
_SEEDS = 6  # a bug gets this many runs. Nearly always the first finds it, and the others keep that from being luck


@dataclass(frozen=True)
class Result:
    code: int
    output: str

    def finding(self, pattern=""):
        """Return the first line that gives a reason for failing and that matches `pattern`."""
        reasons = re.findall(r"^(?:  FOUND|E) +(\S.*)", self.output, re.MULTILINE) if self.code == 1 else []
        return next((reason for reason in reasons if re.search(pattern, reason)), None)


def sources(root):
    return {path.relative_to(root): path.read_text() for name in _PRODUCT for path in (root / name).rglob("*.py")}


def copy(root, to):
    for name in (*_PRODUCT, "tests"):
        shutil.copytree(root / name, to / name, ignore=shutil.ignore_patterns("vllm", "sglang", "fastdeploy", "format"))
    shutil.copy(root / "pyproject.toml", to)
    (to / ".venv-servers").symlink_to(root / ".venv-servers")
    return to


def hunt(root, finder, seed, bug=None):
    """Run `finder` on a copy of the source in `root`, with `bug` in it if one is given."""
    if finder.endswith(".py"):
        arguments = ["pytest", "--exitfirst", "--quiet", "--tb=short", "--timeout=1800", f"tests/fuzz/{finder}"]
    else:
        arguments = ["tests.soak", "--short", f"--stage={finder}", f"--seed={seed}", "--scale=1.5"]
        arguments += [f"--until={bug.finding}"] if bug else []
    with tempfile.TemporaryDirectory(prefix="kvconnector-planted-") as folder:
        tree = copy(root, Path(folder))
        for path, text in bug.applied_to(sources(tree)).items() if bug else ():
            (tree / path).write_text(text)
        variables = {"PYTHONPATH": f"{tree}:{tree / 'plugins'}", "FUZZ_SEED": seed, "FUZZ_SCALE": 2}
        done = subprocess.run(
            [sys.executable, "-m", *arguments],
            cwd=tree,
            env=os.environ | {name: str(value) for name, value in variables.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    return Result(done.returncode, done.stdout)


def _series(root, finder, bug, seeds):
    """Try `seeds` until a run finds the bug or, without a bug, fails. Return the last seed tried and its result."""
    for seed in seeds:
        result = hunt(root, finder, seed, bug)
        if result.finding(bug.finding) if bug else result.code:
            break
    return seed, result


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.soak.planted", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help=f"the first of {_SEEDS} seeds")
    parser.add_argument("--bug", default="", metavar="WORDS", help="plant only the bugs that have this in their name")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, each of which keeps one core busy")
    given = parser.parse_args()
    if not (bugs := [bug for bug in BUGS if given.bug.lower() in bug.name.lower()]):
        parser.error(f"no bug has {given.bug!r} in its name")
    return given, bugs


def _pool(jobs):
    """Give each job a core of its own, since a run in lockstep stays on the core where it starts."""
    cores = itertools.cycle(sorted(os.sched_getaffinity(0)))
    return ThreadPoolExecutor(jobs, initializer=lambda: os.sched_setaffinity(0, [next(cores)]))


def main():
    given, bugs = _arguments()
    with tempfile.TemporaryDirectory(prefix="kvconnector-source-") as folder, _pool(given.jobs) as pool:
        root = copy(ROOT, Path(folder))  # so that an edit during the run changes nothing
        try:
            for bug in bugs:
                bug.applied_to(sources(root))
        except StaleBug as error:
            sys.exit(f"{error}: bring tests/soak/bugs.py up to date")
        runs = [*((bug.finder, bug) for bug in bugs), *dict.fromkeys((bug.finder, None) for bug in bugs)]
        seeds = range(given.seed, given.seed + _SEEDS)
        results = pool.map(lambda run: _series(root, *run, seeds), runs)
        _row("Bug", "Finder", "Runs", "Finding")
        verdicts = [_judge(*run, seeds.index(seed) + 1, last) for run, (seed, last) in zip(runs, results, strict=True)]
    if not all(verdicts):
        sys.exit(f"{verdicts.count(False)} of {len(runs)} rows did not end as they should")
    print(f"seeds {seeds[0]} to {seeds[-1]}: all {len(bugs)} bugs were found, and every run without a bug passed")


def _judge(finder, bug, runs, result):
    """Print a row, and the last run's output unless it ended as it should. Return whether it did."""
    if bug:
        good, verdict = (found := result.finding(bug.finding)), found or f"MISSED: expected {bug.finding!r}"
    else:
        good, verdict = result.code == 0, "nothing found" if result.code == 0 else "FAILED without a bug"
    _row(bug.name if bug else "(none)", finder, runs, verdict)
    if not good:
        print(result.output[-4000:], file=sys.stderr)
    return bool(good)


def _row(bug, finder, runs, finding):
    print(f"{bug:<50} {finder:<16} {runs:>4}  {finding[:100]}", flush=True)


if __name__ == "__main__":
    main()
