"""The CUDA runtime: streams, events and pinned memory, through torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from kvconnector.memory.gpu.device import DeviceMemory, Event, Stream, extents, storages
from kvconnector.memory.kernel import Int64s

_cuda: Any = torch.cuda  # its classes carry no annotations


@dataclass(frozen=True)
class _Stream:
    stream: Any

    def submit(self, work: Callable[[], None]) -> Event:
        _cuda.set_device(self.stream.device)
        with _cuda.stream(self.stream):
            work()
        event: Event = self.stream.record_event(_cuda.Event(blocking=True))
        return event


@dataclass(frozen=True)
class Cuda:
    """One GPU. All methods but `mark` run on our own threads, and select it so as not to create a context on GPU 0."""

    device: torch.device

    def stream(self) -> Stream:
        _cuda.set_device(self.device)
        return _Stream(_cuda.Stream(self.device))

    def mark(self) -> Event:
        event: Event = _cuda.current_stream(self.device).record_event()
        return event

    def pinned(self, size: int) -> torch.Tensor:
        _cuda.set_device(self.device)
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def of_tensors(tensors: Sequence[torch.Tensor], regions: Int64s, num_blocks: int) -> DeviceMemory:
    return DeviceMemory(Cuda(tensors[0].device), storages(tensors), regions, num_blocks)


def of_addresses(name: str, regions: Int64s, num_blocks: int) -> DeviceMemory:
    """View memory that another framework owns."""
    device = torch.device(name)
    if not _cuda.is_available() or (device.index or 0) >= _cuda.device_count():
        raise ValueError(f"the cache is on {name}, but torch {torch.__version__} sees no such GPU")
    allocations = []
    for start, size in extents(regions, num_blocks):
        interface = {"shape": (size,), "typestr": "|u1", "data": (start, False), "version": 2}
        allocations.append(torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device))
        if allocations[-1].data_ptr() != start:  # torch made a copy, which loads would go to in vain
            raise ValueError(f"the address {start:#x} is not memory of {name}")
    return DeviceMemory(Cuda(allocations[0].device), allocations, regions, num_blocks)
