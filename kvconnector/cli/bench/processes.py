"""Times loads from the `local` backend in a new process, in several at once, and next to a busy Python thread."""

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import kvconnector as kvc
from kvconnector.cli.bench import busy_thread
from kvconnector.cli.bench.rig import MODEL, Rig, prefix, require_complete, scratch
from kvconnector.cli.bench.timing import Contender, Figure, speed, time_interleaved

_PROCESSES = 4
_SPAWN = multiprocessing.get_context("spawn")


def measure(rig: Rig, rounds: int, threads: int) -> Iterator[Figure]:
    with (
        scratch(backend="local", dram_size=rig.stored_size, threads=threads) as settings,
        kvc.connect(MODEL, rig.cache, **settings) as connector,
    ):
        stored = prefix(0, rig.blocks)
        require_complete(connector.save(stored, rig.ids))
        firsts = []
        for _ in range(rounds):
            with ProcessPoolExecutor(1, _SPAWN) as pool:
                firsts.append(pool.submit(_first_load, rig.name, rig.size, settings).result())
        loads, limits = zip(*firsts, strict=True)
        yield speed(rig.name, "first load in a new process", loads, "memmove", limits, rig.size)

        with _SPAWN.Manager() as shared, ProcessPoolExecutor(_PROCESSES, _SPAWN) as pool:
            barrier = shared.Barrier(_PROCESSES, timeout=300)
            jobs = [
                pool.submit(_load_in_lockstep, rig.name, rig.size, settings, rounds, barrier) for _ in range(_PROCESSES)
            ]
            seconds = [job.result() for job in jobs][0]  # noqa: RUF015 - every process must have succeeded
        name = f"load, {_PROCESSES} processes at once"
        yield speed(rig.name, name, seconds["load"], "as many memmoves", seconds["memmove"], _PROCESSES * rig.size)

        load = Contender(lambda: require_complete(connector.load(stored, rig.ids)))
        yield from busy_thread.measure(rig, "load", load, rounds)


def _first_load(shape: str, size: int, settings: dict[str, Any]) -> tuple[float, float]:
    rig = Rig(shape, size)
    rig.memmove()
    with kvc.connect(MODEL, rig.cache, **settings) as connector:
        stored = prefix(0, rig.blocks)
        load = Contender(lambda: require_complete(connector.load(stored, rig.ids)))
        seconds = time_interleaved({"memmove": Contender(rig.memmove), "load": load}, 1, warm_ups=0)
    return seconds["load"][0], seconds["memmove"][0]


def _load_in_lockstep(
    shape: str, size: int, settings: dict[str, Any], rounds: int, barrier: Any
) -> dict[str, list[float]]:
    rig = Rig(shape, size)
    with kvc.connect(MODEL, rig.cache, **settings) as connector:
        stored = prefix(0, rig.blocks)

        def together(work: Callable[[], object]) -> Contender:
            return Contender(lambda: (work(), barrier.wait()), barrier.wait)

        load = together(lambda: require_complete(connector.load(stored, rig.ids)))
        return time_interleaved({"memmove": together(rig.memmove), "load": load}, rounds)
