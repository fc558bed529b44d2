"""Measures what the identity of a large checkpoint costs, beside a plain read and a plain SHA-256 in the same run.

Run `python -m tests.benchmarks.digest_cost FOLDER`. It writes random weights below FOLDER, and removes them.
"""

import argparse
import hashlib
import json
import os
import tempfile
import time
from pathlib import Path

import kvconnector as kvc

SHARDS, TENSORS = 30, 24  # as Llama 3 70B has


def write(folder, size, distinct):
    piece = os.urandom(size // SHARDS // TENSORS)
    for shard in range(distinct):
        entry = {"dtype": "U8", "shape": [len(piece)]}
        places = {f"{shard}.{at}": [at * len(piece), (at + 1) * len(piece)] for at in range(TENSORS)}
        header = json.dumps({name: entry | {"data_offsets": place} for name, place in places.items()}).encode()
        with (folder / f"model-{shard:02}.safetensors").open("wb") as file:
            file.writelines([len(header).to_bytes(8, "little"), header, *[piece] * TENSORS])
            file.flush()
            os.fsync(file.fileno())
    for shard in range(distinct, SHARDS):
        os.link(folder / f"model-{shard % distinct:02}.safetensors", folder / f"model-{shard:02}.safetensors")


def evict(files):
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read(files):
    buffer = bytearray(16 << 20)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def timed(label, work):
    began, cpu = time.perf_counter(), time.process_time()
    result = work()
    print(f"{label:48} {time.perf_counter() - began:8.3f} s {time.process_time() - cpu:8.2f} s of CPU", flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gb", type=float, default=140)
    explanation = "shards to write, where the disk is small; the rest are hard links. Keep them larger than the memory"
    parser.add_argument("--distinct", type=int, default=SHARDS, help=explanation)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        folder = Path(scratch)
        write(folder, int(options.gb * 1e9), options.distinct)
        files = sorted(folder.glob("*.safetensors"))

        def identify():
            return kvc.ModelIdentity.from_pretrained(folder, fingerprint="auto", disk_dir=folder / "store")

        data = os.urandom(10**8)
        timed("SHA-256 of 1 GB in memory, one thread", lambda: [hashlib.sha256(data) for _ in range(10)])
        evict(files)
        timed(f"A plain read of {options.gb:g} GB from the disk", lambda: read(files))
        evict(files)
        timed("Cold: until the digest is known, after...", timed("Cold: from_pretrained returns", identify).wait)
        evict(files)
        assert timed("Remembered, page cache dropped", identify).wait(0)
        timed("Remembered", identify)


if __name__ == "__main__":
    main()
