"""A stand-in engine whose right bytes are known for every key, and ways to run it in other processes."""

import hashlib
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np

import kvconnector as kvc
from kvconnector.keys import encoding

ROOT = Path(__file__).parent.parent
MODEL = kvc.ModelIdentity("test weights")
BLOCK = 16


def chain(blocks, name=0, **options):
    """A prefix of `blocks` full blocks. Different names share no block."""
    return kvc.Prefix.from_tokens(range(name << 24, (name << 24) + blocks * BLOCK), BLOCK, **options)


class Engine:
    """Paged memory without torch, so that a child process starts quickly."""

    def __init__(self, blocks=64, pieces=4, piece_bytes=4096, block_size=BLOCK, dtype="uint8", **layout):
        self.memory = np.zeros((pieces, blocks, piece_bytes), dtype=np.uint8)
        regions = [(piece.ctypes.data, piece_bytes, piece_bytes) for piece in self.memory]
        self.cache = kvc.PagedCache.from_addresses(
            regions, block_size, num_blocks=blocks, dtype=dtype, owner=self.memory, **layout
        )
        self.ids = np.random.default_rng(0).permutation(blocks).tolist()

    def connect(self, model=MODEL, **settings):
        return kvc.connect(model, self.cache, **settings)

    def kv(self, prefix, place):
        """What this engine computes for one of its blocks."""
        key = prefix.keys[(place + 1) * self.cache.layout.block_size // prefix.block_size - 1]
        seed = hashlib.sha256(key + self.cache.layout.to_json().encode()).digest()
        pieces, _, size = self.memory.shape
        content = np.random.default_rng(int.from_bytes(seed, "little")).bytes(pieces * size)
        return np.frombuffer(content, dtype=np.uint8).reshape(pieces, size)

    def compute(self, prefix):
        """Fill the first blocks of `self.ids`, and return that table."""
        for place in range(len(prefix.keys) * prefix.block_size // self.cache.layout.block_size):
            self.memory[:, self.ids[place]] = self.kv(prefix, place)
        return self.ids

    def holds(self, prefix, places):
        return all(np.array_equal(self.memory[:, self.ids[place]], self.kv(prefix, place)) for place in places)

    def save(self, connector, prefix, start=0):
        return connector.save(prefix, self.compute(prefix), start)

    def load(self, connector, prefix, start=0):
        """Load into scribbled memory, and check every block that the result vouches for."""
        self.memory[:] = 0xEE
        loaded = connector.load(prefix, self.ids, start)
        assert self.holds(prefix, range(start, start + loaded.blocks))
        assert sum(loaded.by_tier.values()) == loaded.blocks
        return loaded


def spawn(code, *arguments, launcher=(), **options):
    """Start `code` in a new interpreter that has imported `kvc` and this module's names."""
    program = "import os, sys\nimport kvconnector as kvc\nfrom tests.support import *\n" + textwrap.dedent(code)
    command = [*launcher, sys.executable, "-u", "-c", program, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options)


def run(code, *arguments, **options):
    """Run `code` as `spawn` does, insist that it succeeds, and return what it printed."""
    with spawn(code, *arguments, **options) as process:
        try:
            output, _ = process.communicate(timeout=240)
        finally:
            process.kill()
    assert process.returncode == 0, output
    return output


def server_program(name):
    """The path of a server that scripts/servers.sh installs."""
    path = ROOT / ".venv-servers/bin" / name
    assert path.exists(), f"{name} is not installed: run scripts/servers.sh"
    return path


def eventually(condition, seconds=120):
    """Wait for something that happens in the background and gives no signal."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def raise_time_floors(patch=setattr):
    """Let a short KVC_TIMEOUT make an outage brief, without also hurrying the start or cutting a lookup to a tenth."""
    from kvconnector.dispatch import guarded_backend, runner
    from kvconnector_mooncake import backend

    for module, name in (
        (guarded_backend, "_LEAST_TO_SET_UP"),
        (runner, "_LEAST_TO_CLOSE"),
        (guarded_backend, "_SHORTEST_LOOKUP"),
        (backend, "_LEAST_TO_JOIN"),
    ):
        assert hasattr(module, name)
        patch(module, name, 60.0)


def metric(connector, name, **labels):
    return connector.metrics.get_sample_value(f"kvconnector_{name}", labels) or 0


def without_notices(names, namespace="default"):
    """Leave out the objects in which `clear` has recorded its time."""
    mark = encoding.digest("erasures", name=namespace)[:16].hex()
    return [name for name in names if mark not in str(name)]
