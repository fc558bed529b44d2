"""Measures how far the estimate of `kvconnector stats` is from `replay`, with a trace driven through the real store.

Usage: python -m tests.benchmarks.estimate_error TRACE SHARDS CAPACITY_BLOCKS...
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import kvconnector as kvc
from kvconnector.cli.replay import caches, prompt_hits, trace
from tests.support import Engine

PAGE = 4096


def drive(read, shards, blocks):
    """Serve the trace on every shard, and return the share of its blocks that all shards had.

    Each rank records its loads before any saves, as it does within a second in an engine.
    """
    longest, size, hits = max(map(len, read.chains)), read.block_tokens, 0
    engines = [Engine(longest, 1, 8, size, shard=str(shard)) for shard in range(shards)]
    with ExitStack() as stack:
        ranks = [stack.enter_context(engine.connect(dram_size=blocks * shards * PAGE)) for engine in engines]
        for chain in read.chains:
            tokens = b"".join(key[:4] * size for key in chain)
            prefix = kvc.Prefix.from_tokens(memoryview(tokens).cast("i"), size)
            hits += (found := min(rank.load(prefix, engines[0].ids).blocks for rank in ranks))
            for rank in ranks:
                rank._session.operations.tiers[0].unguarded()._writeback.commit_deferred(lambda: 60)
            for rank in ranks:
                rank.save(prefix, engines[0].ids, found)
    return hits / sum(map(len, read.chains))


def main(path, shards, *capacities):
    read = trace.read(Path(path))
    for blocks in map(int, capacities):
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            os.environ.update(KVC_DRAM_DIR=folder, KVC_DISK_SIZE="0", KVC_TIMEOUT="120")
            real, began = drive(read, int(shards), blocks), time.monotonic()
            command = [sys.executable, "-c", "from kvconnector.cli import main; main()", "stats", "--json"]
            (estimate,) = json.loads(subprocess.check_output(command))["estimates"]
            seconds = time.monotonic() - began
        print(
            f"{blocks} blocks: the store hit {real:.4f}; stats saw {estimate['requests']} requests in {seconds:.1f} s"
        )
        for row in estimate["results"]:
            cache = caches.make("default", int(row["factor"] * blocks), read.chains, read.block_tokens)
            replayed = prompt_hits.hit_rate(read, cache, lambda _: None)
            print(f"  x{row['factor']}: replay {replayed:.4f}, error {row['hit_rate'] - replayed:+.4f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
