"""Runs the GPU tests and the benchmark, and prints a short report to paste into an issue. `make test-gpu` starts it."""

import os
import platform
import subprocess
import sys
import tempfile
import xml.etree.ElementTree as ET
from collections import Counter
from importlib import metadata
from pathlib import Path

import torch

from kvconnector.cli.bench.shapes import SHAPES
from kvconnector.diagnose import gpus
from kvconnector.settings import Settings

TEST_SECONDS, BENCH_SECONDS = 330, 180


def versions():
    found = {each.name.lower(): each.version for each in metadata.distributions() if each.name}
    names = ("kvconnector", "torch", "triton", "transformers")
    return ", ".join(
        [*(f"{name} {found.get(name, 'missing')}" for name in names), f"Python {platform.python_version()}"]
    )


def output_of(arguments, seconds):
    """Run Python with `arguments`, and return whether it succeeded, and its output."""
    command = ["timeout", "--signal=INT", "--kill-after=15", str(seconds), sys.executable, *arguments]
    ended = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return ended.returncode == 0, ended.stdout


def run_tests(*selection):
    """Return whether the tests passed, and the report's lines about them."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "results.xml"
        options = ["-o", "timeout=60", "-o", "junit_family=legacy", f"--junitxml={results}"]
        passed, output = output_of(["-m", "pytest", "-q", *options, *selection], TEST_SECONDS)
        if not passed:
            print(output, file=sys.stderr)
        cases = list(ET.parse(results).iter("testcase")) if results.exists() else []
    counts, lines = Counter(), []
    for case in cases:
        ends = [part for part in case if part.tag in ("failure", "error", "skipped")]
        counts[ends[0].tag if ends else "passed"] += 1
        lines += [f"  {note.get('value')}" for note in case.iter("property")]
        lines += [f"  {end.tag}: {case.get('name')}: {end.get('message').splitlines()[0][:120]}" for end in ends]
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items()) or "none ran"
    return passed, [f"Tests: {summary}{'' if passed else ' (NOT PASSED)'}", *lines[:30]]


def main():
    if not (trial := gpus.try_first(Settings.load())):
        sys.exit(f"torch {torch.__version__} sees no GPU, so nothing was tested or measured.")
    lines = [
        f"{torch.cuda.device_count()} x {trial.name}, {'HIP' if torch.version.hip else 'CUDA'} "
        f"{torch.version.hip or torch.version.cuda}, {len(os.sched_getaffinity(0))} cores, {platform.machine()}",
        versions(),
        f"Copy path: {trial.problem or trial.path}",
    ]
    print(*lines, "Testing and measuring, for up to nine minutes.", sep="\n", file=sys.stderr)
    passed, about_tests = run_tests("-m", "gpu", "tests/memory/gpu")
    options = [*(f"--shape={name}" for name in SHAPES), "--device=cuda", f"--threads={Settings.load().threads}"]
    measured, table = output_of(["-c", "from kvconnector.cli import main; main()", "bench", *options], BENCH_SECONDS)
    print("```", *lines, *about_tests, "", table.strip(), "```", sep="\n")
    sys.exit(0 if passed and measured else 1)


if __name__ == "__main__":
    main()
