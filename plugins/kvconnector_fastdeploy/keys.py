"""Implements FastDeploy's MooncakeStore interface, which finds blocks by the keys that FastDeploy computes."""

import threading
from collections.abc import Sequence
from typing import Any, Literal, NoReturn

import kvconnector as kvc
from kvconnector_fastdeploy.faults import never_raises
from kvconnector_fastdeploy.identity import served_model
from kvconnector_fastdeploy.launch import Launch
from kvconnector_fastdeploy.objects import KINDS, Block, leading_blocks, runs, split_key
from kvconnector_fastdeploy.shapes import BlockShape
from kvconnector_fastdeploy.updates import Updates

_STORED, _FAILED = 0, -1


class KeyStore:
    """Replaces `MooncakeStore` in the transfer process of the rank `tp_rank`, with the same return conventions.

    FastDeploy passes a block as two objects (K and V), or as four with fp8 scales. They are stored as one block. One
    read and one write may be under way at once. Raises `ConfigError` for an unsupported launch.
    """

    def __init__(self, tp_rank: int | None = None) -> None:
        self._launch = launch = Launch.read()
        launch.require("tp_size", "block_size", "max_model_len")
        self._layout = launch.layout("staged", launch["block_size"], tp_rank or 0, launch["tp_size"])
        self._shape = BlockShape.of(launch, launch["tp_size"])
        self._updates = Updates()
        self._objects = 4 if launch["cache_dtype"] == "block_wise_fp8" else 2
        self._buffers: list[range] = []
        self._sizes: list[int] = []  # of a block's objects, in the order of KINDS
        self._last_query = threading.local()
        self._store = launch.connect(served_model(launch), self._layout.blank([1]), "MooncakeStore", tp_rank or 0)
        self._lookups: kvc.Connector | None = None

    def register_buffer(self, buffer_ptr: int, buffer_size: int) -> None:
        """Register a staging buffer, which has a K slot and a V slot for each block of the longest request.

        Raises `ValueError` unless each slot has the size of a block's K, or of its scales.
        """
        slots = 2 * -(-self._launch["max_model_len"] // self._launch["block_size"])
        size, rest = divmod(buffer_size, slots)
        if buffer_ptr < 1 or size < 1 or rest:
            raise ValueError(
                f"a buffer of {buffer_size} bytes at {buffer_ptr:#x} is not the {slots} equal slots "
                "that the longest request and the block size call for"
            )
        self._shape.check_slot(size)
        sizes = sorted({size, *self._sizes}, reverse=True)
        if 2 * len(sizes) > self._objects:
            raise ValueError(f"a {self._launch['cache_dtype']} block cannot have objects of the sizes {sizes}")
        self._buffers.append(range(buffer_ptr, buffer_ptr + buffer_size))
        self._sizes = [size for size in sizes for _ in "KV"]
        if len(self._sizes) == self._objects:
            self._lookups = self._store.with_cache(self._layout.blank(self._sizes))

    @never_raises
    def query(
        self,
        k_keys: Sequence[str],
        v_keys: Sequence[str],
        k_scale_keys: Sequence[str] | None = None,
        v_scale_keys: Sequence[str] | None = None,
        timeout: float = 1.0,
    ) -> int:
        """Return how many leading blocks are stored. As in FastDeploy, `timeout` is ignored; KVC_TIMEOUT applies."""
        names = [split_key(key)[0] for key in k_keys]
        given = [list(keys or ()) for keys in (k_keys, v_keys, k_scale_keys, v_scale_keys)]
        expected = [[f"{name}_{kind}" for name in names if kind in KINDS[: self._objects]] for kind in KINDS]
        if given != expected:
            raise ValueError(f"the keys are not those of whole blocks of {self._objects} objects")
        self._last_query.names = names
        return self._lookup(names)

    def batch_get(self, keys: Sequence[str], target_locations: Sequence[int], target_sizes: Sequence[int]) -> list[int]:
        """Load the objects `keys` to `target_locations`, and return a number for each.

        That is the object's size if it belongs to the leading blocks that were loaded and verified, and otherwise -1.
        """
        moved = self._move("load", keys, target_locations, target_sizes)
        return [size if place in moved else _FAILED for place, size in enumerate(target_sizes)]

    def batch_set(self, keys: Sequence[str], target_locations: Sequence[int], target_sizes: Sequence[int]) -> list[int]:
        """Save the objects `keys` from `target_locations`, and return a number for each.

        That is 0 if the object belongs to the leading blocks that are now stored, and otherwise -1.
        """
        moved = self._move("save", keys, target_locations, target_sizes)
        return [_STORED if place in moved else _FAILED for place in range(len(keys))]

    def exists(self, keys: Sequence[str]) -> dict[str, int]:
        """Map each of `keys` to 1 if its block is stored, and otherwise to 0."""
        parts = {key: split_key(key) for key in keys}
        names = {name for name, kind in parts.values() if name and kind in KINDS[: self._objects]}
        # A lookup stops at its first miss, so each block gets its own.
        found = {name: self._lookup([name]) for name in names}
        return {key: found.get(name, 0) if kind in KINDS[: self._objects] else 0 for key, (name, kind) in parts.items()}

    def clear(self) -> bool:
        """Remove the blocks in KVC_NAMESPACE, and return whether every tier did so."""
        return self._store.clear()

    def close(self) -> None:
        """Finish the transfers in progress, and close the connector."""
        self._store.close()

    def _single_object(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("a block's objects are stored together: use batch_get and batch_set")

    get = set = _single_object

    def _ready(self) -> kvc.Connector:
        if self._lookups is None:
            raise ValueError("register_buffer has not been called for the staging buffers yet")
        return self._lookups

    def _lookup(self, names: Sequence[str]) -> int:
        return self._ready().lookup(self._prefix(names)) if self._updates.version_is_unique else 0

    def _prefix(self, names: Sequence[str], before: Sequence[str] = ()) -> kvc.Prefix:
        parent = before[-1] if before else None
        return kvc.Prefix.from_hashes(names, self._layout.block_size, first_block=len(before), parent=parent, tenant="")

    def _before(self, first: Block) -> list[str]:
        """Return the names of the blocks before `first` in this thread's last query.

        FastDeploy leaves the blocks that the query found out of the write, but eviction needs each block's parent.
        """
        queried: list[str] = getattr(self._last_query, "names", [])
        return queried[: queried.index(first.name)] if first.name in queried else []

    def _move(
        self, verb: Literal["load", "save"], keys: Sequence[str], addresses: Sequence[int], sizes: Sequence[int]
    ) -> frozenset[int]:
        """Load or save the leading complete blocks, and return the indexes in `keys` of the objects that were moved."""
        if not len(keys) == len(addresses) == len(sizes) > 0:
            raise ValueError("keys, target_locations and target_sizes must be equally long, and not empty")
        self._ready()
        if not self._updates.version_is_unique:
            return frozenset()
        blocks = list(leading_blocks(keys, addresses, sizes, self._sizes, self._buffers))
        names, before, moved = [block.name for block in blocks], self._before(blocks[0]) if blocks else [], 0
        for run in runs(blocks, self._sizes):
            connector = self._store.with_cache(self._layout.at(blocks[run.start].addresses, self._sizes, len(run)))
            move = connector.load if verb == "load" else connector.save
            prefix = self._prefix(names[run.start : run.stop], before + names[: run.start])
            moved += move(prefix, range(len(run))).blocks
            if moved < run.stop:
                break
        return frozenset(place for block in blocks[:moved] for place in block.places)
