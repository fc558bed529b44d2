"""Describes where the blocks of an engine's KV cache are in memory."""

from __future__ import annotations

import itertools
import math
import operator
import re
import sys
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from kvconnector.base.errors import whole_number
from kvconnector.base.optional import require
from kvconnector.base.tensors import dtype_name, is_tensor
from kvconnector.keys.layout import Layout, Piece
from kvconnector.keys.prefix import within_a_prefix

if TYPE_CHECKING:
    from kvconnector.memory.gpu.device import DeviceMemory

MAX_REGIONS = 1 << 20
_DTYPE = operator.attrgetter("dtype")


@dataclass(frozen=True, eq=False)
class PagedCache:
    """The KV cache of one cache group on one shard. Make one with `from_tensors` or `from_addresses`."""

    layout: Layout
    num_blocks: int
    _regions: NDArray[np.int64] = field(repr=False)  # rows of (address in block 0, stride between blocks, size)
    _owner: object = field(repr=False)  # keeps the memory alive
    _device: DeviceMemory | None = field(default=None, repr=False)
    _placement: _Placement | None = field(default=None, repr=False)
    _value_dtype: str | None = field(default=None, repr=False)

    @classmethod
    def from_tensors(
        cls,
        tensors: Iterable[Any],
        block_size: int,
        *,
        variant: str = "",
        group: str = "",
        shard: str = "",
        window: int | None = None,
        value_dtype: str | None = None,
        chunked: bool = False,
    ) -> PagedCache:
        """Return the cache made of `tensors`: every K, V and scale tensor, of any dtype and strides, on one device.

        Axis 0 of each tensor is the block id, and a block holds `block_size` tokens. `variant` names whatever else
        changes the bytes, such as the attention kernel or the fp8 type held in a uint8 tensor. `group` tells a model's
        cache groups apart, and `shard` says which layers and heads these are. `window` is how many of the latest tokens
        the group needs in order to resume, if not all: 1 for a recurrent state. `value_dtype`, such as `float8_e4m3fn`,
        tells an audit how to read uint8 tensors, and is not part of any key. With `chunked`, the window does not slide:
        the group needs the tokens since the last multiple of `window`, as in chunked local attention.

        Raises `ValueError` for a tensor that cannot be copied into. A tensor whose storage later moves, as by
        `share_memory_`, `resize_` or `set_`, is followed if its layout stays the same. Otherwise loads and saves raise
        `ValueError`. torch does not link a view to its base if it was made in inference mode or with another dtype, so
        after giving such a base other memory, call this again.
        """
        if is_tensor(tensors) or not isinstance(tensors, Iterable):
            raise ValueError("tensors must be a list of tensors; pass a single one as [tensor]")
        listed = list(tensors)
        if not listed:
            raise ValueError("tensors is empty: pass every K, V and scale tensor")
        pieces = tuple(_piece(tensor, number) for number, tensor in enumerate(listed))
        layout = Layout(within_a_prefix("block_size", block_size, 1), pieces, variant, group, shard, window, chunked)
        counts = sorted({tensor.shape[0] for tensor in listed})
        if len(counts) > 1:
            raise ValueError(f"axis 0 is the block id, so it must be equally long in every tensor, not {counts}")
        runs = [_runs(tensor, piece) for tensor, piece in zip(listed, pieces, strict=True)]
        if sum(math.prod(length for length, _ in outer) for _, outer in runs) > MAX_REGIONS:
            raise ValueError(f"a block may lie in at most {MAX_REGIONS:,} separate runs: pass denser views")
        regions = np.concatenate([_regions(tensor, *run) for tensor, run in zip(listed, runs, strict=True)])
        if len(devices := {str(tensor.device) for tensor in listed}) > 1:
            raise ValueError(f"the tensors of one cache must be on one device, not on {' and '.join(sorted(devices))}")
        # detach() keeps the storage alive, which assigning to `tensor.data` would otherwise free.
        owner = [tensor.detach() for tensor in listed]
        device = None
        if devices != {"cpu"}:
            from kvconnector.memory.gpu import cuda

            device = cuda.of_tensors(owner, regions, counts[0])
        return cls(layout, counts[0], regions, owner, device, _Placement(listed), value_dtype)

    @classmethod
    def from_addresses(
        cls,
        regions: Iterable[Sequence[int]],
        block_size: int,
        *,
        num_blocks: int,
        dtype: str,
        device: str = "cpu",
        variant: str = "",
        group: str = "",
        shard: str = "",
        window: int | None = None,
        owner: object = None,
    ) -> PagedCache:
        """Return a cache over raw memory. In each of `regions`, block i has `size` bytes at `address + i * stride`.

        A region is `(address, stride, size)`. The addresses cannot be checked, and must stay valid while a connector
        uses them; the cache keeps a reference to `owner` for that. Only `dtype`, the sizes and `variant` describe the
        bytes, so put the shapes and their order in `variant`. The other arguments are those of `from_tensors`. Raises
        `ValueError` for a wrong argument.
        """
        num_blocks = _addressable("num_blocks", num_blocks, 1)
        if not isinstance(dtype, str) or not dtype:
            raise ValueError(f"dtype must be a name such as 'bfloat16', not {dtype!r}")
        if not isinstance(device, str) or not re.fullmatch(r"cpu|cuda:[0-9]{1,2}", device):
            raise ValueError(f"device must be 'cpu' or a GPU such as 'cuda:0', not {device!r}")
        if not isinstance(regions, Iterable):
            raise ValueError(f"regions must be a list of (address, stride, size), not {type(regions).__name__}")
        rows: list[tuple[int, int, int]] = []
        listed = list(itertools.islice(regions, MAX_REGIONS + 1))
        for region in listed:
            if not isinstance(region, Sized) or len(region) != 3 or len(listed) > MAX_REGIONS:
                raise ValueError(f"regions must be at most {MAX_REGIONS:,} triples of (address, stride, size)")
            address = _addressable("a region's address", region[0], 1)
            size = _addressable("a region's size", region[2], 1)
            stride = _addressable("a region's stride", region[1], size)
            if address + num_blocks * stride >= 1 << 63:
                raise ValueError(f"the region at {address:#x} reaches beyond the address space")
            rows.append((address, stride, size))
        pieces = tuple(Piece(dtype, 1, (size,), ()) for _, _, size in rows)
        layout = Layout(within_a_prefix("block_size", block_size, 1), pieces, variant, group, shard, window)
        table = np.array(rows, dtype=np.int64)
        if device == "cpu":
            return cls(layout, num_blocks, table, owner)
        require("a cache on a GPU", "torch")
        from kvconnector.memory.gpu import cuda

        return cls(layout, num_blocks, table, owner, cuda.of_addresses(device, table, num_blocks))

    def _followed(self) -> PagedCache:
        """Return the cache at its tensors' present addresses. Raises `ValueError` if their layout has changed."""
        if self._placement is None or self._placement.is_unchanged():
            return self
        layout, advice = self.layout, "describe the tensors again with PagedCache.from_tensors"
        for number, tensor in enumerate(tensors := self._placement.tensors):
            if (base := tensor._base) is not None and _storage(base) != _storage(tensor):
                raise ValueError(f"tensor {number} is a view of one that has been given other memory: {advice}")
        names = {name: getattr(layout, name) for name in ("variant", "group", "shard", "window", "chunked")}
        moved = PagedCache.from_tensors(tensors, layout.block_size, value_dtype=self._value_dtype, **names)
        if moved.layout != layout:
            raise ValueError(f"the cache's tensors have changed their shape, dtype or order in memory: {advice}")
        return moved

    def _check_in_place(self) -> None:
        """Raise if a tensor has moved since a call began, so that its old memory is neither used nor trusted."""
        if self._placement and self._placement.has_moved():
            raise ValueError("a tensor of the cache moved while its blocks were being copied")


class _Placement:
    """Where the engine's tensors were when a cache was made, to notice when they move.

    Every load and save asks each tensor, so this uses the cheapest of torch's methods, with no loop in Python.
    """

    def __init__(self, tensors: Sequence[Any]) -> None:
        self.tensors, self._class = tensors, sys.modules["torch"].Tensor
        self._bases = list({id(tensor._base): tensor._base for tensor in tensors if tensor._base is not None}.values())
        self._addresses, self._forms = list(map(self._class.data_ptr, tensors)), self._read_forms()

    def has_moved(self) -> bool:
        return list(map(self._class.data_ptr, self.tensors)) != self._addresses

    def is_unchanged(self) -> bool:
        return not self.has_moved() and self._read_forms() == self._forms

    def _read_forms(self) -> list[Any]:
        """Return the rest of what must stay the same. The strides and the size stand for a shape, which is slow."""
        tensors, methods = self.tensors, self._class
        return [
            *map(methods.stride, tensors),
            *map(methods.numel, tensors),
            *map(_DTYPE, tensors),
            *map(methods.data_ptr, self._bases),
        ]


def _addressable(name: str, value: Any, minimum: int) -> int:
    if (number := whole_number(name, value, minimum)) >= 1 << 63:
        raise ValueError(f"{name} reaches beyond the address space")
    return number


def _storage(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _piece(tensor: Any, number: int) -> Piece:
    if not is_tensor(tensor):
        raise ValueError(f"tensor {number} is a {type(tensor).__name__}, not a torch tensor")
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"tensor {number} is on {tensor.device}, and only the CPU and CUDA are supported")
    if str(tensor.layout) != "torch.strided" or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        raise ValueError(f"tensor {number} is sparse, quantized or a lazy view: pass the plain tensors beneath it")
    if tensor.ndim == 0 or tensor.numel() == 0:
        raise ValueError(f"tensor {number} has shape {tuple(tensor.shape)}, and so holds no block")
    axes = sorted((axis for axis in range(tensor.ndim) if tensor.shape[axis] > 1), key=tensor.stride)
    extent = 1
    for axis in axes:
        if tensor.stride(axis) < extent:
            raise ValueError(f"tensor {number} overlaps itself, as an expanded view does, so it cannot be loaded into")
        extent += (tensor.shape[axis] - 1) * tensor.stride(axis)
    if (tensor.storage_offset() + extent) * tensor.element_size() > tensor.untyped_storage().nbytes():
        raise ValueError(f"tensor {number} has had its memory freed or cut short")
    order = tuple(axis - 1 for axis in reversed(axes) if axis)
    return Piece(dtype_name(tensor), tensor.element_size(), tuple(tensor.shape[1:]), order)


def _runs(tensor: Any, piece: Piece) -> tuple[int, list[tuple[int, int]]]:
    """Return the bytes in one contiguous run of a block, and the length and stride of each axis that repeats it."""
    outer = [(piece.shape[axis], tensor.stride(axis + 1) * piece.item_bytes) for axis in piece.order]
    size = piece.item_bytes
    while outer and outer[-1][1] == size:
        size *= outer.pop()[0]
    return size, outer


def _regions(tensor: Any, size: int, outer: list[tuple[int, int]]) -> NDArray[np.int64]:
    addresses = np.array([tensor.data_ptr()], dtype=np.int64)
    for length, stride in outer:
        addresses = np.add.outer(addresses, np.arange(length) * stride).ravel()
    stride = tensor.stride(0) * tensor.element_size()
    return np.stack([addresses, np.full_like(addresses, stride), np.full_like(addresses, size)], axis=1)
