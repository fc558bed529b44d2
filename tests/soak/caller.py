"""One thread of a worker: it serves requests as an engine would, and compares every loaded byte with the right one."""

import itertools
import random
import time
from collections import deque
from functools import partial

import numpy as np

from tests.soak.ledger import TIERS, due_in
from tests.soak.workload import LAYOUTS, LONGEST, Request
from tests.support import BLOCK, Engine

_POISON = 0xEE


class Caller:
    """Its memory is poisoned between calls: a late load spoils the poison, and a late save stores it."""

    def __init__(self, worker, name, rows, number):
        """`name` seeds the requests. `rows` are the worker's, of which this caller writes the one at `number`."""
        self._worker, self._name, self._rows, self._row = worker, name, rows, rows[number]
        self._retention = worker.retention
        self._engines = {name: deque(_poisoned(layout) for _ in range(2)) for name, layout in LAYOUTS.items()}

    def may_go_on(self):
        return self._row["served"] < self._rows[-1]["allowed"]

    def serve(self, shared):
        """Serve the next request. If this process is killed meanwhile, the one that takes its place starts it again."""
        name, conditions = f"{self._name} request {int(self._row['served'])}", self._worker.conditions
        request = Request.draw(f"{conditions.seed} {name}", conditions.hurry, conditions.has_tenants)
        self._worker.ledger.log(f"{name}: {request}")
        prefix, right = request.prefix(), request.right_bytes(self._worker.settings["namespace"], conditions.colliding)
        engines = self._engines[request.prompt.layout]
        for turn in request.turns:
            connector = shared.with_cache(engines[0].cache, request.prompt.model)
            reasons = self._turn(connector, engines[0], request, turn, prefix, right)
            if "timeout" in reasons:  # the backend may still be at work, and no later call must cover its traces
                engines.rotate()
            if "unavailable" in reasons:
                time.sleep(0.02)  # an open breaker answers at once, and this thread would spin
        self._check_poison(engines[1].memory)
        self._row["served"] += 1

    def check_memory(self):
        for engines in self._engines.values():
            for engine in engines:
                self._check_poison(engine.memory)

    def _turn(self, connector, engine, request, turn, prefix, right):
        """Return why the load, and the save if there was one, ended early."""
        memory, start, count = engine.memory, turn.start, request.blocks
        ids = np.random.default_rng(turn.table).permutation(LONGEST)
        self._check_poison(memory)
        hint = self._timed(0, connector.prefetch, prefix) if turn.prefetch else None
        if turn.lookup:
            found = self._timed(turn.lookup, connector.lookup, prefix, timeout=turn.lookup)
            self._log(f"lookup: {found}")
        retention = self._retention
        limits = retention and retention.limits(request.prompt.salt)
        loaded = self._move(turn, turn.load, connector.load, connector.load_async, prefix, ids, start)
        self._log(f"load: {loaded}")
        end, window = start + loaded.blocks, engine.cache.layout.window
        first = max(start, end - window // BLOCK) if window else start
        if retention:
            for finding in retention.judge(memory[:, ids[first:end]], limits):
                self._worker.complain(finding)
            memory[0, ids[first:end], :8] = right[0, first:end, :8]
        self._compare(request.prompt, memory[:, ids[first:end]], right[:, first:end], loaded.head(end - first))
        if sum(loaded.by_tier.values()) != loaded.blocks or end > count or (end < count) != bool(loaded.reason):
            self._worker.complain(f"wrong count: {loaded} for blocks {start} to {count}")
        memory[:, ids[start:count]] = _POISON
        self._check_poison(memory)
        if hint and turn.withdraw:
            self._timed(0, hint.withdraw)
        if end == count or not turn.save:
            return [loaded.reason]
        memory[:, ids[:count]] = right
        if retention:
            number = retention.stamp(memory, ids[:count])
            saving = connector.save_async(prefix, ids, 0 if start else end, timeout=turn.save)
            retention.note_begun(number)
            self._row["saved"] += (saved := self._timed(turn.save, saving.result)).blocks
        else:
            saved = self._save(connector, turn, prefix, ids, 0 if start else end)
        self._log(f"save: {saved}")
        memory[:, ids[:count]] = _POISON
        return [loaded.reason, saved.reason]

    def _save(self, connector, turn, prefix, ids, start):
        """Return the last save's result. Small steps, as in decoding, make packs to merge and saves to join."""
        awaited, steps = False, ()
        if self._worker.conditions.writes_behind:
            pick = random.Random(turn.table)
            awaited = pick.random() < 0.2
            steps = range(start + 2, len(prefix.keys), 2)[:5] if pick.random() < 0.2 else ()
        calls = [partial(call, awaited=awaited) for call in (connector.save, connector.save_async)]
        for first, end in itertools.pairwise((start, *steps, len(prefix.keys))):
            saved = self._move(turn, turn.save, *calls, prefix.head(end), ids, first)
            self._row["saved"] += saved.blocks
            if saved.reason:
                break
        return saved

    def _check_poison(self, memory):
        if memory.min() != _POISON or memory.max() != _POISON:
            self._worker.complain("stray write: the engine's memory changed where no call was at work")
            memory[:] = _POISON

    def _compare(self, prompt, got, right, loaded):
        if wrong := np.count_nonzero(got != right):
            self._worker.complain(f"wrong bytes: {wrong:,} in a load of {loaded.by_tier} for {prompt}")
        for tier in TIERS:
            self._row[tier] += loaded.by_tier.get(tier, 0)

    def _move(self, turn, seconds, blocking, background, *arguments):
        if turn.blocking:
            return self._timed(seconds, blocking, *arguments, timeout=seconds)
        return self._timed(seconds, lambda: background(*arguments, timeout=seconds).result())

    def _timed(self, seconds, call, *arguments, **options):
        with due_in(seconds, self._rows, self._row):
            return call(*arguments, **options)

    def _log(self, result):
        if self._worker.conditions.logs_results:
            self._worker.ledger.log(f"{self._name} {result}")


def _poisoned(layout):
    engine = Engine(blocks=LONGEST, **layout)
    engine.memory[:] = _POISON
    return engine
