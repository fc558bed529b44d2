"""Runs the fault campaign in namespaces of its own, prints its figures, and fails on any finding."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from tests.soak import audit, campaign
from tests.soak.ledger import TIERS

# Three seconds outlast every call's deadline, and a writer's patience for a lock.
_FULL = campaign.Rules(slack=1.0, limit=900, pause=3.0, strict=True)
# A loaded machine can hold any thread up for seconds, so the short form looks only for hangs.
_SHORT = campaign.Rules(slack=60.0, limit=300, pause=0.6, strict=False)


def _arguments():
    names = [stage.name for stage in campaign.STAGES]
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stage", action="append", choices=names, help="run only this stage; may be repeated")
    kinds = sorted({kind for stage in campaign.STAGES for kind in stage.weights})
    parser.add_argument("--fault", action="append", choices=kinds, help="inject only this fault; may be repeated")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the loads and faults to reach")
    parser.add_argument("--short", action="store_true", help="each fault once or twice; no verdict on time or growth")
    parser.add_argument("--unverified", action="store_true", help="patch verification out, so as to see it fail")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    return parser.parse_args()


def _enter_namespaces():
    """Mounts and Mooncake's ports stay inside, and every process there ends with the first."""
    namespaces = ["--mount", "--net", "--pid", "--mount-proc", "--kill-child"]
    unshare = ["setpriv", "--pdeathsig=KILL", "unshare", *namespaces, *(["--map-root-user"] if os.geteuid() else [])]
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("KVC_", "MOONCAKE_", "SGL"))}
    variables |= {"OMP_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"}  # each new thread's arena would look like growth
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with tempfile.TemporaryDirectory(prefix="kvconnector-soak-") as folder:
        command = [*unshare, sys.executable, "-u", "-m", "tests.soak", *sys.argv[1:], "--folder", folder]
        return subprocess.run(command, env=variables | {"TMPDIR": folder}).returncode


def _show(name, outcome):
    counts = outcome.counts
    tiers = ", ".join(f"{tier} {counts[tier]:,}" for tier in TIERS if counts[tier])
    fullest = ", ".join(f"{tier} {outcome.fullest[tier] / cap:.1%}" for tier, cap in audit.CAPS.items())
    print(f"{name}: {outcome.seconds:.0f} s, {counts['calls']:,} calls, {counts['saved']:,} blocks saved")
    print(f"  {sum(counts[tier] for tier in TIERS):,} blocks loaded and compared: {tiers}")
    print(f"  {outcome.faults.total():,} faults:", ", ".join(f"{kind} {n}" for kind, n in outcome.faults.most_common()))
    print(f"  stores replaced: {max(0, len(outcome.stores) - len(audit.CAPS))}; connects refused: {counts['refused']}")
    for cause, count in outcome.restarts.most_common(8):
        print(f"    {count} times: {cause}")
    print(f"  latest call: {outcome.latest:.2f} s past its deadline; most of each cap in use: {fullest}")
    for number, growth in outcome.growth.items():
        print(f"  worker {number}:", ", ".join(f"{a:.0f} -> {b:.0f} {name}" for name, (a, b, _) in growth.items()))
    for note, count in Counter(outcome.notes).most_common(5):
        print(f"  note, {count} times: {note}")
    for finding in outcome.findings[:10]:
        print(f"  FOUND {finding}")


def main():
    given = _arguments()
    if given.folder is None:
        return _enter_namespaces()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    rules = replace(_SHORT if given.short else _FULL, seed=given.seed, verified=not given.unverified)
    rules = replace(rules, limit=rules.limit * max(1, given.scale))
    scale, loads, faults = given.scale * (0.01 if given.short else 1), 0, 0
    for stage in campaign.STAGES:
        weights = {kind: weight for kind, weight in stage.weights.items() if kind in (given.fault or [kind])}
        if stage.name not in (given.stage or [stage.name]) or not weights:
            continue
        pace = min(stage.pace, 0.2) / 2 if given.short else stage.pace
        sized = replace(stage, weights=weights, loads=stage.loads * scale, faults=stage.faults * scale, pace=pace)
        (given.folder / stage.name).mkdir()
        _show(stage.name, outcome := campaign.run(sized, rules, given.folder / stage.name))
        if outcome.findings:
            return 1
        loads, faults = loads + sum(outcome.counts[tier] for tier in TIERS), faults + outcome.faults.total()
    print(f"seed {given.seed}: {loads:,} block loads, {faults:,} faults, nothing found")
    return 0


if __name__ == "__main__":
    sys.exit(main())
