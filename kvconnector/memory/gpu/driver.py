"""Calls the driver of an NVIDIA GPU, or HIP on an AMD one. The two have the same functions under different names."""

import atexit
import ctypes
import threading
import time
from dataclasses import dataclass

NAMES = {
    "select": ("cuCtxSetCurrent", "hipSetDevice"),
    "swap_capture_mode": ("cuThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode"),
    "copy_in": ("cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync"),
    "copy_out": ("cuMemcpyDtoHAsync_v2", "hipMemcpyDtoHAsync"),
    "launch": ("cuLaunchKernel", "hipModuleLaunchKernel"),
    "record": ("cuEventRecord", "hipEventRecord"),
    "wait": ("cuEventSynchronize", "hipEventSynchronize"),
    "drain": ("cuStreamSynchronize", "hipStreamSynchronize"),
    "new_stream": ("cuStreamCreateWithPriority", "hipStreamCreateWithPriority"),
    "free_stream": ("cuStreamDestroy_v2", "hipStreamDestroy"),
    "new_event": ("cuEventCreate", "hipEventCreateWithFlags"),
    "free_event": ("cuEventDestroy_v2", "hipEventDestroy"),
    "new_memory": ("cuMemAlloc_v2", "hipMalloc"),
    "free_memory": ("cuMemFree_v2", "hipFree"),
    "new_pinned": ("cuMemHostAlloc", "hipHostMalloc"),
    "free_pinned": ("cuMemFreeHost", "hipHostFree"),
    "new_module": ("cuModuleLoadData", "hipModuleLoadData"),
    "function": ("cuModuleGetFunction", "hipModuleGetFunction"),
    "register": ("cuMemHostRegister_v2", "hipHostRegister"),
    "unregister": ("cuMemHostUnregister", "hipHostUnregister"),
}
"""The CUDA and the HIP name of each function that is used."""

PORTABLE = 1  # pinned or registered for every device
NON_BLOCKING = 1  # a stream that does not wait for the default stream
HIGH_PRIORITY = -1  # or a stream's short kernels would queue behind the engine's long ones
SLEEPING_EVENT = 3  # its waiter sleeps instead of spinning, and it takes no timings
_RELAXED_CAPTURE = 2

# Background threads do these. One that is inside the driver while the process exits could crash it.
_CHORES = {"unregister", *(role for role in NAMES if role.startswith("free_"))}
_busy_threads: set[int] = set()
is_exiting = threading.Event()


@atexit.register
def _end_chores() -> None:
    is_exiting.set()
    deadline = time.monotonic() + 2
    while _busy_threads and time.monotonic() < deadline:
        time.sleep(0.001)


class DriverError(RuntimeError):
    """A call to the driver failed. It is no `OSError`, which a backend would take for a fault of its own."""


@dataclass(frozen=True)
class Binary:
    """A compiled kernel, and what its launch needs."""

    image: bytes
    name: str
    threads: int
    shared_bytes: int


class Driver:
    """The driver in `library`, for the GPU numbered `index`. It uses the device's primary context, as torch does."""

    def __init__(self, library: ctypes.CDLL, index: int, is_hip: bool) -> None:
        self._functions = {role: library[names[is_hip]] for role, names in NAMES.items()}
        self._loaded: dict[Binary, int] = {}
        self.context = index
        if not is_hip:
            self._functions |= {"device": library.cuDeviceGet, "context": library.cuDevicePrimaryCtxRetain}
            self.context = self.new("context", self.new("device", index))

    def select(self) -> None:
        """Make this thread use the device, in the mode in which its calls leave the engine's graph captures alone."""
        mode = ctypes.c_int(_RELAXED_CAPTURE)
        self.call("select", self.context)
        self.call("swap_capture_mode", ctypes.addressof(mode))

    def call(self, role: str, *arguments: int | bytes) -> None:
        """Call a function, or raise `DriverError`. On 64-bit Linux every integer and pointer takes one register."""
        function = self._functions[role]
        values = [each if isinstance(each, bytes) else ctypes.c_uint64(each) for each in arguments]
        _busy_threads.add(threading.get_ident())
        try:
            error = 0 if role in _CHORES and is_exiting.is_set() else function(*values)
        finally:
            _busy_threads.discard(threading.get_ident())
        if error:
            raise DriverError(f"{function.__name__} failed with error {error}")

    def new(self, role: str, *arguments: int | bytes) -> int:
        """Call a function that puts its result in its first argument, and return that."""
        made = ctypes.c_uint64()
        self.call(role, ctypes.addressof(made), *arguments)
        return made.value

    def address(self, role: str) -> int:
        return ctypes.cast(self._functions[role], ctypes.c_void_p).value or 0

    def load(self, binary: Binary) -> int:
        """Return the handle of a kernel, which stays loaded for the life of the process."""
        if binary not in self._loaded:
            self._loaded[binary] = self.new("function", self.new("new_module", binary.image), binary.name.encode())
        return self._loaded[binary]
