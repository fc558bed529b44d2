"""Reads the device and the size of per-layer caches, which are Paddle tensors or other objects with `data_ptr()`."""

import math
from collections.abc import Sequence
from typing import Any


def device(layers: Sequence[Any]) -> str:
    """Return the device of `layers`, such as "cuda:0", or "cpu" if they name none. Raises `ValueError` for a mix."""
    found = {_device(layer) for layer in layers}
    if len(found) > 1:
        raise ValueError(f"the layers of a cache must be on one device, not on {' and '.join(sorted(found))}")
    return found.pop()


def block_count(layers: Sequence[Any], block_bytes: int) -> int | None:
    """Return how many blocks all `layers` have room for, or None if none has a shape.

    Raises `ValueError` if a layer was freed, is not contiguous, or has blocks of another size than `block_bytes`.
    """
    counts = []
    for layer in layers:
        if hasattr(layer, "_is_initialized") and not layer._is_initialized():
            raise ValueError("the memory of a layer of the cache has been freed")
        if hasattr(layer, "is_contiguous") and not layer.is_contiguous():
            raise ValueError("each layer of a cache must be contiguous")
        if hasattr(layer, "shape") and hasattr(layer, "element_size"):
            if (size := math.prod(layer.shape[1:]) * layer.element_size()) != block_bytes:
                raise ValueError(f"a layer has {size} bytes for each block, and not the {block_bytes} announced")
            counts.append(int(layer.shape[0]))
    return min(counts, default=None)


def _device(layer: Any) -> str:
    if (place := getattr(layer, "place", None)) is None:
        return str(getattr(layer, "device", "cpu"))
    if place.is_gpu_place():
        return f"cuda:{place.gpu_device_id()}"
    return "cpu" if place.is_cpu_place() or place.is_cuda_pinned_place() else str(place)
