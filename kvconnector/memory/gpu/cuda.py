"""A real GPU, of NVIDIA or AMD: its driver, its compiler target, and torch's streams, events and pinned memory."""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from kvconnector.memory.gpu.device import DeviceMemory, Event, Stream, extents, storages
from kvconnector.memory.gpu.driver import HIGH_PRIORITY, Binary, Driver, DriverError
from kvconnector.memory.kernel import Int64s

_cuda: Any = torch.cuda  # its classes carry no annotations
_thread = threading.local()


@dataclass(frozen=True)
class _Stream:
    stream: Any

    def submit(self, work: Callable[[], None]) -> Event:
        with _cuda.stream(self.stream):
            work()
        event: Event = self.stream.record_event(_cuda.Event(blocking=True))
        return event


@dataclass(frozen=True)
class Cuda:
    """One GPU."""

    device: torch.device

    def select(self) -> None:
        if getattr(_thread, "device", None) != self.device:
            with suppress(OSError, AttributeError, DriverError):  # the torch path works without the driver's library
                self.driver().select()
            _cuda.set_device(self.device)  # or torch would create a context on GPU 0
            _thread.device = self.device

    def driver(self) -> Driver:
        return _driver(self.device.index)

    def compile(self, unit: int, scatters: bool) -> Binary:
        from kvconnector.memory.gpu import triton_kernel

        facts = _cuda.get_device_properties(self.device)
        if torch.version.hip:
            target = "hip", facts.gcnArchName.partition(":")[0], facts.warp_size
        else:
            target = "cuda", 10 * facts.major + facts.minor, 32
        return triton_kernel.compile_for(target, unit, scatters)

    def aside(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = _cuda.stream(_side_stream(self.device))
        return context

    def stream(self) -> Stream:
        return _Stream(_cuda.Stream(self.device, priority=HIGH_PRIORITY))

    def mark(self) -> Event:
        event: Event = _cuda.current_stream(self.device).record_event()
        return event

    def pinned(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return _cuda.Stream(device, priority=HIGH_PRIORITY)


@functools.cache
def _driver(index: int) -> Driver:
    # torch may bring its own copy of HIP. Symbols are looked up in a library's dependencies, so this finds that one.
    is_hip = bool(torch.version.hip)
    return Driver(ctypes.CDLL(torch._C.__file__ if is_hip else "libcuda.so.1"), index, is_hip)


def first() -> tuple[Cuda, str] | None:
    """Return the first visible GPU and its model's name, or None if torch sees none."""
    return (Cuda(torch.device("cuda", 0)), _cuda.get_device_name(0)) if _cuda.is_available() else None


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
