"""Times a transfer and a busy Python thread beside each other, which compete for the GIL as an engine's would."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from kvconnector.cli.bench.rig import Rig
from kvconnector.cli.bench.timing import Contender, Figure, speed, time_interleaved


def measure(rig: Rig, verb: str, transfer: Contender, rounds: int) -> Iterator[Figure]:
    alone, beside, idle_turns, busy_turns = [], [], [], []
    for _ in range(rounds):
        alone += time_interleaved({verb: transfer}, 1, warm_ups=0)[verb]
        transfer.prepare()
        took, turn = _spin_during(transfer.run)
        beside.append(took)
        busy_turns.append(turn)
        idle_turns.append(_spin_during(lambda: time.sleep(0.1))[1])
    yield speed(rig.name, f"{verb} beside a busy Python thread", beside, f"a {verb} alone", alone, rig.size)
    yield speed(rig.name, f"a busy Python thread beside a {verb}", busy_turns, "that thread alone", idle_turns, None)


def _spin_during(work: Callable[[], object]) -> tuple[float, float]:
    """Run a Python loop during `work`. Returns the seconds that `work` took, and those of one iteration."""
    turns, began = 0, time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work)
        while not running.done():
            turns += sum(1 for _ in range(200))
        took = time.perf_counter() - began
    running.result()
    return took, took / max(1, turns)
