"""kvconnector's saves and verified loads beside the best of Mooncake's raw client, over a link with added delay.

Run it as root with `make bench-mooncake`. The master and the holder are on the far side of the link. The raw client
moves whole objects to and from one flat buffer, and checks nothing. It is first tried with every number of threads and
batch size, and the fastest ways then take turns with kvconnector. It runs in two forms: as Mooncake ships it, and with
the TCP variables and the thread priority that kvconnector gives its own client.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import socket
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np

from kvconnector_mooncake import child, throwaway, throwaway_cluster
from kvconnector_mooncake.process import TUNING
from tests.benchmarks.delayed_link import FAR, NEAR, delayed_link
from tests.support import Engine, chain

THREADS, BATCHES, FINALISTS = (1, 2, 4, 8), (4, 16, 64, 256), 2
VERBS = ("save", "load")
OURS = "kvconnector"
FORMS = {"raw": False, "raw, tuned as ours": True}


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay", type=float, default=1.0, help="milliseconds, in each direction")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--blocks", type=int, default=512, help="in each round")
    parser.add_argument("--block-kib", type=int, default=640, help="640 is Llama-3-70B on one of 8 ranks")
    return parser.parse_args()


class Raw:
    """Mooncake's client, in a process of its own for each form."""

    this = None

    @classmethod
    def join(cls, master, blocks, block_bytes, is_tuned):
        os.environ.update(TUNING if is_tuned else {}, MC_LOG_LEVEL="ERROR")
        os.environ["MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER"] = "65535"
        from mooncake.store import MooncakeDistributedStore

        raw = cls.this = cls()
        raw.store, raw.flat = MooncakeDistributedStore(), np.ones((blocks, block_bytes), np.uint8)
        assert raw.store.setup(NEAR, "P2PHANDSHAKE", 0, 16 << 20, "tcp", "", master) == 0
        assert raw.store.register_buffer(raw.flat.ctypes.data, raw.flat.nbytes) == 0
        prepare = child._lower_priority if is_tuned else None
        raw.pools = {threads: ThreadPoolExecutor(threads, initializer=prepare) for threads in THREADS}

    @classmethod
    def one_round(cls, threads, batch):
        raw = cls.this
        count, size = raw.flat.shape
        names, rows = [f"raw-{number}" for number in range(count)], [row.ctypes.data for row in raw.flat]
        parts = [slice(first, first + batch) for first in range(0, count, batch)]

        def timed(method, expected):
            began = time.perf_counter()
            calls = [raw.pools[threads].submit(method, names[at], rows[at], [size] * len(rows[at])) for at in parts]
            assert all(set(call.result()) == {expected} for call in calls)
            return time.perf_counter() - began

        seconds = timed(raw.store.batch_put_from, 0), timed(raw.store.batch_get_into, size)
        assert set(raw.store.batch_remove(names, True)) == {0}
        return seconds


def our_round(engine, connector, content):
    prefix = chain(len(engine.ids))
    engine.memory[:] = content
    began = time.perf_counter()
    saved = connector.save(prefix, engine.ids)
    save_seconds = time.perf_counter() - began
    engine.memory[:] = 0
    began = time.perf_counter()
    loaded = connector.load(prefix, engine.ids)
    load_seconds = time.perf_counter() - began
    assert saved.blocks == loaded.blocks == len(engine.ids) and np.array_equal(engine.memory, content)
    assert connector.clear()
    return save_seconds, load_seconds


def round_trip(master):
    """Return the seconds that it takes to connect, which is one round trip."""
    began = time.perf_counter()
    with socket.create_connection((FAR, int(master.rpartition(":")[2]))):
        return time.perf_counter() - began


def fastest_ways(process):
    """Return the (threads, batch) pairs that were among the fastest for a save or for a load."""
    process.submit(Raw.one_round, 2, 16).result()
    seconds = {way: process.submit(Raw.one_round, *way).result() for way in itertools.product(THREADS, BATCHES)}
    return {way for verb in (0, 1) for way in sorted(seconds, key=lambda way: seconds[way][verb])[:FINALISTS]}


def spread(values):
    return f"{statistics.median(values):6.2f} ({min(values):.2f} to {max(values):.2f})".ljust(24)


def report(speeds):
    print(f"{'GB/s: median (least to most)':52}", *(f"  {verb:22}" for verb in VERBS), sep="")
    for (form, way), rounds in speeds.items():
        name = f"{form}: {way[0]} threads, {way[1]} objects a call" if way else form
        print(f"{name:52}", *map(spread, np.array(rounds).T), sep="")
    print("Ratios to the way with the best median, taken round by round")
    for form in FORMS:
        ways = np.array([rounds for (name, _), rounds in speeds.items() if name == form])
        best = [ways[np.median(ways[:, :, verb], axis=1).argmax(), :, verb] for verb in (0, 1)]
        print(f"{OURS + ' / ' + form:52}", *map(spread, np.array(speeds[OURS, None]).T / best), sep="")


def main():
    options = parse()
    for name in [name for name in os.environ if name.startswith("MOONCAKE_")]:
        del os.environ[name]
    engine = Engine(options.blocks, pieces=32, piece_bytes=options.block_kib * 32)
    content = np.random.default_rng(0).integers(0, 256, engine.memory.shape, np.uint8)
    with ExitStack() as stack:
        throwaway._HOST = FAR
        store = throwaway_cluster(content.nbytes * 3 // 2 + (64 << 20))
        cluster = stack.enter_context(delayed_link(options.delay / 1000, lambda: stack.enter_context(store)))
        master = cluster.environment["MOONCAKE_MASTER"]
        trip = statistics.median(round_trip(master) for _ in range(21))
        print(f"{options.blocks} blocks of {options.block_kib} KiB, a round trip of {1000 * trip:.1f} ms, ", end="")
        print(f"{options.rounds} rounds, {len(os.sched_getaffinity(0))} cores")
        contenders = {}
        for form, is_tuned in FORMS.items():
            process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            process.submit(Raw.join, master, options.blocks, options.block_kib << 10, is_tuned).result()
            for way in sorted(fastest_ways(process)):
                contenders[form, way] = lambda process=process, way=way: process.submit(Raw.one_round, *way).result()
        os.environ.update(cluster.environment, MOONCAKE_LOCAL_HOSTNAME=NEAR)
        connector = stack.enter_context(engine.connect(backend="mooncake", timeout=60))
        contenders[OURS, None] = lambda: our_round(engine, connector, content)
        our_round(engine, connector, content)
        speeds, order = {name: [] for name in contenders}, random.Random(0)
        for _ in range(options.rounds):
            for name in order.sample(list(contenders), len(contenders)):
                speeds[name].append([content.nbytes / 1e9 / seconds for seconds in contenders[name]()])
        report(speeds)


if __name__ == "__main__":
    main()
