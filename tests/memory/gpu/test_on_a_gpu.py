"""What only a real GPU can show."""

import threading

import pytest
import torch

import kvconnector as kvc
from tests.memory.gpu.hardware import BLOCKS, Gpu, path_of
from tests.support import chain, run

on_each_path = pytest.mark.parametrize("path", ["direct", "ring", "torch"])

OTHER_DEVICE = """
import ctypes, sys, torch
import kvconnector as kvc
from tests.support import MODEL, chain
torch.cuda.set_device(1)
tensors = [torch.ones(8, 4096, device="cuda:1")]
with kvc.connect(MODEL, kvc.PagedCache.from_tensors(tensors, 16), gpu_path=sys.argv[1]) as connector:
    assert connector.save(chain(4), range(4)).blocks == connector.load(chain(4), range(4, 8)).blocks == 4
print([torch._C._cuda_hasPrimaryContext(index) for index in range(2)])
"""


@pytest.mark.gpu
@on_each_path
def test_no_context_is_opened_on_another_gpu(path):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is no second GPU")
    assert run(OTHER_DEVICE, path).strip() == "[False, True]"


@pytest.mark.gpu
@on_each_path
def test_device_memory_is_bounded_and_given_back(path, record_property):
    def free():
        torch.cuda.synchronize()
        return torch.cuda.mem_get_info()[0] >> 20

    hardware = Gpu(path)
    tensors = [hardware.noise(BLOCKS, 256 << 10) for _ in range(32)]
    hardware.connect(tensors).close()  # loads the kernels, which stay
    torch.cuda.empty_cache()
    before = free()
    with hardware.connect(tensors, threads=4, dram_size="1g", disk_size=0) as connector:
        for name in range(3):
            assert connector.save(chain(12, name), range(12)).blocks == 12
            assert connector.load(chain(12, name), range(12, 24)).blocks == 12
        held = before - free()
    torch.cuda.empty_cache()
    record_property("report", f"{path}: {held} MiB of device memory while connected, {before - free()} MiB afterwards")
    assert held <= (300 if path == "torch" else 160) and before - free() <= 32


@pytest.mark.gpu
@on_each_path
def test_transfers_leave_a_graph_capture_alone(path):
    hardware, go = Gpu(path), threading.Event()
    tensors, counter, results = hardware.separate(), torch.zeros(1, device="cuda"), []
    with hardware.connect(tensors) as connector:
        stream = torch.cuda.Stream()

        def transfer():
            with torch.cuda.stream(stream):
                go.wait()
                results.extend([connector.save(chain(12), range(12)), connector.load(chain(12), range(12, 24))])

        (thread := threading.Thread(target=transfer)).start()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            counter += 1
            go.set()
            thread.join()
            counter += 1
        graph.replay()
        assert (counter.item(), [result.blocks for result in results], path_of(connector)) == (2, [12, 12], path)
    assert all(torch.equal(tensor[12:], tensor[:12]) for tensor in tensors)


@pytest.mark.gpu
@on_each_path
def test_a_store_that_is_cleared_and_filled_again_loses_no_block(path):
    hardware = Gpu(path)
    tensors = [hardware.noise(BLOCKS, 128 << 10)]
    with hardware.connect(tensors, disk_size=0) as connector:
        on_host = connector.with_cache(kvc.PagedCache.from_tensors(twins := [tensors[0].cpu()], 16))
        for name in range(3):
            assert connector.clear() and connector.save(chain(12, name), range(12)).blocks == 12
            twins[0][12:] = 0
            assert on_host.load(chain(12, name), range(12, 24)).blocks == 12
            assert torch.equal(twins[0][12:], twins[0][:12])


@pytest.mark.gpu
def test_transformers_gives_the_same_logits_with_and_without_a_hit():
    from kvconnector_transformers import CachedModel
    from tests.plugins.transformers.test_generate import check, make, prompt

    for expected in (0, 64):
        with CachedModel(make().cuda()) as cached:
            assert check(cached, prompt(70).cuda())[0] == [expected]
