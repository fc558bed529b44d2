"""The device path, on a simulated device everywhere and on a GPU where there is one.

The simulation's streams are threads that lag behind, so a missing wait shows as wrong bytes.
"""

import dataclasses
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvconnector as kvc
from kvconnector.memory.gpu import device, pipeline
from tests.support import MODEL, chain

BLOCKS = 24


class LaggingStream:
    def __init__(self):
        self.thread = ThreadPoolExecutor(1)

    def submit(self, work):
        future = self.thread.submit(lambda: (time.sleep(0.002), work()))
        future.query, future.synchronize = future.done, future.result
        return future


class Simulated:
    name = "cpu"

    def __init__(self):
        self.compute, self.pinned_bytes, self.streams = LaggingStream(), 0, 0

    def stream(self):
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


class Gpu:
    name = "cuda"
    synchronize = staticmethod(torch.cuda.synchronize)

    def cache(self, tensors):
        return kvc.PagedCache.from_tensors(tensors, 16)

    def later(self, work):
        torch.cuda._sleep(500_000_000)
        work()


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(params=[Simulated, pytest.param(Gpu, marks=needs_gpu)])
def hardware(request):
    return request.param()


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(pipeline, "CHUNK_BYTES", 20_000)


def noise(hardware, *shape, dtype=torch.int16):
    return torch.randint(1, 127, shape, dtype=dtype, device=hardware.name)


def in_order(hardware, order):
    """Give each layer as a [B, H, N, C] view of one allocation whose axes lie in `order`."""
    sizes = {"L": 3, "B": BLOCKS, "H": 2, "N": 16, "C": 8}
    return list(noise(hardware, *(sizes[axis] for axis in order)).permute(*map(order.index, "LBHNC")))


LAYOUTS = {
    **{order: lambda hw, order=order: in_order(hw, order) for order in "LBNHC LBHNC LHBNC BLHNC BLNHC BHLNC".split()},  # noqa: SIM905
    "separate": lambda hw: [noise(hw, BLOCKS, 2, 16, 8) for _ in range(4)],
    "padded": lambda hw: list(noise(hw, 3, BLOCKS, 300)[:, :, 3:259]),
    "scales": lambda hw: [noise(hw, BLOCKS, 3, dtype=torch.uint8), noise(hw, BLOCKS, 16, dtype=torch.int32)],
    "a block larger than a chunk": lambda hw: [noise(hw, BLOCKS, 15_000)],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_stored_as_the_host_would_store_it(hardware, layout):
    with torch.inference_mode():
        tensors = LAYOUTS[layout](hardware)
    original = [tensor.cpu().clone() for tensor in tensors]
    twins = [torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype) for tensor in tensors]
    sources, targets = torch.randperm(BLOCKS, generator=torch.Generator().manual_seed(0)).view(2, -1)
    with kvc.connect(MODEL, hardware.cache(tensors)) as connector:
        assert connector.save(chain(12), sources).blocks == 12
        assert connector.load(chain(12), targets).blocks == 12
        assert connector.with_cache(kvc.PagedCache.from_tensors(twins, 16)).load(chain(12), targets).blocks == 12
    for tensor, twin, before in zip(tensors, twins, original, strict=True):
        assert torch.equal(twin[targets], before[sources])
        before[targets] = before[sources]
        assert torch.equal(tensor.cpu(), before)


def test_a_save_waits_for_a_delayed_writer(hardware):
    tensors = LAYOUTS["separate"](hardware)
    with kvc.connect(MODEL, hardware.cache(tensors)) as connector:
        connector.save(chain(1, 1), [0])  # allocating the buffers would synchronise a GPU
        hardware.later(lambda: [tensor[:12].fill_(-5) for tensor in tensors])
        assert connector.save(chain(12), range(12)).blocks == 12
        assert connector.load(chain(12), range(12, 24)).blocks == 12
    assert all((tensor == -5).all() for tensor in tensors)


def test_a_load_waits_for_a_reader_still_on_the_block(hardware):
    tensors = LAYOUTS["separate"](hardware)
    old, seen = tensors[0][12:].clone(), torch.zeros_like(tensors[0][12:])
    with kvc.connect(MODEL, hardware.cache(tensors)) as connector:
        connector.save(chain(12), range(12))
        connector.load(chain(12), range(12))
        hardware.later(lambda: seen.copy_(tensors[0][12:]))
        assert connector.load(chain(12), range(12, 24)).blocks == 12
    hardware.synchronize()
    assert torch.equal(seen, old)
    assert torch.equal(tensors[0][12:], tensors[0][:12])


def test_a_corrupt_block_reaches_the_device_as_zeros(hardware, store):
    tensors = LAYOUTS["separate"](hardware)
    with kvc.connect(MODEL, hardware.cache(tensors), disk_size=0) as connector:
        connector.save(chain(12), range(12))
        with next(store["dram"].rglob("arena")).open("r+b") as arena:
            arena.seek(5 * 4096 + 100)
            arena.write(b"\xff")
        assert connector.load(chain(12), range(12, 24)) == kvc.Transfer(5, 80, {"dram": 5}, "corrupt")
    assert not any(tensor[17].any() for tensor in tensors)


def test_loads_and_saves_at_once_share_the_buffers_safely(hardware):
    tensors = LAYOUTS["LBNHC"](hardware)
    with kvc.connect(MODEL, hardware.cache(tensors)) as connector:
        thirds = [range(at, at + 4) for at in (0, 4, 8)]
        for future in [connector.save_async(chain(4, name), ids) for name, ids in enumerate(thirds)]:
            future.result()
        futures = [connector.load_async(chain(4, name), [at + 12 for at in ids]) for name, ids in enumerate(thirds)]
        futures += [connector.save_async(chain(12, name), range(12)) for name in (7, 8)]
        assert [future.result().blocks for future in futures] == [4, 4, 4, 12, 12]
    assert all(torch.equal(tensor[12:], tensor[:12]) for tensor in tensors)


def test_pinned_memory_is_taken_lazily_and_bounded():
    hardware = Simulated()
    with kvc.connect(MODEL, hardware.cache(LAYOUTS["separate"](hardware))) as connector:
        assert (connector.lookup(chain(1)), hardware.pinned_bytes) == (0, 0)
        usage = set()
        for name, blocks in itertools.product(range(2), (1, BLOCKS)):
            connector.save(chain(blocks, name), range(blocks))
            connector.load(chain(blocks, name), range(blocks))
            usage.add((hardware.pinned_bytes, hardware.streams))
    assert [streams for _, streams in usage] == [2]


def test_a_stuck_compute_stream_costs_a_timeout_and_no_late_write():
    hardware, released = Simulated(), threading.Event()
    tensors = LAYOUTS["separate"](hardware)
    before = tensors[0].clone()
    with kvc.connect(MODEL, hardware.cache(tensors)) as connector:
        connector.save(chain(12), range(12))
        hardware.compute.submit(lambda: released.wait(60))
        assert connector.load(chain(12), range(12, 24), timeout=0.2).reason == "timeout"
        released.set()
        hardware.synchronize()
    assert torch.equal(tensors[0], before)


def test_raw_regions_that_interleave_share_one_view():
    regions = torch.tensor([[1000, 64, 32], [1032, 64, 32], [5000, 8, 8]]).numpy()
    assert device.extents(regions, 4) == [(1000, 256), (5000, 32)]


@needs_gpu
def test_raw_gpu_addresses_round_trip():
    tensors = LAYOUTS["separate"](Gpu())
    regions = [(tensor.data_ptr(), tensor[0].nbytes, tensor[0].nbytes) for tensor in tensors]
    cache = kvc.PagedCache.from_addresses(regions, 16, num_blocks=BLOCKS, dtype="int16", device="cuda:0")
    with kvc.connect(MODEL, cache) as connector:
        connector.save(chain(12), range(12))
        assert connector.load(chain(12), range(12, 24)).blocks == 12
    assert all(torch.equal(tensor[12:], tensor[:12]) for tensor in tensors)


def test_a_gpu_that_is_not_there_is_named():
    with pytest.raises(ValueError, match="cuda:99"):
        kvc.PagedCache.from_addresses([(4096, 8, 8)], 16, num_blocks=1, dtype="uint8", device="cuda:99")
