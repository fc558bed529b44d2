"""Finds the tensors in which a host pool keeps its pages, and detects when one has been moved or replaced."""

from collections.abc import Sequence
from typing import Any

import torch


class Buffers:
    """A host pool's tensors. This keeps their memory alive, so that a running transfer survives their replacement."""

    def __init__(self, host: Any, extents: Sequence[range]) -> None:
        """Find the tensor attributes of `host` that contain the address ranges `extents`.

        Raises `LookupError` for a range that lies in no tensor.
        """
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
            # Prefer a single tensor to a list of per-layer views of it, which is slower to check and shows no more.
            names.update([name for name in holders if torch.is_tensor(getattr(host, name))] or holders)
        self._host, self._names = host, sorted(names)
        self._kept = [tensor.detach() for name in names for tensor in held[name]]
        self._state = self._snapshot()

    def have_moved(self) -> bool:
        """Return whether a tensor has been moved, resized or replaced. This takes a few microseconds for each."""
        return self._snapshot() != self._state

    def _snapshot(self) -> list[tuple[Any, ...]]:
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
