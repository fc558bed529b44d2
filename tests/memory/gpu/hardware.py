"""The devices that the tests run on: a real GPU, and a simulated one whose streams lag behind."""

import contextlib
import dataclasses
import functools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import kvconnector as kvc
from kvconnector.memory.gpu import device, fragments
from kvconnector.memory.gpu.driver import Binary, Driver
from tests.memory.gpu.fake_driver import FakeDriver
from tests.support import MODEL, eventually

BLOCKS = 24


class LaggingStream:
    def __init__(self, check_thread=lambda: None):
        self.thread, self._check_thread = ThreadPoolExecutor(1), check_thread

    def submit(self, work):
        future = self.thread.submit(lambda: (time.sleep(0.002), work()))
        future.query = lambda: (self._check_thread(), future.done())[1]
        future.synchronize = future.result
        return future


class Hardware:
    def __init__(self, path):
        self.path = path

    def noise(self, *shape, dtype=torch.int16):
        return torch.randint(-128 * (dtype != torch.uint8), 127, shape, dtype=dtype, device=self.device) | 1

    def separate(self):
        return [self.noise(BLOCKS, 2, 16, 8) for _ in range(4)]

    def connect(self, tensors, **settings):
        """Connect on this path. For the direct one, also fill the arena once and wait until it is registered."""
        connector = kvc.connect(MODEL, self.cache(tensors), gpu_path=self.path, **settings)
        assert path_of(connector) == self.path
        if self.path == "direct":
            register(connector)
        return connector


def register(connector):
    prefix = kvc.Prefix.from_tokens(range(16), 16, salt="register")
    assert connector.save(prefix, [0]).blocks == 1

    def is_registered():
        (gpu,) = connector._session.mover._gpus.values()
        assert not any(each.is_refused for each in gpu._route.registrations._areas.copy().values()), "arena refused"
        assert connector.load(prefix, [0]).blocks == 1
        return samples(connector, "gpu_registered_bytes")[0].value >= 1 << 20

    eventually(is_registered)


def samples(connector, name):
    return next(family.samples for family in connector.metrics.collect() if family.name == f"kvconnector_{name}")


def path_of(connector):
    (path,) = [sample.labels["path"] for sample in samples(connector, "gpu_path") if sample.value]
    return path


class Simulated(Hardware):
    """Implements `device.Runtime` on CPU tensors. Only the torch path works without Triton."""

    device = torch.device("cpu")

    def __init__(self, path="direct"):
        super().__init__(path)
        self.compute, self.pinned_bytes, self.streams = LaggingStream(self._check_thread), 0, 0
        self._thread = threading.local()
        self.fake = None if path == "torch" else FakeDriver()

    def _check_thread(self):
        assert getattr(self._thread, "has_selected", False), "this would open a context on GPU 0"

    def select(self):
        self._thread.has_selected = True
        if self.fake:
            self.driver().select()

    @functools.cache  # noqa: B019
    def driver(self):
        if not self.fake:
            raise OSError("libcuda.so.1: cannot open shared object file")
        return Driver(self.fake.library, 3, is_hip=False)

    def compile(self, unit, scatters):
        return Binary(f"{unit} {int(scatters)}".encode(), "move", 128, 32)

    def aside(self):
        return contextlib.nullcontext()

    def stream(self):
        self._check_thread()
        self.streams += 1
        return LaggingStream()

    def mark(self):
        return self.compute.submit(lambda: None)

    def pinned(self, size):
        self.pinned_bytes += size
        return torch.empty(size, dtype=torch.uint8)

    def cache(self, tensors):
        cache = kvc.PagedCache.from_tensors(tensors, 16)
        memory = device.DeviceMemory(self, device.storages(tensors), cache._regions, cache.num_blocks)
        return dataclasses.replace(cache, _device=memory)

    def later(self, work):
        self.compute.submit(lambda: (time.sleep(0.3), work()))

    def synchronize(self):
        self.mark().synchronize()


class Gpu(Hardware):
    device = "cuda"
    fake = None
    synchronize = staticmethod(torch.cuda.synchronize)

    def cache(self, tensors):
        return kvc.PagedCache.from_tensors(tensors, 16)

    def later(self, work):
        torch.cuda._sleep(500_000_000)
        work()


def in_order(hardware, order):
    """Give each layer as a [B, H, N, C] view of one allocation whose axes lie in `order`."""
    sizes = {"L": 3, "B": BLOCKS, "H": 2, "N": 16, "C": 8}
    return list(hardware.noise(*(sizes[axis] for axis in order)).permute(*map(order.index, "LBHNC")))


LAYOUTS = {
    **{order: functools.partial(in_order, order=order) for order in "LBNHC LBHNC LHBNC BLHNC BLNHC BHLNC".split()},  # noqa: SIM905
    "separate": Hardware.separate,
    "padded": lambda hw: list(hw.noise(3, BLOCKS, 300)[:, :, 3:259]),
    "scales": lambda hw: [hw.noise(BLOCKS, 3, dtype=torch.uint8), hw.noise(BLOCKS, 16, dtype=torch.int32)],
    "one byte": lambda hw: [hw.noise(BLOCKS, 1, dtype=torch.uint8)],
    "whole pages": lambda hw: [hw.noise(BLOCKS, 1024) for _ in range(2)],
    "a block larger than a chunk": lambda hw: [hw.noise(BLOCKS, fragments.SLOT_BYTES * 3 // 4)],
}
