"""The `torch` path: torch indexing gathers each chunk, and the host verifies one chunk during the DMA of another."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from kvconnector.memory.gate import Gate
from kvconnector.memory.gpu.device import DeviceMemory, Event, Runtime
from kvconnector.memory.host import Batch, HostCopy
from kvconnector.memory.kernel import Int64s, Mask

CHUNK_BYTES = 32 << 20
_LEAST_CHUNK_BYTES = 4 << 20
_CHUNKS_TO_OVERLAP = 8
_MOST_BLOCKS = 4096  # in one chunk


@dataclass
class _Buffer:
    objects: torch.Tensor
    blocks: torch.Tensor
    busy: Event | None = None

    def wait(self) -> None:
        if self.busy:
            self.busy.synchronize()
        self.busy = None


class Pipeline:
    """One direction on one device: a stream, and two pinned buffers that are allocated at first use.

    The device's side of a chunk comes from torch's allocator on that stream, which reuses it for the next.
    """

    def __init__(self, runtime: Runtime, host: HostCopy) -> None:
        self._runtime, self._host = runtime, host
        self._stream = runtime.stream()
        self._buffers: list[_Buffer] = []

    def run(self, gate: Gate, memory: DeviceMemory, blocks: Int64s, batch: Batch) -> Mask:
        """Copy between `blocks` and the batch. Even after an error, no device work is left running."""
        size = memory.block_bytes
        if not self._buffers or len(self._buffers[0].objects) < size:
            pinned = self._runtime.pinned
            self._buffers = [
                _Buffer(pinned(max(size, CHUNK_BYTES)), pinned(8 * _MOST_BLOCKS).view(torch.int64)) for _ in range(2)
            ]
        chunk_bytes = min(CHUNK_BYTES, max(_LEAST_CHUNK_BYTES, len(batch) * size // _CHUNKS_TO_OVERLAP))
        count = max(1, min(_MOST_BLOCKS, chunk_bytes // max(size, memory.index_bytes)))
        chunks = [slice(first, first + count) for first in range(0, len(batch), count)]
        good = np.zeros(len(batch), dtype=np.bool_)

        def on_host(number: int) -> None:
            buffer, part = self._buffers[number % 2], batch[chunks[number]]
            buffer.wait()
            region = np.array([[buffer.objects.data_ptr(), size, size]], dtype=np.int64)
            good[chunks[number]] = self._host.run(gate, region, size, np.arange(len(part), dtype=np.int64), part)

        def on_device(number: int) -> None:
            buffer, ids = self._buffers[number % 2], blocks[chunks[number]]
            buffer.blocks.numpy()[: len(ids)] = ids
            buffer.busy = self._stream.submit(_device_work(memory, buffer, len(ids), batch.expected is not None))

        try:
            for number in range(len(chunks)):
                if batch.expected is not None:
                    on_host(number)
                    on_device(number)
                    continue
                if number == 0:
                    on_device(0)
                if number + 1 < len(chunks):
                    on_device(number + 1)
                on_host(number)
        finally:
            self._stream.submit(lambda: None).synchronize()
        return good


def _device_work(memory: DeviceMemory, buffer: _Buffer, count: int, loading: bool) -> Callable[[], None]:
    def work() -> None:
        with torch.inference_mode():  # the only mode in which an engine's inference tensors may be written
            blocks = buffer.blocks[:count].to(memory.device, non_blocking=True)
            pinned = buffer.objects[: count * memory.block_bytes].view(count, -1)
            objects = torch.empty(pinned.shape, dtype=torch.uint8, device=memory.device)
            if loading:
                memory.scatter(blocks, objects.copy_(pinned, non_blocking=True))
            else:
                memory.gather(blocks, objects)
                pinned.copy_(objects, non_blocking=True)

    return work
