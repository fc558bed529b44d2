"""The `files`, `s3` and `valkey` backends on real servers on this machine. Run it with `make bench-shared`.

load: a verified load beside each raw client's best read of the same bytes, as `kvconnector bench` measures it.
hold: the time for which saves hold the engine's blocks with `local,s3`, over the time with `local` alone.
requests: what S3 is asked for a prompt of 32,768 tokens.
"""

import argparse
import itertools
import os
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import kvconnector as kvc
from kvconnector.cli.bench import copies
from kvconnector.cli.bench.rig import MODEL, Rig, prefix, require_complete, scratch
from kvconnector.cli.bench.timing import cost
from tests.plugins.files import server as files
from tests.plugins.s3 import server as s3
from tests.plugins.valkey import server as valkey

SHAPE, DELAY = "llama3-70b-tp8", 0.03
PROMPT_BLOCKS, CHUNK_BLOCKS, SHARDS = 2048, 128, 8
STEP_SECONDS = 0.2  # in which 8 GPUs compute a chunk of 2,048 tokens, at 10,000 a second
STORES = {
    "files": ("files", files.running),
    "s3": ("s3", s3.running),
    "s3, 30 ms away": ("s3", lambda folder: s3.running(folder, delay=DELAY)),
    "valkey": ("valkey", valkey.running),
    "valkey, three nodes": ("valkey", lambda folder: valkey.running(folder, nodes=3)),
}


@contextmanager
def serving(store):
    backend, running = STORES[store]
    with tempfile.TemporaryDirectory(prefix="kvc-bench-") as folder, running(Path(folder)) as server:
        direct = {"AWS_ENDPOINT_URL": server.direct_url} if store == "s3" else {}
        with mock.patch.dict(os.environ, server.environment | direct | {"KVC_BACKEND": backend}):
            yield server


def show(name, figure):
    speed = f", {figure.gib_per_second:.2f} GiB/s" if figure.gib_per_second else f", {1000 * figure.seconds:.1f} ms"
    print(f"{name}: {figure.median:.2f} ({figure.low:.2f} to {figure.high:.2f}) of the {figure.ratio_of}{speed}")


def load(given):
    rig = Rig(SHAPE, given.mib << 20)
    for store in given.store or STORES:
        with serving(store):
            for figure in copies.measure(rig, given.rounds, 1):
                if "memmove" not in figure.ratio_of:
                    show(f"load, {store}", figure)


def hold(given):
    rig, numbers = Rig(SHAPE, 4 * CHUNK_BLOCKS * 640 << 10), itertools.count()

    def held(connector, chunks, blocks):
        """Save a new prompt in `chunks`, a step apart, and return the saves' seconds once the backlog is empty."""
        whole, seconds = prefix(next(numbers), chunks * blocks), 0.0
        for start in range(0, chunks * blocks, blocks):
            time.sleep(STEP_SECONDS)
            began = time.perf_counter()
            require_complete(connector.save(whole.head(start + blocks), rig.ids, start))
            seconds += time.perf_counter() - began
        for feed in connector._session.feeds.values():
            feed.settle(600)
        return seconds

    with serving("s3, 30 ms away"), ExitStack() as stack:
        connectors = []
        for backend in ("local", "local,s3"):
            settings = stack.enter_context(scratch(backend=backend, dram_size=2 * rig.stored_size))
            connectors.append(stack.enter_context(kvc.connect(MODEL, rig.cache, **settings)))
            for _ in range(3):  # fills the store, so that no save pays for untouched memory
                held(connectors[-1], 1, rig.blocks)
        cases = {"one save of 8,192 tokens": (1, rig.blocks), "one save of 16 tokens": (1, 1)}
        cases["four saves of 2,048 tokens, while the earlier ones are written behind"] = (4, CHUNK_BLOCKS)
        for name, case in cases.items():
            alone, behind = zip(*([held(each, *case) for each in connectors] for _ in range(given.rounds)), strict=True)
            show(f"hold, {name}", cost(SHAPE, name, behind, "local alone", alone))


def requests(given):
    rig, whole = Rig(SHAPE, PROMPT_BLOCKS * 640 << 10), prefix(0, PROMPT_BLOCKS)
    caches = [kvc.PagedCache.from_tensors(rig.tensors, 16, shard=str(number)) for number in range(SHARDS)]

    def count(name, call):
        before, began = len(server.proxy.requests), time.perf_counter()
        result = call()
        print(f"requests, {name}: {len(server.proxy.requests) - before} in {time.perf_counter() - began:.2f} s")
        return result

    def save_behind(cache):
        with scratch(backend="local,s3", dram_size=2 * rig.stored_size, namespace="default") as settings:
            connector = kvc.connect(MODEL, cache, **settings)
            count("save behind local", lambda: (connector.save(whole, rig.ids), connector.close(timeout=600)))

    with serving("s3, 30 ms away") as server:
        save_behind(caches[0])
        with kvc.connect(MODEL, caches[1], timeout=600) as connector:
            require_complete(count("save", lambda: connector.save(whole, rig.ids)))
            require_complete(count("load", lambda: connector.load(whole, rig.ids)))
            for cache in caches[2:]:
                require_complete(connector.with_cache(cache).save(whole, rig.ids))
        with kvc.connect(MODEL, [cache.layout for cache in caches]) as scheduler:
            for shared in (0, PROMPT_BLOCKS, 1234):
                tokens = [*whole.token_ids[: 16 * shared], *[1 << 30] * 16 * (PROMPT_BLOCKS - shared)]
                asked = kvc.Prefix.from_tokens(tokens, 16)
                found = count(f"lookup of {shared} stored blocks", lambda asked=asked: scheduler.lookup(asked))
                assert found == shared


def main():
    figures = {"load": load, "hold": hold, "requests": requests}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--figure", action="append", choices=figures, help="all by default")
    parser.add_argument("--store", action="append", choices=STORES, help="for the load; all by default")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--mib", type=int, default=512, help="the size of the load")
    given = parser.parse_args()
    for name in [name for name in os.environ if name.startswith(("KVC_", "AWS_", "VALKEY_"))]:
        del os.environ[name]
    for figure in given.figure or figures:
        figures[figure](given)


if __name__ == "__main__":
    main()
