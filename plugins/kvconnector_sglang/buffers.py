"""Buffers: the tensors in which a host pool keeps its pages, and whether they are still where they were."""

from collections.abc import Sequence
from typing import Any

import torch


class Buffers:
    """Keeps the tensors' memory alive, so that a transfer under way survives their replacement."""

    def __init__(self, host: Any, extents: Sequence[range]) -> None:
        """Find the attributes of `host` that hold the addresses `extents`. Raises `LookupError` if none holds one."""
        held = {name: _tensors(value) for name, value in vars(host).items()}
        memory = {name: [_extent(tensor) for tensor in tensors] for name, tensors in held.items()}
        names = set()
        for extent in extents:
            holders = [
                name
                for name, spans in memory.items()
                if any(extent.start in span and extent.stop <= span.stop for span in spans)
            ]
            if not holders:
                raise LookupError(extent)
            # A list of views, one for each layer, would be slow to check and tells no more than their base.
            names.update([name for name in holders if torch.is_tensor(getattr(host, name))] or holders)
        self._host, self._names = host, sorted(names)
        self._kept = [tensor.detach() for name in names for tensor in held[name]]
        self._state = self._look()

    def have_moved(self) -> bool:
        """Say whether a tensor has been moved, resized or replaced. This costs a few microseconds for each."""
        return self._look() != self._state

    def _look(self) -> list[tuple[Any, ...]]:
        return [
            (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.untyped_storage().nbytes())
            for name in self._names
            for tensor in _tensors(getattr(self._host, name, None))
        ]


def _tensors(value: Any) -> list[torch.Tensor]:
    values = value if isinstance(value, list | tuple) else [value]
    return [item for item in values if torch.is_tensor(item) and item.device.type == "cpu"]


def _extent(tensor: torch.Tensor) -> range:
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() * bool(tensor.numel()))
