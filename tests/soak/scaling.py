"""Times each job at its usual size and at ten times that. It only reports: tests/test_limits.py judges, by counts."""

import tempfile
import time
from collections import defaultdict

import numpy as np

import kvconnector as kvc
from tests.support import BLOCK, Engine

_TOKENS = (100_000, 1_000_000)
_REPEATS = 3


def _jobs(tokens):
    """Yield each job's name as it ends."""
    prefix = kvc.Prefix.from_tokens(np.arange(tokens), BLOCK)
    yield "make the prefix"
    blocks = len(prefix.keys)
    engine = Engine(blocks, pieces=2, piece_bytes=2048)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as dram, tempfile.TemporaryDirectory() as disk:
        settings = {"backend": "local", "dram_dir": dram, "disk_dir": disk, "disk_size": "1g", "timeout": 600}
        for tier, size in (("DRAM", "1g"), ("disk", 0)):
            with engine.connect(**settings, dram_size=size) as connector:
                yield None
                if size:
                    assert connector.save(prefix, engine.ids).blocks == blocks
                    yield "save"
                assert connector.lookup(prefix) == blocks
                yield f"look up in {tier}"
                assert connector.load(prefix, engine.ids).blocks == blocks
                yield f"load from {tier}"


def main():
    times = defaultdict(lambda: defaultdict(list))
    for tokens in _TOKENS * _REPEATS:
        began = time.perf_counter()
        for job in _jobs(tokens):
            times[job][tokens].append(time.perf_counter() - began)
            began = time.perf_counter()
    del times[None]
    print(f"{_TOKENS[0]:,} and {_TOKENS[1]:,} tokens in blocks of {BLOCK}, the best of {_REPEATS}:")
    for job, measured in times.items():
        small, large = (min(measured[tokens]) for tokens in _TOKENS)
        print(f"  {job}: {small * 1000:.0f} ms, {large * 1000:.0f} ms, {large / small:.1f} times")


if __name__ == "__main__":
    main()
