"""A simulated GPU behind the driver's real interface.

With `interprets`, it runs the real kernel in Triton's interpreter. That is slow, so otherwise the host's kernel does
the same job from the same tables.

Queued work is done only when somebody waits for it, so a missing wait shows as wrong bytes. A call that a real driver
would refuse, or that would make it copy synchronously, is recorded in `misuse`.
"""

import ctypes
import functools
import itertools
import subprocess
import tempfile
import threading
from collections import Counter, deque
from pathlib import Path

import numpy as np

from kvconnector.memory import kernel
from kvconnector.memory.gpu import crc

CONTEXT, ERROR = 0x7000_0000_1234, 719
_INTERPRETER = threading.Lock()  # it patches Triton's modules while it runs
_HANDLER = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_int, ctypes.POINTER(ctypes.c_uint64))
_handlers = []  # never freed, since a thread that hung may call one after its test


def triton_headers(backend):
    import triton

    return Path(triton.__file__).parent / "backends" / backend / "include"


@functools.cache
def _library_bytes():
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("fake_cuda.c"), Path(folder) / "fake.so"
        flags = ["-shared", "-fPIC", "-Wall", "-Werror", "-isystem", triton_headers("nvidia")]
        subprocess.run(["gcc", *flags, source, "-o", built], check=True)
        return built.read_bytes()


def _interpret(grid, *arguments, **constants):
    from kvconnector.memory.gpu import triton_kernel

    with _INTERPRETER:
        triton_kernel.move[grid](*arguments, **constants)


def _imitate(grid, tables, first_fragment, count, block_ids, crcs, objects, object_stride, steps, unit, scatters):
    rows, blocks = kernel.bytes_at(first_fragment, 40 * count).view(np.int64).reshape(-1, 5), grid[1]
    regions, sums = np.ascontiguousarray(rows[:, [0, 1, 3]] * [1, 1, unit]), np.full(blocks, 0xFFFFFFFF, np.uint32)
    addresses = objects + rows[0, 2] + object_stride * np.arange(blocks)
    kernel.PORTABLE.move(scatters, regions, kernel.bytes_at(block_ids, 8 * blocks).view(np.int64), addresses, sums)
    shares = [crc._multiply(int(each), int(rows[-1, 4])) for each in ~sums]
    with _INTERPRETER:
        kernel.bytes_at(crcs, 4 * blocks).view(np.uint32)[:] ^= np.array(shares, np.uint32)


class FakeDriver:
    def __init__(self):
        with tempfile.NamedTemporaryFile(suffix=".so") as file:  # each file is loaded as a library of its own
            file.write(_library_bytes())
            file.flush()
            self.library = ctypes.CDLL(file.name)
        _handlers.append(_HANDLER(self._handle))
        ctypes.c_void_p.in_dll(self.library, "handler").value = ctypes.cast(_handlers[-1], ctypes.c_void_p).value
        self.calls, self.misuse = Counter(), []
        self.before = {}
        """By call, a function of its arguments that runs first. If it returns an error, the call fails with that."""
        self.after_kernel = self.after_direct_dma = lambda *arguments: None
        self.direct_bytes, self.interprets = 0, False
        self.memory, self.pinned, self.registered, self.streams, self.events = {}, {}, {}, {}, {}
        self._orphans, self._modules, self._modes = {}, {}, {}
        self._working = threading.Lock()
        self._handles = itertools.count(1 << 40)

    @property
    def is_idle(self):
        return not any(self.streams.values())

    def orphan_registered_pages(self):
        """Do what cutting a file does: DMA goes on with the old pages, which the mapping no longer shows."""
        for start, size in self.registered.copy().items():
            self._orphans[start] = np.frombuffer(ctypes.string_at(start, size), np.uint8).copy()

    def _handle(self, name, count, values):
        name, arguments = name.decode(), values[:count]
        self.calls[name] += 1
        try:
            if name not in ("context", "set_context", "capture_mode"):
                assert self._modes.get(threading.get_native_id()) == (CONTEXT, 2), "the thread has not selected"
            hook = self.before.get(name)
            return (hook and hook(*arguments)) or getattr(self, f"_{name}")(*arguments) or 0
        except Exception as error:  # noqa: BLE001 - it cannot pass through C
            self.misuse.append(f"{name}: {error!r}")
            return 1

    def _give(self, result, value):
        ctypes.c_uint64.from_address(result).value = value
        return value

    def _context(self, result, device):
        assert device == 13
        self._give(result, CONTEXT)

    def _set_context(self, context):
        self._modes[threading.get_native_id()] = context, 0

    def _capture_mode(self, mode):
        self._modes[threading.get_native_id()] = self._modes[threading.get_native_id()][0], mode

    def _new_stream(self, result, flags, urgency):
        assert flags == urgency == 1
        self.streams[self._give(result, next(self._handles))] = deque()

    def _new_event(self, result, flags):
        self.events[self._give(result, next(self._handles))] = None

    def _new_memory(self, result, size):
        array = np.full(size, 0xA5, np.uint8)
        self.memory[self._give(result, array.ctypes.data)] = array

    def _new_pinned(self, result, size, flags):
        array = np.full(size, 0x5A, np.uint8)
        self.pinned[self._give(result, array.ctypes.data)] = array

    def _free(self, handle):
        (owner,) = [each for each in (self.memory, self.pinned, self.streams, self.events) if handle in each]
        del owner[handle]

    def _new_module(self, result, image):
        unit, scatters = map(int, ctypes.string_at(image).split())
        self._modules[self._give(result, next(self._handles))] = {"unit": unit, "scatters": bool(scatters)}

    def _function(self, result, module, name):
        assert ctypes.string_at(name) == b"move"
        self._give(result, module)

    def _register(self, start, size, flags):
        assert all(start + size <= at or at + length <= start for at, length in self.registered.copy().items())
        self.registered[start] = size

    def _unregister(self, start):
        del self.registered[start]
        self._orphans.pop(start, None)

    def _copy_in(self, device, host, size, stream):
        self._queue_dma(device, host, size, stream, loading=True)

    def _copy_out(self, host, device, size, stream):
        self._queue_dma(device, host, size, stream, loading=False)

    def _queue_dma(self, device, host, size, stream, loading):
        def inside(sizes, address):
            return next((at for at, length in sizes if at <= address and address + size <= at + length), None)

        assert inside([(at, len(array)) for at, array in self.memory.copy().items()], device), "not device memory"
        piece = inside(self.registered.copy().items(), host)
        assert piece or inside([(at, len(array)) for at, array in self.pinned.copy().items()], host), "not pinned"

        def copy():
            assert not piece or piece in self.registered, "unregistered during a DMA"
            actual = self._orphans[piece].ctypes.data + host - piece if piece in self._orphans else host
            target, source = (device, actual) if loading else (actual, device)
            ctypes.memmove(target, source, size)
            if piece:
                self.direct_bytes += size
                self.after_direct_dma(target)

        self.streams[stream].append(copy)

    def _launch(self, function, x, y, others, threads, shared, stream, pointers, extra):
        assert x > 0 and 0 < y < 65536 and (others, threads, shared, extra) == (1, 128, 32, 0)
        values = [ctypes.c_int64.from_address(at).value for at in (ctypes.c_uint64 * 10).from_address(pointers)]
        assert values[8:] == [0, 0]

        def run():
            (_interpret if self.interprets else _imitate)((x, y), *values[:8], **self._modules[function])
            self.after_kernel(self._modules[function]["scatters"], *values[:8])

        self.streams[stream].append(run)

    def _record(self, event, stream):
        self.streams[stream].append(marker := lambda: None)
        self.events[event] = self.streams[stream], marker

    def _wait(self, event):
        queue, marker = self.events[event]
        with self._working:
            while marker in queue.copy():
                queue.popleft()()

    def _drain(self, stream):
        with self._working:
            while self.streams[stream]:
                self.streams[stream].popleft()()
