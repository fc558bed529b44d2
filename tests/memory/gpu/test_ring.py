"""What is particular to the ring and direct paths, on the simulated GPU."""

import os
import threading

import pytest
import torch
from torch.overrides import TorchFunctionMode

import kvconnector as kvc
from kvconnector.memory.gpu import driver, ring
from tests.memory.gpu.fake_driver import ERROR
from tests.memory.gpu.hardware import BLOCKS, path_of, register, samples
from tests.support import MODEL, chain, eventually

pytestmark = pytest.mark.triton


def pages(hardware, layers=2):
    """Blocks of one page, so that two make a chunk and those of one save lie next to each other in the arena."""
    return [hardware.noise(BLOCKS, 4096 // layers, dtype=torch.uint8) for _ in range(layers)]


def arena_of(store):
    return next(store["dram"].rglob("arena"))


def loads_rightly(connector, tensors, name):
    for tensor in tensors:
        tensor[12:] = 0
    blocks = connector.load(chain(12, name), range(12, 24)).blocks
    return blocks == 12 and all(torch.equal(tensor[12:], tensor[:12]) for tensor in tensors)


@pytest.mark.parametrize("layers", [1, 64])
def test_a_chunk_takes_one_launch_one_dma_and_no_torch_call_at_any_number_of_layers(simulate, monkeypatch, layers):
    hardware, torch_calls, run = simulate("ring"), [], ring.Ring.run

    class Counting(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            torch_calls.append(function)
            return function(*arguments, **options or {})

    def counted(*arguments):
        with Counting():
            return run(*arguments)

    tensors = pages(hardware, layers)
    with hardware.connect(tensors, threads=1) as connector:
        monkeypatch.setattr(ring.Ring, "run", counted)
        calls = hardware.fake.calls
        calls.clear()
        assert connector.save(chain(4), range(4)).blocks == 4
        # Besides the chunks, a call sends the tables and fetches the checksums.
        assert (calls["launch"], calls["copy_out"], calls["copy_in"]) == (2, 2 + 1, 1)
        calls.clear()
        assert connector.load(chain(4), range(4, 8)).blocks == 4
        assert (calls["launch"], calls["copy_in"], calls["copy_out"]) == (2, 2 + 1, 1)
    assert not torch_calls


def test_the_chunks_are_shared_among_the_threads(simulate):
    hardware = simulate("ring")
    tensors = pages(hardware)
    with hardware.connect(tensors, threads=3) as connector:
        assert connector.save(chain(12), range(12)).blocks == 12
        all_there, seen = threading.Barrier(3, timeout=100), set()

        def meet(*_):
            if threading.get_native_id() not in seen:
                seen.add(threading.get_native_id())
                all_there.wait()

        hardware.fake.before["launch"] = meet
        assert loads_rightly(connector, tensors, 0)
        assert len(seen) == 3


def test_a_timeout_stops_the_loop_between_chunks_and_leaves_no_unverified_bytes(simulate, store, fast_forward):
    hardware = simulate("ring")
    tensors = pages(hardware)
    with hardware.connect(tensors, threads=1, disk_size=0) as connector:
        connector.save(chain(12), range(12))
        with arena_of(store).open("r+b") as arena:
            arena.seek(arena.read(1 << 20).index(tensors[0][0].numpy().tobytes()))
            arena.write(b"\0")

        def time_out(*_):
            del hardware.fake.before["launch"]
            (call,) = connector._session.live
            fast_forward(connector, 1000)
            eventually(lambda: call._gate.is_shut[0])

        hardware.fake.before["launch"] = time_out
        untouched = tensors[0][14:].clone()
        assert connector.load_async(chain(12), range(12, 24)).result().reason == "timeout"
        assert hardware.fake.is_idle
    assert not tensors[0][12].any() and torch.equal(tensors[0][13], tensors[0][1])
    assert torch.equal(tensors[0][14:], untouched)


def test_registered_blocks_need_no_host_copy(simulate):
    hardware = simulate()
    tensors = pages(hardware)
    with hardware.connect(tensors, disk_size=0) as connector:
        before = hardware.fake.direct_bytes
        assert connector.save(chain(12), range(12)).blocks == 12
        assert loads_rightly(connector, tensors, 0)
        assert hardware.fake.direct_bytes - before == 2 * 12 * 4096
    eventually(lambda: not hardware.fake.registered)


def test_registering_stays_within_the_budget_and_the_rest_goes_through_the_ring(simulate):
    hardware, budget = simulate(), 36 << 10
    tensors = pages(hardware)
    with kvc.connect(MODEL, hardware.cache(tensors), gpu_registered_size=budget, disk_size=0) as connector:
        assert connector.save(chain(12), range(12)).blocks == 12
        eventually(lambda: samples(connector, "gpu_registered_bytes")[0].value > budget - (12 << 10))
        before = hardware.fake.direct_bytes
        assert loads_rightly(connector, tensors, 0)
        assert 0 < hardware.fake.direct_bytes - before <= sum(hardware.fake.registered.values()) <= budget


def test_a_budget_of_0_means_the_ring(simulate):
    hardware = simulate()
    with kvc.connect(MODEL, hardware.cache(pages(hardware)), gpu_registered_size=0) as connector:
        assert (path_of(connector), hardware.fake.calls["register"]) == ("ring", 0)


def test_an_arena_that_the_driver_refuses_is_copied_through_the_ring(simulate, caplog):
    hardware = simulate()
    tensors = pages(hardware)
    with kvc.connect(MODEL, hardware.cache(tensors)) as connector:
        hardware.fake.before["register"] = lambda *_: ERROR
        assert connector.save(chain(12), range(12)).blocks == 12
        eventually(lambda: "KVC_DRAM_DIR is on a tmpfs" in caplog.text)
        assert loads_rightly(connector, tensors, 0)
    assert caplog.text.count("on a tmpfs") == 1


@pytest.mark.parametrize("first", ["load", "save"])
def test_pages_that_are_no_longer_the_arenas_cost_no_block(simulate, first):
    hardware = simulate()
    tensors = pages(hardware)
    with hardware.connect(tensors, disk_size=0) as connector:
        hardware.fake.orphan_registered_pages()
        on_host = connector.with_cache(kvc.PagedCache.from_tensors(tensors, 16))
        saver, loader = (on_host, connector) if first == "load" else (connector, on_host)
        assert saver.save(chain(12), range(12)).blocks == 12
        assert loads_rightly(loader, tensors, 0)
        assert not samples(connector, "backend_faults")
        eventually(lambda: connector.load(chain(1), [12]) and hardware.fake.calls["unregister"] > 50)
        register(connector)
        assert path_of(connector) == "direct"


def test_a_block_whose_slot_is_reused_during_its_dma_is_not_loaded(simulate):
    hardware = simulate()
    tensors = pages(hardware)
    with hardware.connect(tensors, disk_size=0, threads=1) as connector:
        connector.save(chain(12), range(12))
        on_host = connector.with_cache(kvc.PagedCache.from_tensors(pages(hardware), 16))

        def replace_all(*_):
            del hardware.fake.before["wait"]
            assert connector.clear() and on_host.save(chain(24, 1), range(24)).blocks == 24

        hardware.fake.before["wait"] = replace_all
        assert connector.load(chain(12), range(12, 24)).blocks == 0


@pytest.mark.parametrize("path", ["ring", "direct"])
@pytest.mark.parametrize("verb", ["load", "save"])
def test_an_arena_that_is_cut_during_a_transfer_fails_only_that(simulate, store, path, verb):
    hardware = simulate(path)
    tensors = pages(hardware)
    with hardware.connect(tensors, disk_size=0, threads=1) as connector:
        connector.save(chain(12), range(12))

        def cut(*_):
            del hardware.fake.before["launch"]
            hardware.fake.orphan_registered_pages()
            os.truncate(arena_of(store), 0)

        hardware.fake.before["launch"] = cut
        result = connector.load(chain(12), range(12, 24)) if verb == "load" else connector.save(chain(12, 1), range(12))
        if verb == "load":
            assert torch.equal(tensors[0][12 : 12 + result.blocks], tensors[0][: result.blocks])
        else:
            assert result.blocks == 0
        eventually(
            lambda: connector.save(chain(12, 2), range(12)).blocks == 12 and loads_rightly(connector, tensors, 2)
        )


def test_an_arena_that_is_replaced_is_unregistered_before_it_is_unmapped(simulate, store):
    hardware = simulate()
    tensors = pages(hardware)
    with hardware.connect(tensors, disk_size=0) as connector:
        old, mapped = min(hardware.fake.registered), []
        hardware.fake.before["unregister"] = lambda start: mapped.append(start != old or is_mapped(start))
        arena_of(store).unlink()
        names = iter(range(1, 10_000))
        eventually(lambda: connector.save(chain(1, next(names)), [0]) and mapped)
    assert all(mapped)


def is_mapped(address):
    with open("/proc/self/maps") as maps:
        return any(line.startswith(f"{address:x}-") and "arena" in line for line in maps)


def test_a_slow_gpu_does_not_open_the_backends_breaker(simulate, fast_forward):
    hardware = simulate("ring")
    with hardware.connect(pages(hardware), threads=1) as connector:
        connector.save(chain(4), range(4))

        def time_out(*_):
            del hardware.fake.before["wait"]
            (call,) = connector._session.live
            fast_forward(connector, 1000)
            eventually(lambda: call._gate.is_shut[0])

        for _ in range(3):
            hardware.fake.before["wait"] = time_out
            assert connector.load_async(chain(4), range(4, 8)).result().reason == "timeout"
        assert connector.load(chain(4), range(4, 8)).blocks == 4


def test_all_of_a_full_arena_is_registered(simulate):
    hardware, size = simulate(), (1 << 20) + 5 * 4096
    with hardware.connect(pages(hardware), dram_size=size, disk_size=0) as connector:
        eventually(lambda: register(connector) or sum(hardware.fake.registered.copy().values()) == size)


def test_no_memory_is_given_back_to_the_driver_once_the_process_is_exiting(simulate, monkeypatch):
    hardware = simulate()
    with hardware.connect(pages(hardware)) as connector:
        (gpu,) = connector._session.mover._gpus.values()
        registrations, before = gpu._route.registrations, hardware.fake.calls.copy()
        monkeypatch.setattr(driver.is_exiting, "is_set", lambda: True)
    eventually(lambda: not registrations.bytes)
    assert all(hardware.fake.calls[name] == before[name] for name in ("free", "unregister"))
