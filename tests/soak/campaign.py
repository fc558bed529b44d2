"""The fault campaign: its stages, and how one of them is run and judged."""

import enum
import hashlib
import math
import random
import re
import time
from collections import Counter
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field

from kvconnector_mooncake import throwaway_cluster
from tests.soak import audit, retention, shared
from tests.soak.crew import SURVIVORS, Crew
from tests.soak.faults import Faults, tmpfs
from tests.soak.ledger import ORDERS, TIERS, Ledger
from tests.soak.lockstep import LockstepCrew, Stuck
from tests.soak.worker import HUNG, Conditions
from tests.soak.workload import TIMEOUT

_TICK = 0.03
# Forks and commands have the workers' timeout too, or one answer that never comes would hold up a stage.
_TIMEOUTS = {"KVC_TIMEOUT": TIMEOUT, "KVC_PREFETCH_TIMEOUT": TIMEOUT}
_WALK_TICKS = 5  # between two walks of a shared folder, which take a while
_FATAL = ("crash", "too slow", "no hits")  # no stage can go on after these
# The master gives up on a dead holder, and on a lease, sooner than by default, so that more faults fit in.
_MASTER_FLAGS = ("--client_ttl=2", "--default_kv_lease_ttl=1000")


class Mode(enum.Enum):
    FREE = "the processes run freely, and faults come at times of the real clock"
    BRIEF = "as FREE, with a log, and too short to judge growth"
    LOCKSTEP = "one thread runs at a time, on a simulated clock, and everything replays from the seed"
    ROUNDS = "each round has a request for each caller and at most one fault, and those replay from the seed"


@dataclass(frozen=True)
class Stage:
    """It runs until it has reached `loads` and `faults`, and has had each kind of fault."""

    name: str
    mode: Mode
    backends: tuple[str, ...]  # one for each worker
    weights: dict[str, int]  # of the methods of `Faults`
    loads: int
    faults: int
    pace: float  # mean seconds between two faults
    pause: float = 3.0  # the longest pause or outage. This outlasts every deadline, and a writer's patience for a lock
    slack: float = 1.0  # seconds by which a call may outlast its deadline
    harms_files: bool = False
    has_tenants: bool = False  # with an age limit, quotas and an encrypted disk
    store: type[shared.SharedFaults] | None = None  # a shared tier, which serves `loads` after each kind of fault


_PROCESSES = {"kill_worker": 8, "pause_worker": 6, "fork": 2, "clear": 1, "reconnect": 1, "clear_command": 1}
_LOCAL = {"fill_tmpfs": 1, "fill_disk": 1, "verify_command": 2}
_DATA = {"flip_data": 10, "flip_arena": 4, "cut_data": 4, "delete_data": 2, "delete_lock_file": 1}
_INDEX = {"flip_index": 8, "cut_index": 4, "delete_index": 1, "wipe_folder": 1}
_TENANTS = _PROCESSES | _LOCAL | {"clear_salt_command": 4, "expire_command": 2, "resize_command": 2, "kill_command": 3}
_SERVERS = {f"{harm}_{role}": 4 for harm in ("kill", "pause") for role in ("master", "holder", "client")}
_OBJECTS = {f"{harm}_objects": 3 for harm in ("flip", "cut", "delete", "mix_up")} | {"hang_objects": 1}
_STALLS = {"stall_thread": 10, "overtake_threads": 10}
_FOUR, _REMOTE = ("local",) * 4, ("mooncake", "local,mooncake", "mooncake")
_MIXED = ("local,objects", "objects") * 2
_FILES = _PROCESSES | _LOCAL | _DATA | _INDEX
_MOONCAKE = _PROCESSES | {"kill_worker": 4, "pause_worker": 4} | _SERVERS
_KEY_VALUE = {"kill_worker": 2, "pause_worker": 1, "stall_thread": 4, "fork": 1, "reconnect": 1} | _OBJECTS
_STORED = {f"{harm}_stored": 3 for harm in ("flip", "cut", "delete", "swap")}
_HARMS = {*_STORED, "flip_arena"}
_WORKERS = _PROCESSES | {"kill_worker": 4, "pause_worker": 4, "verify_command": 1, "flip_arena": 2, "fill_tmpfs": 1}
_SHARED = _WORKERS | _STORED | {"kill_server": 1, "pause_server": 2, "fill_store": 2}
_FOLDER = _SHARED | {"slow_store": 2, "stale_handles": 2, "io_errors": 2}
_BUCKET = _SHARED | {"slow_store": 2, "refuse_requests": 2, "cut_bodies": 3}
_VALKEY = _SHARED | {"drop_connections": 2}


def _long(name, store, weights, loads, faults=110):
    return Stage(name, Mode.FREE, _sharing(store), weights, loads, faults, 0.4, store=store)


def _short(name, store, weights):
    return Stage(name, Mode.BRIEF, _sharing(store), weights, 1_500, 0, 0.08, pause=0.4, slack=60.0, store=store)


def _sharing(store):
    return (f"local,{store.tier}", store.tier) * 2


LONG = (
    Stage("processes", Mode.FREE, _FOUR, _PROCESSES | _LOCAL, 450_000, 350, 0.2),
    Stage("files", Mode.FREE, _FOUR, _FILES, 450_000, 600, 0.15, harms_files=True),
    Stage("tenants", Mode.FREE, _FOUR, _TENANTS, 200_000, 250, 0.25, has_tenants=True),
    Stage("mooncake", Mode.FREE, _REMOTE, _MOONCAKE, 100_000, 50, 1.5),
    _long("shared_files", shared.Folder, _FOLDER, 20_000),
    _long("s3", shared.Bucket, _BUCKET, 20_000),
    # Its pools of buffers take a minute to fill, which in a shorter stage looks like growth.
    _long("valkey", shared.ValkeyCluster, _VALKEY | {"kill_node": 1, "pause_node": 2}, 250_000, 550),
)
SHORT = (
    Stage("processes", Mode.LOCKSTEP, _FOUR, _PROCESSES | _LOCAL | _STALLS, 10_000, 22, 0.06, slack=0.5),
    Stage("files", Mode.LOCKSTEP, _FOUR, _FILES | {"flip_arena": 40}, 5_000, 24, 0.06, slack=0.5, harms_files=True),
    Stage("objects", Mode.LOCKSTEP, _MIXED, _KEY_VALUE, 5_000, 10, 0.05, slack=0.5),
    # A loaded machine can hold any thread up for seconds, so here only a hang counts as late.
    Stage("mooncake", Mode.ROUNDS, _REMOTE, _MOONCAKE, 0, 0, 0, pause=0.6, slack=60.0),
    Stage("tenants", Mode.BRIEF, _FOUR, _TENANTS, 5_000, 30, 0.15, pause=0.4, slack=60.0, has_tenants=True),
    _short("shared_files", shared.Folder, _FOLDER),
    _short("s3", shared.Bucket, _BUCKET),
    _short("valkey", shared.Valkey, _VALKEY),
)


@dataclass(frozen=True)
class Rules:
    seed: int
    limit: float  # seconds for one stage
    until: str = ""  # a stage ends at the first finding that matches this pattern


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
    log: list[str] = field(default_factory=list)  # what a run with the same seed must repeat


def run(stage, rules, folder):
    """Run a stage in an empty `folder`, up to its first finding. Needs the namespaces that `__main__` makes."""
    began, outcome = time.monotonic(), Outcome()
    ledger = Ledger(folder, len(stage.backends), logged=stage.mode is not Mode.FREE)
    with ExitStack() as stack:
        mounts = {tier: stack.enter_context(tmpfs(folder / tier)) for tier in audit.CAPS}
        server = stack.enter_context(_server(stage, folder / "server"))
        variables = (server.environment if server else {}) | (_TIMEOUTS if stage.store else {})
        (folder / "env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
        common = {"env_file": folder / "env"}
        if stage.has_tenants:
            common |= retention.settings(folder)
            retention.Retention(folder, "a")  # which makes the files that the workers share
        for tier, cap in audit.CAPS.items():
            common |= {f"{tier}_dir": mounts[tier] / "store", f"{tier}_size": cap}
        settings = [
            common | {"backend": backend, "namespace": "ab"[number == 3]}
            for number, backend in enumerate(stage.backends)
        ]
        crew = _crew(stage, rules, ledger, settings)
        stack.callback(crew.close)
        try:
            _Run(stage, rules, crew, mounts, server, outcome).to_the_end(settings[0])
        except Stuck as stuck:
            ledger.write("findings", f"hang: {stuck}")
    outcome.counts = {name: int(crew.rows[name].sum()) for name in (*TIERS, "calls", "saved", "refused")}
    outcome.findings = list(dict.fromkeys(ledger.read("findings")))
    outcome.restarts = Counter(ledger.read("restarts"))
    outcome.notes, outcome.seconds = ledger.read("notes"), time.monotonic() - began
    return outcome


def _server(stage, folder):
    if any("mooncake" in backend for backend in stage.backends):
        return throwaway_cluster("64MB", master_flags=_MASTER_FLAGS)
    return stage.store.running(folder) if stage.store else nullcontext()


def _crew(stage, rules, ledger, settings):
    lockstep = stage.mode is Mode.LOCKSTEP
    conditions = Conditions(
        seed=f"{rules.seed} {stage.name}",
        hurry=0.08 if lockstep else 0.005,  # in lockstep a call also waits for the turns of all the others
        may_find_damage=stage.harms_files or stage.mode is Mode.ROUNDS,
        # Against damage, and against a remote store that reuses its memory, the checksum is the only defence.
        colliding=not (stage.harms_files or stage.has_tenants) and set(stage.backends) == {"local"},
        logs_results=lockstep,
        writes_behind=bool(stage.store),
        has_tenants=stage.has_tenants,
    )
    if lockstep:
        return LockstepCrew(ledger, settings, conditions)
    options = {Mode.FREE: {"watched": SURVIVORS}, Mode.BRIEF: {}, Mode.ROUNDS: {"allowed": 0}}
    return Crew(ledger, settings, conditions, **options[stage.mode])


class _Run:
    """Injects one stage's faults, and watches from outside what the workers cannot see."""

    def __init__(self, stage, rules, crew, mounts, server, outcome):
        self._stage, self._rules, self._crew, self._mounts, self._outcome = stage, rules, crew, mounts, outcome
        self._ledger, self._chooser = crew.ledger, random.Random(crew.conditions.seed)
        self._faults = (stage.store or Faults)(self._chooser, crew, mounts, server, stage.pause)
        self._server, self._watches = server, 0
        self._hits = dict.fromkeys(stage.backends if stage.store else (), (0, crew.now()))  # how many, and since when
        self._untried = self._chooser.sample(list(stage.weights), len(stage.weights))
        self._end = crew.now() + rules.limit
        self._samples = {number: [] for number in SURVIVORS if stage.mode is Mode.FREE}

    def to_the_end(self, settings):
        stage, ledger = self._stage, self._ledger
        self._play_rounds() if stage.mode is Mode.ROUNDS else self._torment()
        self._faults.end_those_due(math.inf)
        if not self._is_over():
            self._judge_growth()
            self._crew.finish()
            self._watch()
        if stage.mode is Mode.LOCKSTEP:
            self._outcome.log = [*ledger.read("log"), *_contents(self._mounts)]
        elif stage.mode is Mode.BRIEF:
            self._outcome.log = ledger.read("log")
        if self._is_over():
            return
        if stage.store:  # an awaited save's hold is meant to outlive its process for KVC_PREFETCH_TIMEOUT
            time.sleep(TIMEOUT)
        settings = settings | dict.fromkeys(("max_age", "quota", "salt_quota"))
        findings = [*([] if stage.harms_files else audit.leftovers(self._mounts, settings)), *audit.recovery(settings)]
        if stage.store:
            findings += audit.write_behind(settings, stage.store.tier)
        if not self._crew.conditions.may_find_damage and len(self._outcome.stores) > len(self._mounts):
            findings.append("lost store: one was replaced, though no file was harmed")
        for finding in findings:
            ledger.write("findings", finding)

    def _torment(self):
        stage, crew, chooser, done, next_fault = self._stage, self._crew, self._chooser, self._outcome.faults, 0
        goal = stage.loads
        while not self._is_over():
            lacking = [kind for kind in stage.weights if not done[kind]]
            loads = self._count_hits() if stage.store else crew.loads
            if stage.store and (lacking or not loads):
                goal = loads + max(1, stage.loads)
            has_had_all = done.total() >= stage.faults and not lacking
            if loads >= goal and has_had_all:
                return
            if crew.now() >= next_fault and loads and not (stage.store and has_had_all):
                if self._inject(kind := self._draw_for_store(lacking) if stage.store else self._draw(lacking)):
                    self._ledger.log(f"{crew.now():.6f} fault: {kind} {self._faults.target}")
                    next_fault = crew.now() + chooser.uniform(0, 2 * stage.pace)
                for number, taken in self._samples.items():
                    with suppress(OSError, TypeError):  # `look` reports a death
                        taken.append(audit.census(crew.processes[number].pid, crew.rows[number][-1]["pooled"]))
            self._tick()

    def _draw(self, lacking):
        drawn = self._chooser.choices(list(self._stage.weights), list(self._stage.weights.values()))
        return self._untried.pop() if self._untried else self._chooser.choice(lacking + drawn)

    def _draw_for_store(self, lacking):
        """Do no damage in the first third, nor until every other fault has come, so that none may be found so long."""
        stage, done = self._stage, self._outcome.faults.total()
        harmless = [kind for kind in stage.weights if kind not in _HARMS]
        is_early = bool(harmless) and (done < stage.faults / 3 or not (_HARMS | set(ORDERS)).issuperset(lacking))
        kinds = harmless if is_early else list(stage.weights)
        if not (first := [kind for kind in kinds if kind in lacking]):
            first = self._chooser.choices(kinds, [stage.weights[kind] for kind in kinds])
        if (kind := self._chooser.choice(first)) in _HARMS:
            self._ledger.write("harms", kind)
        return kind

    def _count_hits(self):
        """Return the blocks that the shared tier has served, or 0 until it has served some behind `local` and alone."""
        tier, now = self._stage.store.tier, self._crew.now()
        for backend, (before, since) in self._hits.items():
            count = self._crew.rows[tier][[each == backend for each in self._stage.backends]].sum()
            if count > before:
                self._hits[backend] = count, now
            elif now - since > HUNG:
                self._ledger.write("findings", f"no hits: {tier} served no block to a worker on {backend} in {HUNG} s")
        counts = [count for count, _ in self._hits.values()]
        return sum(counts) if all(counts) else 0

    def _play_rounds(self):
        """Play a round for each fault. A round ends only when all in it is over, so no draw depends on timing."""
        crew, seen = self._crew, set()
        rounds = [None, *self._untried, None]
        for number, kind in enumerate(rounds):
            crew.allow(number + 1)
            self._faults.target, injected = "", kind is None
            while not self._is_over():
                if not injected:  # there may be no client to kill yet
                    self._chooser.seed(f"{crew.conditions.seed} round {number}")
                    injected = self._inject(kind)
                self._tick()
                if crew.is_idle and self._faults.are_over:
                    break
            self._outcome.log.append(f"round {number}: {kind or 'no fault'} {self._faults.target}")
            # A forked child's requests are left out, as it makes none unless it can connect.
            requests = {line for line in self._ledger.read("log") if re.match(r"worker \d+ caller", line)} - seen
            self._outcome.log += sorted(requests)
            seen |= requests
            if self._is_over():
                return

    def _inject(self, kind):
        injected = self._faults.inject(kind)
        self._outcome.faults[kind] += injected and kind not in ORDERS
        return injected

    def _is_over(self):
        findings = self._ledger.read("findings")
        return any(re.search(self._rules.until, text) or text.startswith(_FATAL) for text in findings)

    def _tick(self):
        crew, done = self._crew, self._outcome.faults
        self._watch()
        crew.wait(_TICK)
        self._faults.end_those_due(crew.now())
        for order in sorted(self._stage.weights.keys() & ORDERS):  # an order counts once it has been carried out
            if (count := int(crew.rows[order].sum())) > done[order]:
                self._ledger.log(f"{crew.now():.6f} fault: {order} is carried out")
            done[order] = count
        if crew.now() > self._end:
            text = f"too slow: {crew.loads} loads and {done.total()} faults in {self._rules.limit:g} s"
            self._ledger.write("findings", text)

    def _judge_growth(self):
        for number, taken in self._samples.items():
            self._outcome.growth[number] = audit.growth(taken)
            for name, (early, late, grew) in self._outcome.growth[number].items():
                if grew:
                    self._ledger.write("findings", f"growth: worker {number} went from {early:g} to {late:g} {name}")

    def _watch(self):
        outcome = self._outcome
        if (latest := self._crew.look()) > max(outcome.latest, self._stage.slack):
            self._ledger.write("findings", f"late: a call outlasted its deadline by {latest:.2f} s")
        outcome.latest = max(outcome.latest, latest)
        for tier, cap in audit.CAPS.items():
            self._check_cap(tier, audit.taken(self._mounts[tier], tier), cap)
            for finding in retention.over_quota(self._mounts[tier]) if self._stage.has_tenants else ():
                self._ledger.write("findings", finding)
            with suppress(FileNotFoundError):
                outcome.stores.update(self._mounts[tier].glob("store/*/v*-*"))
        self._watches += 1
        if self._stage.store is shared.Folder and not self._watches % _WALK_TICKS:
            self._check_cap("files", self._server.stored_bytes(), shared.FILES_SIZE)

    def _check_cap(self, tier, taken, cap):
        if taken > max(self._outcome.fullest[tier], cap):
            self._ledger.write("findings", f"over the cap: the {tier} tier took {taken:,} of {cap:,} bytes")
        self._outcome.fullest[tier] = max(self._outcome.fullest[tier], taken)


def _contents(mounts):
    """Yield a digest of each file of blocks. The index is left out, as SQLite salts its log at random."""
    for mount in mounts.values():
        for path in sorted([*mount.glob("store/*/v*-*/arena"), *mount.glob("store/*/v*-*/segment-*")]):
            yield f"{path.relative_to(mount)}: {hashlib.sha256(path.read_bytes()).hexdigest()}"
