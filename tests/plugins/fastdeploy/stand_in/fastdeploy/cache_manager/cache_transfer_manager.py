"""One rank's transfer process, run as a script. It makes FastDeploy's storage calls, in FastDeploy's order.

Each line of its input is a list of tasks to run at once, and each line of its output their block counts. It also plays
the model: it computes the blocks of a write, and ends if a read vouches for a block that is not the computed one.
"""

import argparse
import hashlib
import json
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from fastdeploy.cache_manager.transfer_factory import AttentionStore, MooncakeStore

paddle = sys.modules["paddle"]
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


class Pointer:
    """The least that the token-based calls may be given."""

    def __init__(self, array):
        self.data_ptr = lambda: array.ctypes.data


def layer(shape, dtype, use_paddle):
    """Return one layer's cache, and a view of its bytes with a row for each block."""
    if use_paddle:
        import ctypes

        tensor = paddle.zeros(shape, dtype)
        memory = (ctypes.c_uint8 * (int(np.prod(shape)) * tensor.element_size())).from_address(tensor.data_ptr())
        return tensor, np.frombuffer(memory, dtype=np.uint8).reshape(shape[0], -1)
    array = np.zeros((shape[0], np.prod(shape[1:]) * (1 if dtype == "uint8" else 2)), dtype=np.uint8)
    return Pointer(array), array


class CacheTransferManager:
    def __init__(self, args):
        scale_bytes = ITEM_BYTES[paddle.get_default_dtype()]  # too early: the scales are of the dtype set next
        paddle.set_default_dtype(args.default_dtype)
        self.version_file, self.key_prefix = Path(args.model_path, "version.yaml"), ""
        self.replays = args.routing_replay_config.get("enable_routing_replay") and args.rank == 0
        self.rank, self.by_key = args.rank, args.kvcache_storage_backend == "mooncake"
        shape = [int(length) for length in args.key_cache_shape.split(",")]
        scaled, self.block_size = args.cache_dtype == "block_wise_fp8", shape[2]
        forms = dict.fromkeys(("key", "value"), (shape, "uint8" if scaled else args.cache_dtype))
        forms |= dict.fromkeys(("key_scale", "value_scale") if scaled else (), (shape[:3], args.default_dtype))
        self.caches = {
            kind: [layer(*form, args.paddle) for _ in range(args.num_layers)] for kind, form in forms.items()
        }
        self.sizes = {kind: args.num_layers * layers[0][1].shape[1] for kind, layers in self.caches.items()}
        if self.by_key:
            self.store, self.slots = MooncakeStore(tp_rank=args.rank), {}
            strides = {"key": self.sizes["key"], "key_scale": args.num_layers * shape[1] * shape[2] * scale_bytes}
            for pair in (("key", "value"), ("key_scale", "value_scale"))[: 1 + scaled]:
                for verb in ("read", "write"):
                    buffer = np.zeros((2, -(-args.max_model_len // self.block_size), strides[pair[0]]), np.uint8)
                    self.store.register_buffer(buffer.ctypes.data, buffer.nbytes)
                    self.slots |= {(verb, kind): half for kind, half in zip(pair, buffer, strict=True)}
        else:
            self.store = AttentionStore(
                namespace=os.path.basename(args.model_path),
                shard_id=args.rank,
                shard_num=args.mp_num,
                layer_num=args.num_layers,
                block_token_size=self.block_size,
                bytes_per_shard_layer_per_block=self.sizes["key"] // args.num_layers,
                device_id=args.rank,
                dp_id=args.local_data_parallel_id,
                splitwise_role=args.splitwise_role,
            )
        assert self.store
        self._update_key_prefix()

    def _update_key_prefix(self):
        if self.version_file.exists():
            self.key_prefix = "-".join(self.version_file.read_text().removeprefix("version: ").split("-")[:2])

    def update(self, task, together):
        """Hear from the engine that it has new weights."""
        self._update_key_prefix()
        return 0

    def hashes(self, task):
        """Return each block's hash, and what stands for its content. A task from the engine brings both along."""
        if "keys" in task:
            return task["keys"], task["contents"][: len(task["keys"])]
        chain, tokens = [], task["tokens"]
        for end in range(self.block_size, len(tokens) + 1, self.block_size):
            chain.append(hashlib.sha256(pickle.dumps((tokens[end - self.block_size : end], chain[-1:]))).hexdigest())
        return chain, chain

    def computed(self, block_hash, kind):
        seed = hashlib.sha256(f"{block_hash} {kind} {self.rank}".encode()).digest()
        return np.random.default_rng(list(seed)).integers(0, 256, self.sizes[kind], dtype=np.uint8)

    def block(self, kind, block):
        return np.concatenate([view[block] for _, view in self.caches[kind]])

    def fill(self, kind, block, content):
        for (_, view), piece in zip(self.caches[kind], np.split(content, len(self.caches[kind])), strict=True):
            view[block] = piece

    def packed(self, verb, kind, place):
        """The copy op packs blocks at their real size, whatever the size of the slots."""
        return self.slots[verb, kind].reshape(-1)[place * self.sizes[kind] : (place + 1) * self.sizes[kind]]

    def routing(self, verb, value):
        """Move a block's routing rows. A failure is ignored, and leaves the rows of an earlier request."""
        rows = self.computed(value, "key")[:64]
        memory, key = rows.copy() if verb == "write" else np.zeros_like(rows), f"prefix_{value}_0_routing"
        with suppress(Exception):
            if verb == "write":
                self.store.batch_set(keys=[key], target_locations=[memory.ctypes.data], target_sizes=[64])
            else:
                self.store.get(key=key, target_location=memory.ctypes.data, target_size=64)
        assert np.array_equal(memory, rows), "a hit has another request's routing rows"

    def keys(self, hashes):
        names = [f"prefix{self.key_prefix}_{value}_{self.rank}" for value in hashes]
        return {kind: [f"{name}_{kind}" for name in names] for kind in self.caches}

    def query(self, task, hashes, start):
        if self.by_key:
            return self.store.query(*[*self.keys(hashes).values(), None, None][:4], 30.0)
        return self.store.query(task["id"], task["tokens"], start, 30.0)

    def batch(self, verb, hashes, first=0):
        slots = [slot for kind in self.caches for slot in self.slots[verb, kind][first : len(hashes)]]
        return {
            "keys": [key for keys in self.keys(hashes[first:]).values() for key in keys],
            "target_locations": [slot.ctypes.data for slot in slots],
            "target_sizes": [slot.nbytes for slot in slots],
        }

    def tensors(self):
        return [[tensor for tensor, _ in self.caches[kind]] for kind in ("key", "value")]

    def read(self, task, together):
        start, ids = task["start"], task["ids"]
        hashes, contents = (values[start:] for values in self.hashes(task))
        for kind in self.caches:
            for block in ids:
                self.fill(kind, block, self.computed("scribble", kind))
        count = min(len(hashes), self.query(task, hashes, start))
        together.wait()
        if count and self.by_key:
            results = np.reshape(self.store.batch_get(**self.batch("read", hashes[:count])), (-1, count))
            count = [*(results > 0).all(axis=0), False].index(False)
            for kind in self.caches:
                for place, block in enumerate(ids[:count]):
                    self.fill(kind, block, self.packed("read", kind, place))
            for value in hashes[:count] if self.replays else ():
                self.routing("read", value)
        elif count:
            cut = task["tokens"][: count * self.block_size]  # too few unless start is 0, as in FastDeploy
            count = self.store.read(task["id"], *self.tensors(), cut, ids[:count], start, 30.0)
            if self.rank == 0:
                self.store.flush_token_index(task["id"], task["tokens"], 0, True)
        for value, block in zip(contents, ids[:count], strict=False):
            for kind in self.caches:
                assert np.array_equal(self.block(kind, block), self.computed(value, kind)), f"a hit has a wrong {kind}"
        return count

    def write(self, task, together):
        hashes, contents = self.hashes(task)
        for value, block in zip(contents, task["ids"], strict=False):
            for kind in self.caches:
                self.fill(kind, block, self.computed(value, kind))
        found = self.query(task, hashes, 0)
        ids = task["ids"][found : len(hashes)]
        together.wait()
        if not ids:
            return 0
        if self.by_key:
            for kind in self.caches:
                for place, block in enumerate(ids, found):
                    self.packed("write", kind, place)[:] = self.block(kind, block)
            count = self.store.batch_set(**self.batch("write", hashes, found)).count(0) // len(self.caches)
            for value in hashes[found : found + count] if self.replays else ():
                self.routing("write", value)
            return count
        count = self.store.write(task["id"], *self.tensors(), task["tokens"], ids, found, 30.0)
        if self.rank == 0:
            self.store.flush_token_index(task["id"], task["tokens"], 0, False)
        return count


def main():
    parser = argparse.ArgumentParser()
    for name in ("rank", "mp_num", "num_layers", "max_model_len", "local_data_parallel_id"):
        parser.add_argument(f"--{name}", type=int)
    for name in (
        "model_path",
        "cache_dtype",
        "default_dtype",
        "key_cache_shape",
        "value_cache_shape",
        "splitwise_role",
    ):
        parser.add_argument(f"--{name}")
    parser.add_argument("--kvcache_storage_backend", choices=["mooncake", "attention_store"])
    parser.add_argument("--paddle", action="store_true")
    parser.add_argument("--routing_replay_config", type=json.loads, default={})
    parser.add_argument("--ready", type=Path)
    parser.add_argument("--replies", type=int, default=1)
    args = parser.parse_args()
    rank, replies = CacheTransferManager(args), os.fdopen(args.replies, "w")
    if args.ready:
        args.ready.touch()
    threads = {verb: ThreadPoolExecutor(1) for verb in ("read", "write", "update")}
    for line in sys.stdin:
        tasks = json.loads(line)
        together = threading.Barrier(len(tasks), timeout=60)
        running = [threads[task["verb"]].submit(getattr(rank, task["verb"]), task, together) for task in tasks]
        print(json.dumps([future.result() for future in running]), file=replies, flush=True)


if __name__ == "__main__":
    main()
