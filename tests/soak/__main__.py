"""Runs the fault campaign in namespaces of its own, prints its figures, and fails on any finding."""

import argparse
import hashlib
import os
import shlex
import signal
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

from tests.soak import audit, campaign, shared, sizes
from tests.soak.ledger import TIERS
from tests.testing.entry_points import register

# A private tmpfs hides the machine's own here. The path is the same in every run, because the index holds its digest.
_FOLDER = Path("/dev/shm")
_SETTINGS = ("KVC_", "MOONCAKE_", "SGL", "AWS_", "VALKEY_")


def _arguments():
    stages = (*campaign.LONG, *campaign.SHORT)
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    names = sorted({stage.name for stage in stages})
    parser.add_argument("--stage", action="append", choices=names, help="run only this stage; may be repeated")
    kinds = sorted({kind for stage in stages for kind in stage.weights})
    parser.add_argument("--fault", action="append", choices=kinds, help="inject only this fault; may be repeated")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the loads and faults to reach")
    parser.add_argument("--short", action="store_true", help="the form that CI runs, most of which replays by seed")
    parser.add_argument("--log", type=Path, help="write the short form's requests, turns, results and faults here")
    parser.add_argument("--until", default="", metavar="PATTERN", help="go on past findings that do not match this")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.log and not given.short:
        parser.error("--log needs --short: the long form keeps no log")
    if not (chosen := list(_stages(given))):
        parser.error("no stage of this form has that name and one of those faults")
    return given, chosen


def _stages(given):
    for stage in campaign.SHORT if given.short else campaign.LONG:
        weights = {kind: weight for kind, weight in stage.weights.items() if kind in (given.fault or [kind])}
        if weights and stage.name in (given.stage or [stage.name]):
            yield replace(stage, weights=weights, loads=stage.loads * given.scale, faults=stage.faults * given.scale)


def _enter_namespaces():
    """Mounts and the servers' ports stay inside, and every process there ends with the first."""
    namespaces = ["--mount", "--net", "--pid", "--mount-proc", "--kill-child"]
    unshare = ["setpriv", "--pdeathsig=KILL", "unshare", *namespaces, *(["--map-root-user"] if os.geteuid() else [])]
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_SETTINGS)}
    variables |= {"OMP_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"}  # each new thread's arena would look like growth
    variables |= {"PYTHONHASHSEED": "0", "TMPDIR": str(_FOLDER)}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    command = [*unshare, sys.executable, "-u", "-m", "tests.soak", *sys.argv[1:], "--inside"]
    return subprocess.run(command, env=variables).returncode


def _prepare():
    if os.getpid() != 1:
        sys.exit("--inside is for the campaign's own namespaces: leave it out")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", _FOLDER], check=True)
    (_FOLDER / "site").mkdir()
    register(_FOLDER / "site", {"objects": "tests.soak.objects:ObjectFiles"})
    sys.path.append(str(_FOLDER / "site"))
    sizes.shorten_sections()


def _show(name, outcome):
    counts = outcome.counts
    tiers = ", ".join(f"{tier} {counts[tier]:,}" for tier in TIERS if counts[tier])
    caps = audit.CAPS | {"files": shared.FILES_SIZE}
    fullest = ", ".join(f"{tier} {taken / caps[tier]:.1%}" for tier, taken in outcome.fullest.items())
    print(f"{name}: {outcome.seconds:.0f} s, {counts['calls']:,} calls, {counts['saved']:,} blocks saved")
    print(f"  {sum(counts[tier] for tier in TIERS):,} blocks loaded and compared: {tiers}")
    print(
        f"  {outcome.faults.total():,} faults:", ", ".join(f"{kind} {n}" for kind, n in (+outcome.faults).most_common())
    )
    print(f"  stores replaced: {max(0, len(outcome.stores) - len(audit.CAPS))}; connects refused: {counts['refused']}")
    for cause, count in outcome.restarts.most_common(8):
        print(f"    {count} times: {cause}")
    print(f"  latest call: {outcome.latest:.2f} s past its deadline; most of each cap in use: {fullest}")
    for number, growth in outcome.growth.items():
        print(f"  worker {number}:", ", ".join(f"{a:.0f} -> {b:.0f} {name}" for name, (a, b, _) in growth.items()))
    for note, count in Counter(outcome.notes).most_common(5):
        print(f"  note, {count} times: {note}")
    if outcome.log:
        print(
            f"  log: {len(outcome.log):,} lines, digest {hashlib.sha256(repr(outcome.log).encode()).hexdigest()[:16]}"
        )
    kinds = Counter()
    for finding in outcome.findings:
        kinds[kind := finding.partition(":")[0]] += 1
        if kinds[kind] <= 3:
            print(f"  FOUND {finding}")


def main():
    given, stages = _arguments()
    if not given.inside:
        return _enter_namespaces()
    with open(given.log or os.devnull, "w") as log:
        _prepare()
        print(f"seed {given.seed}")
        rules, loads, faults = campaign.Rules(given.seed, 900 * max(1, given.scale), given.until), 0, 0
        for stage in stages:
            (_FOLDER / stage.name).mkdir()
            _show(stage.name, outcome := campaign.run(stage, rules, _FOLDER / stage.name))
            log.writelines(f"{stage.name} {line}\n" for line in outcome.log)
            if outcome.findings:
                again = [*sys.argv[1:-1], *([] if "--seed" in " ".join(sys.argv) else [f"--seed={given.seed}"])]
                replays = given.short and stage.mode is not campaign.Mode.BRIEF
                print(f"To {'replay' if replays else 'try'} it: python -m tests.soak {shlex.join(again)}")
                return 1
            loads, faults = loads + sum(outcome.counts[tier] for tier in TIERS), faults + outcome.faults.total()
    print(f"seed {given.seed}: {loads:,} block loads, {faults:,} faults, nothing found")
    return 0


if __name__ == "__main__":
    sys.exit(main())
