"""A small engine that uses only the first release's public names, so that every release can run it.

As a program, it saves its prompts for the model in the given folder, and prints which kvconnector it imported.
"""

import os
import sys
import zlib
from pathlib import Path

import numpy as np

import kvconnector as kvc
from kvconnector.backend import Status
from kvconnector.keyvalue import KeyValueBackend

BLOCK_SIZE, BLOCKS, PIECE_BYTES = 16, 5, 3000
TOKENS = range(BLOCKS * BLOCK_SIZE)
PROMPTS = {
    "plain": kvc.Prefix.from_tokens(TOKENS, BLOCK_SIZE),
    "salted": kvc.Prefix.from_tokens(TOKENS, BLOCK_SIZE, salt="a tenant"),
    "adapter": kvc.Prefix.from_tokens(TOKENS, BLOCK_SIZE, adapter="an adapter"),
    "image": kvc.Prefix.from_tokens(TOKENS, BLOCK_SIZE, media=[kvc.Media.from_data(np.eye(3), offset=2, length=20)]),
}
memory = np.zeros((2, BLOCKS, PIECE_BYTES), dtype=np.uint8)


class FolderBackend(KeyValueBackend):
    """A key-value store with one file for each object, in the folder that OBJECTS_FOLDER names."""

    def path(self, name):
        return Path(os.environ["OBJECTS_FOLDER"], name)

    def exists(self, names, seconds):
        return [self.path(name).exists() for name in names]

    def get(self, names, buffers, seconds):
        for name, buffer in zip(names, buffers, strict=True):
            if not self.path(name).exists():
                yield Status.MISS
            elif len(value := self.path(name).read_bytes()) != len(buffer):
                yield Status.CORRUPT
            else:
                buffer[:] = value
                yield Status.OK

    def put(self, names, buffers, seconds):
        for name, buffer in zip(names, buffers, strict=True):
            self.path(name).write_bytes(buffer)
            yield Status.OK

    def delete(self, names, seconds):
        for name in names:
            self.path(name).unlink(missing_ok=True)


def kv(name):
    """Return the bytes that this engine computes for one of `PROMPTS`."""
    return np.random.default_rng(zlib.crc32(name.encode())).integers(256, size=memory.shape, dtype=np.uint8)


def connect(model_folder, **settings):
    regions = [(piece.ctypes.data, PIECE_BYTES, PIECE_BYTES) for piece in memory]
    cache = kvc.PagedCache.from_addresses(regions, BLOCK_SIZE, num_blocks=BLOCKS, dtype="uint8")
    return kvc.connect(kvc.ModelIdentity.from_pretrained(model_folder), cache, **settings)


if __name__ == "__main__":
    with connect(sys.argv[1]) as connector:
        for name, prefix in PROMPTS.items():
            memory[:] = kv(name)
            assert connector.save(prefix, range(BLOCKS)).blocks == BLOCKS
    print(kvc.__file__)
