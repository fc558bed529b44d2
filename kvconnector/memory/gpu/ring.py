"""The `ring` and `direct` paths: the C loop in ring.h drives the DMA and the Triton kernel, which verifies."""

from __future__ import annotations

import ctypes
import random
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvconnector.memory import kernel
from kvconnector.memory.gate import Gate
from kvconnector.memory.gpu import crc, fragments
from kvconnector.memory.gpu.device import DeviceMemory, Runtime
from kvconnector.memory.gpu.driver import HIGH_PRIORITY, NON_BLOCKING, PORTABLE, SLEEPING_EVENT, DriverError
from kvconnector.memory.gpu.registration import Registrations
from kvconnector.memory.host import Batch
from kvconnector.memory.kernel import Checksums, Int64s, Mask

# As in ring.h.
_SLOTS, _MOST_LANES, _CANARY_BYTES = 2, 4, 8
_NOT_MOVED, _STAGED, _DIRECT, _BUS_ERROR, _STALE = range(5)
_DRIVER_CALLS = ("select", "swap_capture_mode", "copy_in", "copy_out", "launch", "record", "wait", "drain")

_MOST_BLOCKS = 65_535  # in a chunk: the limit of a grid's second axis
_LEAST_CONTROL_BYTES = 1 << 20
_random = random.Random()  # not the shared one, which an engine seeds


class _Transfer(NamedTuple):
    """What follows the driver's functions in `struct transfer` of ring.h."""

    context: int
    function: int
    threads: int
    shared_bytes: int
    rows: int
    steps: int
    loading: int
    lanes: int
    slots: int
    slices: int
    slice_count: int
    block_bytes: int
    blocks: int
    per_chunk: int
    piece_bytes: int
    control_host: int
    control_device: int
    fragments_at: int
    blocks_at: int
    crcs_at: int
    objects: int
    registered: int
    is_shut: int
    outcomes: int
    canary: int


class Ring:
    """One direction on one device: for each of up to four threads, two slots of pinned and device memory.

    One transfer may use it at a time, from a thread that has selected the device.
    """

    def __init__(self, runtime: Runtime, threads: int, loading: bool) -> None:
        if not kernel.best().guarded:
            raise RuntimeError("kvconnector was installed without its C kernel")
        self._runtime, self._driver, self._loading = runtime, runtime.driver(), loading
        self.direct_blocks = 0
        """How many blocks have been moved without a host copy, and found right."""
        self._control = (0, 0, 0)  # its size, and its address on the host and on the device
        self._lanes = min(threads, _MOST_LANES)
        with ExitStack() as self._owned:
            # The threads share them: a GPU has few hardware queues, and more streams would share the engine's.
            streams = [self._new("stream", NON_BLOCKING, HIGH_PRIORITY) for _ in range(_SLOTS)]
            self._slots = np.array([self._new_slot(stream) for stream in streams * self._lanes], dtype=np.uint64)
            self._owned = self._owned.pop_all()

    def prepare(self, unit: int) -> None:
        """Compile and load the kernel, which must be done before a transfer so that none waits for it."""
        self._driver.load(self._runtime.compile(unit, self._loading))

    def run(
        self, gate: Gate, memory: DeviceMemory, blocks: Int64s, batch: Batch, registrations: Registrations | None
    ) -> Mask:
        """Copy between `blocks` and the batch, and return which succeeded. A load zeroes a block that failed.

        Raises `DriverError`, or `DeadlineExceeded` if the gate is shut meanwhile. No device work is left running.
        """
        if registrations:
            with registrations.covering(batch.objects, memory.block_bytes) as registered:
                registered &= memory.block_bytes >= _CANARY_BYTES
                outcomes, crcs = self._move(gate, memory, blocks, batch, registered, registrations.piece_bytes)
        else:
            outcomes, crcs = self._move(gate, memory, blocks, batch)
        good, touched = _verdicts(outcomes, crcs, batch), outcomes != _NOT_MOVED
        self.direct_blocks += int((good & (outcomes == _DIRECT)).sum())
        if registrations and (doubtful := ~good & np.isin(outcomes, (_DIRECT, _STALE))).any():
            # Either these blocks are damaged, or the registered pages are no longer the file's. A host copy tells.
            again = Batch(batch.objects[doubtful], batch.crcs[doubtful], _among(batch.expected, doubtful))
            outcomes, crcs[doubtful] = self._move(gate, memory, blocks[doubtful], again)
            good[doubtful] = _verdicts(outcomes, crcs[doubtful], again)
            if good[doubtful].any():
                registrations.distrust(int(again.objects[0]))
        if self._loading and (bad := touched & ~good).any():
            self._zero(memory, blocks[bad])
        batch.crcs[:] = crcs
        gate.check()
        return good

    def close(self) -> None:
        """Give the streams and the memory back."""
        self._owned.close()

    def _zero(self, memory: DeviceMemory, blocks: Int64s) -> None:
        zeros, count = np.zeros(memory.block_bytes, dtype=np.uint8), len(blocks)
        batch = Batch(np.full(count, zeros.ctypes.data), np.zeros(count, dtype=np.uint32))
        self._move(Gate(0), memory, blocks, batch)  # that gate is never shut, so this is done even after the deadline

    def _move(
        self,
        gate: Gate,
        memory: DeviceMemory,
        blocks: Int64s,
        batch: Batch,
        registered: Mask | None = None,
        piece_bytes: int = 0,
    ) -> tuple[NDArray[np.uint8], Checksums]:
        """Run the C loop once, and return each block's outcome and checksum."""
        from kvconnector.memory import _kernel

        plan, count, size = memory.plan, len(blocks), memory.block_bytes
        initial = ~crc.followed_by(~batch.crcs, size)  # the checksum of zeros, into which the kernel XORs the data's
        parts = [plan.tables.tobytes(), plan.fragments.tobytes(), blocks.astype(np.int64).tobytes(), initial.tobytes()]
        fragments_at, blocks_at, crcs_at, end = np.cumsum(list(map(len, parts))).tolist()
        control_host, control_device = self._control_of(end)
        control = kernel.bytes_at(control_host, end).data
        control[:] = b"".join(parts)
        outcomes = np.zeros(count, dtype=np.uint8)
        registered = np.zeros(count, dtype=np.bool_) if registered is None else registered
        per_chunk = max(1, min(_MOST_BLOCKS, fragments.SLOT_BYTES // size))
        binary = self._runtime.compile(memory.unit, self._loading)
        transfer = _Transfer(
            context=self._driver.context,
            function=self._driver.load(binary),
            threads=binary.threads,
            shared_bytes=binary.shared_bytes,
            rows=fragments.ROWS,
            steps=plan.steps,
            loading=self._loading,
            lanes=min(self._lanes, -(-count // per_chunk)),
            slots=self._slots.ctypes.data,
            slices=plan.slices.ctypes.data,
            slice_count=len(plan.slices),
            block_bytes=size,
            blocks=count,
            per_chunk=per_chunk,
            piece_bytes=piece_bytes,
            control_host=control_host,
            control_device=control_device,
            fragments_at=fragments_at,
            blocks_at=blocks_at,
            crcs_at=crcs_at,
            objects=batch.objects.ctypes.data,
            registered=registered.ctypes.data,
            is_shut=ctypes.addressof(ctypes.c_char.from_buffer(gate.is_shut)),
            outcomes=outcomes.ctypes.data,
            canary=_random.getrandbits(64),
        )
        fields = [*map(self._driver.address, _DRIVER_CALLS), *transfer]
        if error := _kernel.run_ring(np.array(fields, dtype=np.uint64).tobytes()):
            raise DriverError(f"a transfer failed with the driver's error {error}")
        return outcomes, np.frombuffer(control[crcs_at:], dtype=np.uint32).copy()

    def _control_of(self, size: int) -> tuple[int, int]:
        """Return the buffers for the kernel's tables. Outgrown ones are kept, as freeing waits for the whole device."""
        if self._control[0] < size:
            size = max(2 * size, _LEAST_CONTROL_BYTES)
            self._control = size, self._new("pinned", size, PORTABLE), self._new("memory", size)
        return self._control[1:]

    def _new_slot(self, stream: int) -> list[int]:
        new, size = self._new, fragments.SLOT_BYTES
        return [stream, new("event", SLEEPING_EVENT), new("pinned", size, PORTABLE), new("memory", size)]

    def _new(self, kind: str, *arguments: int) -> int:
        made = self._driver.new(f"new_{kind}", *arguments)
        self._owned.callback(_free, self._driver.call, kind, made)
        return made


def _free(call: Callable[[str, int], None], kind: str, handle: int) -> None:
    with suppress(DriverError):
        call(f"free_{kind}", handle)


def _among(expected: Checksums | None, chosen: Mask) -> Checksums | None:
    return None if expected is None else expected[chosen]


def _verdicts(outcomes: NDArray[np.uint8], crcs: Checksums, batch: Batch) -> Mask:
    moved: Mask = (outcomes == _STAGED) | (outcomes == _DIRECT)
    return moved if batch.expected is None else moved & (crcs == batch.expected)
