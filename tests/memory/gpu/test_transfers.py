"""What must hold on every copy path, on a simulated device everywhere and on a GPU where there is one."""

import itertools
import sys
import threading
import time

import pytest
import torch

import kvconnector as kvc
from kvconnector.local.backend import LocalBackend
from kvconnector.memory.gpu import device, fragments
from tests.memory.gpu.hardware import BLOCKS, LAYOUTS, Gpu, samples
from tests.support import MODEL, chain, eventually


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_stored_as_the_host_would_store_it(hardware, layout):
    with torch.inference_mode():
        tensors = LAYOUTS[layout](hardware)
    original = [tensor.cpu().clone() for tensor in tensors]
    twins = [torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype) for tensor in tensors]
    sources, targets = torch.randperm(BLOCKS, generator=torch.Generator().manual_seed(0)).view(2, -1)
    with hardware.connect(tensors) as connector:
        if hardware.fake:
            hardware.fake.interprets = True
        assert connector.save(chain(12), sources).blocks == 12
        assert connector.load(chain(12), targets).blocks == 12
        assert connector.with_cache(kvc.PagedCache.from_tensors(twins, 16)).load(chain(12), targets).blocks == 12
        assert not samples(connector, "backend_faults")
    for tensor, twin, before in zip(tensors, twins, original, strict=True):
        assert torch.equal(twin[targets], before[sources])
        before[targets] = before[sources]
        assert torch.equal(tensor.cpu(), before)


def test_a_save_waits_for_a_delayed_writer(hardware):
    tensors = hardware.separate()
    with hardware.connect(tensors) as connector:
        hardware.later(lambda: [tensor[:12].fill_(-5) for tensor in tensors])
        assert connector.save(chain(12), range(12)).blocks == 12
        assert connector.load(chain(12), range(12, 24)).blocks == 12
    assert all((tensor == -5).all() for tensor in tensors)


def test_a_load_waits_for_a_reader_still_on_the_block(hardware):
    tensors = hardware.separate()
    old, seen = tensors[0][12:].clone(), torch.zeros_like(tensors[0][12:])
    with hardware.connect(tensors) as connector:
        connector.save(chain(12), range(12))
        connector.load(chain(12), range(12))
        hardware.later(lambda: seen.copy_(tensors[0][12:]))
        assert connector.load(chain(12), range(12, 24)).blocks == 12
    hardware.synchronize()
    assert torch.equal(seen, old)
    assert torch.equal(tensors[0][12:], tensors[0][:12])


def test_a_corrupt_block_reaches_the_device_as_zeros(hardware, store):
    tensors = hardware.separate()
    with hardware.connect(tensors, disk_size=0) as connector:
        connector.save(chain(12), range(12))
        with next(store["dram"].rglob("arena")).open("r+b") as arena:
            arena.seek(arena.read(1 << 20).index(tensors[0][5].cpu().numpy().tobytes()) + 100)
            arena.write(b"\0")
        assert connector.load(chain(12), range(12, 24)) == kvc.Transfer(5, 80, {"dram": 5}, "corrupt")
    assert not any(tensor[17].any() for tensor in tensors)


def test_loads_and_saves_at_once_share_the_buffers_safely(hardware):
    tensors = LAYOUTS["LBNHC"](hardware)
    with hardware.connect(tensors) as connector:
        thirds = [range(at, at + 4) for at in (0, 4, 8)]
        for future in [connector.save_async(chain(4, name), ids) for name, ids in enumerate(thirds)]:
            future.result()
        futures = [connector.load_async(chain(4, name), [at + 12 for at in ids]) for name, ids in enumerate(thirds)]
        futures += [connector.save_async(chain(12, name), range(12)) for name in (7, 8)]
        assert [future.result().blocks for future in futures] == [4, 4, 4, 12, 12]
    assert all(torch.equal(tensor[12:], tensor[:12]) for tensor in tensors)


def test_the_torch_path_takes_its_pinned_memory_once(simulate):
    hardware = simulate("torch")
    with hardware.connect(hardware.separate()) as connector:
        usage = {(hardware.pinned_bytes, hardware.streams)}
        for name, blocks in itertools.product(range(2), (1, BLOCKS)):
            connector.save(chain(blocks, name), range(blocks))
            connector.load(chain(blocks, name), range(blocks))
            usage.add((hardware.pinned_bytes, hardware.streams))
    assert [streams for _, streams in usage] == [2]


def test_a_stuck_compute_stream_costs_a_timeout_but_no_late_write_and_no_open_breaker(simulate, fast_forward):
    hardware, released = simulate("torch"), threading.Event()
    tensors = hardware.separate()
    before = tensors[0].clone()
    with hardware.connect(tensors) as connector:
        connector.save(chain(12), range(12))
        hardware.compute.submit(lambda: released.wait(60))
        loads = [connector.load_async(chain(12), range(12, 24)) for _ in range(3)]
        eventually(lambda: all(call._gate._waits for call in connector._session.live.copy()))
        fast_forward(connector, 1000)
        assert [load.result().reason for load in loads] == ["timeout"] * 3
        released.set()
        hardware.synchronize()
        assert not samples(connector, "backend_faults")
    assert torch.equal(tensors[0], before)


def test_a_backend_that_hangs_after_a_wait_for_the_gpu_opens_its_breaker(simulate, monkeypatch, fast_forward):
    hardware, gathered, released = simulate("torch"), threading.Semaphore(0), threading.Event()
    scratch = torch.empty(1 << 20, dtype=torch.uint8)

    def hang(backend, request):
        hardware.compute.submit(lambda: eventually(lambda: request._gate._waits))
        request._job.ready = hardware.mark()
        request.gather([0], [scratch.data_ptr()])
        gathered.release()
        released.wait(200)

    with hardware.connect(hardware.separate()) as connector:
        monkeypatch.setattr(LocalBackend, "save", hang)
        for name in range(3):
            save = connector.save_async(chain(1, name), [0])
            assert gathered.acquire(timeout=100)
            fast_forward(connector, 1000)
            assert save.result().reason == "timeout"
        assert [sample.value for sample in samples(connector, "breaker_open")] == [1]
        released.set()


def test_nothing_is_written_after_a_timeout_in_the_middle_of_a_copy(hardware, record_property):
    size = fragments.SLOT_BYTES // 2 if hardware.device != "cuda" else 16 << 20
    (tensor,) = tensors = [hardware.noise(BLOCKS, size, dtype=torch.uint8)]
    with hardware.connect(tensors, dram_size=24 * size + (4 << 20), disk_size=0) as connector:
        assert connector.save(chain(12), range(12)).blocks == 12
        began = time.perf_counter()
        assert connector.load(chain(12), range(12, 24)).blocks == 12
        whole = time.perf_counter() - began
        cut = []
        for share in (0.2, 0.5, 0.8):
            tensor[12:] = 0
            loaded = connector.load(chain(12), range(12, 24), timeout=share * whole).blocks
            assert torch.equal(tensor[12 : 12 + loaded], tensor[:loaded])
            cut.append(loaded < 12 and bool(tensor[12:].any()))
            tensor[12:] = 7
            time.sleep(whole)
            hardware.synchronize()
            assert (tensor[12:] == 7).all()
    record_property("report", f"{hardware.path}: {sum(cut)} of 3 timeouts came after the copy had begun")


def test_raw_regions_that_interleave_share_one_view():
    regions = torch.tensor([[1000, 64, 32], [1032, 64, 32], [5000, 8, 8]]).numpy()
    assert device.extents(regions, 4) == [(1000, 256), (5000, 32)]


@pytest.mark.gpu
def test_raw_gpu_addresses_round_trip():
    tensors = Gpu("direct").separate()
    regions = [(tensor.data_ptr(), tensor[0].nbytes, tensor[0].nbytes) for tensor in tensors]
    cache = kvc.PagedCache.from_addresses(regions, 16, num_blocks=BLOCKS, dtype="int16", device="cuda:0")
    with kvc.connect(MODEL, cache) as connector:
        connector.save(chain(12), range(12))
        assert connector.load(chain(12), range(12, 24)).blocks == 12
    assert all(torch.equal(tensor[12:], tensor[:12]) for tensor in tensors)


def test_a_gpu_that_is_not_there_is_named():
    with pytest.raises(ValueError, match="cuda:99"):
        kvc.PagedCache.from_addresses([(4096, 8, 8)], 16, num_blocks=1, dtype="uint8", device="cuda:99")


def test_a_backend_that_gathers_after_close_starts_nothing_on_the_gpu(simulate, monkeypatch):
    hardware, requests = simulate("torch"), []
    with hardware.connect(hardware.separate()) as connector:
        monkeypatch.setattr(LocalBackend, "save", lambda _, request: requests.append(request))
        connector.save(chain(1), [0])
    hardware.synchronize()
    with pytest.raises(TimeoutError):
        requests[0].gather([0], [0])
    assert hardware.streams == 2


@pytest.mark.parametrize(("blocks", "is_short"), [(1, False), (4, True)])
def test_a_large_save_has_the_short_switch_interval(simulate, monkeypatch, blocks, is_short):
    hardware, usual, released = simulate("torch"), sys.getswitchinterval(), threading.Event()
    monkeypatch.setattr(kvc.connector, "_LARGE_SAVE", 8192)
    with hardware.connect(hardware.separate()) as connector:
        hardware.compute.submit(lambda: released.wait(60))
        connector.save_async(chain(blocks), range(blocks))
        during = sys.getswitchinterval()
        released.set()
    assert (during < usual) == is_short
    eventually(lambda: sys.getswitchinterval() == usual)
