"""The fault campaign: its stages, and how one of them is run and judged."""

import math
import random
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

from kvconnector_mooncake import throwaway_cluster
from tests.soak import audit
from tests.soak.crew import SURVIVORS, Crew
from tests.soak.faults import Faults
from tests.soak.ledger import ORDERS, TIERS, Ledger

_TICK = 0.03
# The master gives up on a dead holder, and on a lease, sooner than by default, so that more faults fit in.
_MASTER_FLAGS = ("--client_ttl=2", "--default_kv_lease_ttl=1000")


@dataclass(frozen=True)
class Stage:
    """It runs until it has reached `loads` and `faults`, and has had each kind of fault."""

    name: str
    backends: tuple[str, ...]  # one for each worker
    weights: dict[str, int]  # of the methods of `Faults`
    loads: int
    faults: int
    pace: float  # mean seconds between two faults
    harms_files: bool = False


_PROCESSES = {"kill_worker": 8, "pause_worker": 6, "fork": 2, "clear": 1, "reconnect": 1, "clear_command": 1}
_LOCAL = {"fill_tmpfs": 1, "fill_disk": 1, "verify_command": 2}
_DATA = {"flip_data": 10, "cut_data": 4, "delete_data": 2, "delete_lock_file": 1}
_INDEX = {"flip_index": 8, "cut_index": 4, "delete_index": 1, "wipe_folder": 1}
_SERVERS = {f"{harm}_{role}": 4 for harm in ("kill", "pause") for role in ("master", "holder", "client")}
_REMOTE = ("mooncake", "local,mooncake", "mooncake")
STAGES = (
    Stage("processes", ("local",) * 4, _PROCESSES | _LOCAL, 450_000, 350, 0.2),
    Stage("files", ("local",) * 4, _PROCESSES | _LOCAL | _DATA | _INDEX, 450_000, 600, 0.15, harms_files=True),
    Stage("mooncake", _REMOTE, _PROCESSES | {"kill_worker": 4, "pause_worker": 4} | _SERVERS, 100_000, 50, 1.5),
)


@dataclass(frozen=True)
class Rules:
    slack: float  # seconds by which a call may outlast its deadline
    limit: float  # seconds for one stage
    pause: float  # seconds for which the longest pause or outage lasts
    strict: bool  # growth, a store that was lost for no reason and a false alarm of `verify` are findings
    seed: int = 0
    verified: bool = True


@dataclass
class Outcome:
    seconds: float = 0
    counts: dict[str, int] = field(default_factory=dict)
    faults: Counter = field(default_factory=Counter)
    latest: float = 0
    fullest: Counter = field(default_factory=Counter)  # bytes, by tier
    stores: set = field(default_factory=set)
    restarts: Counter = field(default_factory=Counter)  # why workers gave a store up
    growth: dict = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def run(stage, rules, folder):
    """Run a stage in an empty `folder`, up to its first finding. Needs the namespaces that `__main__` makes."""
    began, outcome, ledger = time.monotonic(), Outcome(), Ledger(folder, len(stage.backends))
    with ExitStack() as stack:
        mounts = {tier: stack.enter_context(_tmpfs(folder / tier)) for tier in audit.CAPS}
        remote = any("mooncake" in backend for backend in stage.backends)
        cluster = stack.enter_context(throwaway_cluster("64MB", master_flags=_MASTER_FLAGS)) if remote else None
        variables = cluster.environment if cluster else {}
        (folder / "env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
        shared = {"env_file": folder / "env"}
        for tier, cap in audit.CAPS.items():
            shared |= {f"{tier}_dir": mounts[tier] / "store", f"{tier}_size": cap}
        settings = [
            shared | {"backend": backend, "namespace": "ab"[number == 3]}
            for number, backend in enumerate(stage.backends)
        ]
        crew = Crew(
            ledger,
            f"{rules.seed} {stage.name}",
            settings,
            verified=rules.verified,
            may_find_damage=stage.harms_files or not rules.strict,
        )
        chooser = random.Random(f"{rules.seed} {stage.name}")
        _torment(stage, rules, chooser, crew, Faults(chooser, crew, mounts, cluster, rules.pause), mounts, outcome)
        if not ledger.read("findings"):
            crew.finish()
            _watch(rules, crew, mounts, outcome)
            outcome.findings += [] if stage.harms_files else audit.leftovers(mounts, settings[0])
            outcome.findings += audit.recovery(settings[0])
            if rules.strict and not stage.harms_files and len(outcome.stores) > len(mounts):
                outcome.findings.append("lost store: one was replaced, though no file was harmed")
        for process in crew.processes.values():
            process.kill()
    outcome.counts = {name: int(crew.rows[name].sum()) for name in (*TIERS, "calls", "saved", "refused")}
    outcome.findings += dict.fromkeys(ledger.read("findings"))
    outcome.restarts = Counter(ledger.read("restarts"))
    outcome.notes, outcome.seconds = ledger.read("notes"), time.monotonic() - began
    return outcome


def _torment(stage, rules, chooser, crew, faults, mounts, outcome):
    ledger, done = crew.ledger, outcome.faults
    end, next_fault, samples = time.monotonic() + rules.limit, 0, {number: [] for number in SURVIVORS}
    untried = chooser.sample(list(stage.weights), len(stage.weights))
    while not ledger.read("findings"):
        for order in ORDERS:  # an order counts once it has been carried out
            done[order] = int(crew.rows[order].sum())
        lacking = [kind for kind in stage.weights if not done[kind]]
        if crew.loads >= stage.loads and done.total() >= stage.faults and not lacking:
            break
        if (now := time.monotonic()) > end:
            ledger.write("findings", f"too slow: {crew.loads} loads and {done.total()} faults in {rules.limit:g} s")
        faults.end_those_due(now)
        if now >= next_fault and crew.loads:
            drawn = chooser.choices(list(stage.weights), list(stage.weights.values()))
            kind = untried.pop() if untried else chooser.choice(lacking + drawn)
            if getattr(faults, kind)():
                done[kind] += kind not in ORDERS
                next_fault = time.monotonic() + chooser.uniform(0, 2 * stage.pace)
            for number, taken in samples.items():
                with suppress(OSError, TypeError):  # `look` reports a death
                    taken.append(audit.census(crew.processes[number].pid))
        _watch(rules, crew, mounts, outcome)
        time.sleep(_TICK)
    faults.end_those_due(math.inf)
    for number, taken in samples.items() if rules.strict and not ledger.read("findings") else ():
        outcome.growth[number] = audit.growth(taken)
        for name, (early, late, grew) in outcome.growth[number].items():
            if grew:
                ledger.write("findings", f"growth: worker {number} went from {early:g} to {late:g} {name}")


def _watch(rules, crew, mounts, outcome):
    outcome.latest = max(outcome.latest, crew.look())
    if outcome.latest > rules.slack:
        crew.ledger.write("findings", f"late: a call outlasted its deadline by {outcome.latest:.2f} s")
    for tier, cap in audit.CAPS.items():
        outcome.fullest[tier] = max(outcome.fullest[tier], taken := audit.taken(mounts[tier], tier))
        if taken > cap:
            crew.ledger.write("findings", f"over the cap: the {tier} tier took {taken:,} of {cap:,} bytes")
        with suppress(FileNotFoundError):
            outcome.stores.update(mounts[tier].glob("store/*/v1-*"))


@contextmanager
def _tmpfs(folder):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
