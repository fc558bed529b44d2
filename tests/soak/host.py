"""A host under load: 8 shard processes and a scheduler, prompts of 32,768 tokens, a store that fills, and kills.

Run it for a long campaign: `python -m tests.soak.host --prompts 100`.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

import kvconnector as kvc
from tests.local import check_arena, files, query
from tests.support import BLOCK, MODEL, Engine, eventually, spawn

SHARDS, BLOCKS, BLOCK_BYTES = 8, 2048, 4096
PROMPT_BYTES = SHARDS * BLOCKS * BLOCK_BYTES
SHARED = 100  # blocks of the system prompt with which every prompt begins


def prompt(number):
    tokens = np.arange(BLOCKS * BLOCK)
    tokens[SHARED * BLOCK] = (number + 1) << 20
    return kvc.Prefix.from_tokens(tokens, BLOCK, prompt_length=len(tokens))


def shard_engine(shard):
    return Engine(BLOCKS, pieces=1, piece_bytes=BLOCK_BYTES, shard=str(shard))


def serve(shard):
    """Be one shard's process: answer each line `save N` or `load N` with the blocks moved and the reason."""
    engine = shard_engine(shard)
    with engine.connect() as connector:
        print("ready")
        for verb, number in map(str.split, sys.stdin):
            prefix = prompt(int(number))
            keys = np.frombuffer(b"".join(prefix.keys), np.uint8).reshape(BLOCKS, 32)
            right = np.tile(keys + shard, BLOCK_BYTES // 32)
            engine.memory[0, engine.ids] = right if verb == "save" else 0xEE
            print("calling")
            moved = getattr(connector, verb)(prefix, engine.ids)
            assert np.array_equal(engine.memory[0, engine.ids[: moved.blocks]], right[: moved.blocks]), "wrong bytes"
            print(moved.blocks, moved.reason)


class Host:
    """The shard processes, on the store that the environment names."""

    def __init__(self, stack, folders):
        self._stack, self._folders = stack, folders
        self.shards = [self._start(shard) for shard in range(SHARDS)]
        for process in self.shards:
            assert process.stdout.readline() == "ready\n"

    def everyone(self, verb, number, kill=None, after=0.0):
        """Make the same call on every shard at once, and insist that each is whole. One that is killed calls again."""
        for process in self.shards:
            print(verb, number, file=process.stdin, flush=True)
        if kill is not None:
            assert self.shards[kill].stdout.readline() == "calling\n"
            time.sleep(after)
            self.replace(kill)
            print(verb, number, file=self.shards[kill].stdin, flush=True)
        for shard, process in enumerate(self.shards):
            answer = [process.stdout.readline(), process.stdout.readline()]
            assert answer == ["calling\n", f"{BLOCKS} None\n"], (verb, number, shard, answer)

    def replace(self, shard):
        self.shards[shard].kill()
        self.shards[shard].wait()
        self.shards[shard] = self._start(shard)
        assert self.shards[shard].stdout.readline() == "ready\n"

    def await_writer(self):
        """Return the one shard that has been elected to write back."""
        (shard,) = eventually(lambda: list(self._writers()))
        return shard

    def _writers(self):
        for shard, process in enumerate(self.shards):
            for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
                with suppress(FileNotFoundError):  # closed meanwhile
                    facts = Path(f"/proc/{process.pid}/fdinfo/{descriptor.name}")
                    if "/writer-" in os.readlink(descriptor) and "FLOCK" in facts.read_text():
                        yield shard

    def await_writeback(self):
        eventually(lambda: query(self._folders["dram"], "SELECT count(*) FROM runs WHERE dirty") == [(0,)])

    def close(self):
        for process in self.shards:
            process.stdin.close()
        assert [process.wait(200) for process in self.shards] == [0] * SHARDS

    def _start(self, shard):
        process = self._stack.enter_context(spawn("from tests.soak.host import serve\nserve(int(sys.argv[1]))", shard))
        self._stack.callback(process.kill)
        return process


def campaign(folders, prompts, seed, set_variable=os.environ.__setitem__):
    """Serve `prompts` prompts with a kill at every other one, and raise `AssertionError` at the first finding.

    DRAM holds two prompts and the disk holds all, so every save has room and every prompt must stay whole.
    """
    set_variable("KVC_DRAM_SIZE", str(2 * PROMPT_BYTES))
    set_variable("KVC_DISK_SIZE", str(2 * (prompts + 2) * PROMPT_BYTES))
    chooser, layouts = random.Random(seed), [shard_engine(shard).cache.layout for shard in range(SHARDS)]
    with ExitStack() as stack:
        host, scheduler = Host(stack, folders), stack.enter_context(kvc.connect(MODEL, layouts))
        for number in range(prompts):
            kill = {1: host.await_writer, 3: lambda: chooser.randrange(SHARDS)}.get(number % 4, lambda: None)()
            host.everyone("save", number, kill, after=chooser.uniform(0, 0.1))
            for earlier in (number, again := chooser.randint(0, number)):
                assert scheduler.lookup(prompt(earlier)) == BLOCKS, f"prompt {earlier} is not whole"
            queued = scheduler.prefetch(prompt(again))
            host.everyone("load", again)
            queued.withdraw()
        host.everyone("save", prompts)
        host.replace(host.await_writer())
        host.await_writeback()  # with no process closing, so another has taken over
        host.close()
    stored = SHARDS * (SHARED + (prompts + 1) * (BLOCKS - SHARED))
    assert query(folders["disk"], "SELECT sum(count) FROM runs") == [(stored,)]
    extra = sum(path.stat().st_size for path in files(folders["disk"], "segment-*")) - stored * BLOCK_BYTES
    # A process that starts while DRAM is full puts its warm-up block of 1 MiB on the disk.
    assert extra <= (prompts // 2 + 1) << 20, f"{extra:,} bytes were written twice"
    assert check_arena(folders["dram"]) <= 2 * PROMPT_BYTES
    return stored


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as dram, tempfile.TemporaryDirectory() as disk:
        os.environ.update(KVC_BACKEND="local", KVC_DRAM_DIR=dram, KVC_DISK_DIR=disk, KVC_TIMEOUT="120")
        stored = campaign({"dram": Path(dram), "disk": Path(disk)}, options.prompts, options.seed)
    print(f"{options.prompts + 1} prompts were whole on {SHARDS} shards, and {stored:,} blocks were each written once")


if __name__ == "__main__":
    main()
