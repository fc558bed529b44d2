"""What the committed stores hold, derived through the public API. Change no case: the stores are never made again."""

import hashlib
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from unittest import mock

import numpy as np
import torch

import kvconnector as kvc
from kvconnector.backend import Status
from kvconnector.dispatch import guarded_backend
from kvconnector.keyvalue import KeyValueBackend
from tests.format.golden import MODEL_FOLDER, V1

BLOCK = 4
BLOCKS = 2
MODEL = kvc.ModelIdentity("format 1", config="a configuration", name="a model")
# The settings that open each store alone, by the name of its folder.
STORES = {
    "dram": {"disk_size": 0},
    "disk": {"dram_size": 0},
    "attentionstore": {"dram_size": 0, "backend": "attentionstore"},
}


def tokens(blocks=BLOCKS, first=1000, **options):
    return kvc.Prefix.from_tokens(range(first, first + blocks * BLOCK), BLOCK, **options)


def by_address(block_size=BLOCK, **layout):
    memory = np.zeros((2, BLOCKS, 40), dtype=np.uint8)
    regions = [(piece.ctypes.data, 40, 40) for piece in memory]
    cache = kvc.PagedCache.from_addresses(regions, block_size, num_blocks=BLOCKS, dtype="uint8", **layout)
    return cache, memory


def by_tensor():
    """V lies in memory in another order than its shape's."""
    memory = np.zeros((2, BLOCKS, BLOCK, 3, 4), dtype=np.uint8)
    k, v = torch.from_numpy(memory).view(torch.bfloat16)
    return kvc.PagedCache.from_tensors([k, v.transpose(1, 2)], BLOCK, variant="a kernel"), memory


@dataclass(frozen=True)
class Case:
    name: str
    prefix: kvc.Prefix = field(default_factory=tokens)
    paged: tuple = field(default_factory=by_address)
    model: kvc.ModelIdentity = MODEL
    settings: dict = field(default_factory=dict)

    def connect(self, **settings):
        return kvc.connect(self.model, self.paged[0], **self.settings, **settings)

    def save(self, connector):
        self.paged[1][:] = self._content()
        return connector.save(self.prefix, range(BLOCKS)).blocks

    def loads(self, connector):
        """Say whether every block came back, with the right bytes."""
        self.paged[1][:] = 0xEE
        loaded = connector.load(self.prefix, range(BLOCKS))
        return loaded.blocks == len(self.prefix.keys) and np.array_equal(self.paged[1], self._content())

    def _content(self):
        memory = self.paged[1]
        return np.frombuffer(hashlib.shake_256(self.name.encode()).digest(memory.size), np.uint8).reshape(memory.shape)


def cases():
    image = kvc.Media.from_data(np.arange(6, dtype="<i2").reshape(2, 3), offset=1, length=2)
    media = [image, kvc.Media.from_data(b"a sound", offset=3, length=3)]
    mid_chain = kvc.Prefix.from_hashes([b"\0\xff", "fifth"], BLOCK, first_block=3, parent="third", media=media)
    weights = {"w": torch.arange(2000, dtype=torch.int32)}

    def checkpoint(**settings):
        return replace(kvc.ModelIdentity.from_pretrained(MODEL_FOLDER, **settings), name="a checkpoint")

    return [
        Case("plain tokens"),
        Case("salt", tokens(salt="tenant \N{SNOWMAN}")),
        Case("adapter", tokens(adapter="an adapter")),
        Case("media", tokens(media=media)),
        Case("hashes from the middle of a chain", mid_chain),
        Case("window group", paged=by_address(group="sliding", window=BLOCKS * BLOCK)),
        Case("group of larger blocks", tokens(2 * BLOCKS), by_address(2 * BLOCK)),
        Case("shard", paged=by_address(shard="heads 2/2")),
        Case("bfloat16 tensors", paged=by_tensor()),
        Case("namespace", settings={"namespace": "team \N{SNOWMAN}"}),
        Case("weights version", model=checkpoint(weights_version="step 7"), settings={"weights_version": "step 7"}),
        Case("checkpoint", model=checkpoint()),
        Case("checkpoint read in full", model=checkpoint(fingerprint="full")),
        Case("weights in memory", model=kvc.ModelIdentity.from_tensors(weights, config={"b": 0.5, "a": [None]})),
    ]


@contextmanager
def key_value_store(values, only=None):
    """Make `connect` open a `KeyValueBackend` over the dictionary `values`, for any backend or `only` one name."""

    class Dictionary(KeyValueBackend):
        def exists(self, names, seconds):
            return [name in values for name in names]

        def get(self, names, buffers, seconds):
            for name, buffer in zip(names, buffers, strict=True):
                if name in values:
                    buffer[:] = values[name]
                yield Status.OK if name in values else Status.MISS

        def put(self, names, buffers, seconds):
            values.update(zip(names, map(bytes, buffers), strict=True))
            return [Status.OK] * len(names)

        def delete(self, names, seconds):
            for name in names:
                values.pop(name, None)

    real = guarded_backend.backend_class
    with mock.patch.object(
        guarded_backend, "backend_class", lambda name: Dictionary if only in (None, name) else real(name)
    ):
        yield


V2 = V1.with_name("v2")
# Each store of format 2 is there plain, and also encrypted and dated.
STORES_V2 = {"dram": {"disk_size": 0}, "disk": {"dram_size": 0}, "files": {"backend": "files", "files_size": "64m"}}
FORMS = {"plain": {}, "sealed": {"encryption_key_file": V2 / "keys.txt", "max_age": "36500d"}}


def in_folder(folder, name, form):
    """Return the settings that open one store of format 2 under `folder`."""
    return (
        dict.fromkeys(("dram_dir", "disk_dir", "files_dir"), folder / f"{name}-{form}") | STORES_V2[name] | FORMS[form]
    )


def split_block():
    """Return the cache and the memory of one block that Valkey stores in parts. It compresses well."""
    memory = (np.arange(size := 5 << 20) // 4099).astype(np.uint8)
    return kvc.PagedCache.from_addresses([(memory.ctypes.data, size, size)], BLOCK, num_blocks=1, dtype="uint8"), memory
