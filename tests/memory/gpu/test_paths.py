"""A path that fails its proof, or fails later, gives way to the next. Each fault is injected into the simulated GPU."""

import ctypes
import logging
import threading

import pytest
import torch

import kvconnector as kvc
from kvconnector.diagnose import doctor, gpus
from kvconnector.memory import kernel
from kvconnector.memory.gpu import cuda, device, paths
from kvconnector.settings import Settings
from tests.memory.gpu.fake_driver import ERROR
from tests.memory.gpu.hardware import BLOCKS, path_of, register
from tests.support import MODEL, chain, eventually


def flip(address):
    ctypes.c_uint8.from_address(address).value ^= 1


def raiser(error):
    def fail(*_):
        raise error

    return fail


def wrong_gather(hardware, monkeypatch):
    def damage(scatters, tables, fragments, count, ids, crcs, objects, stride, steps):
        if not scatters:
            flip(objects + ctypes.c_int64.from_address(fragments + 16).value)

    hardware.fake.after_kernel = damage


def wrong_scatter(hardware, monkeypatch):
    def damage(scatters, tables, fragments, count, ids, crcs, *_):
        address, stride = (ctypes.c_int64 * 2).from_address(fragments)
        if scatters:
            flip(address + stride * ctypes.c_int64.from_address(ids).value)

    hardware.fake.after_kernel = damage


def overrun(hardware, monkeypatch):
    def damage(scatters, tables, fragments, count, ids, crcs, objects, size, steps):
        address, stride, _, length = (ctypes.c_int64 * 4).from_address(fragments + 40 * (count - 1))
        if scatters:
            ctypes.memset(address + stride * ctypes.c_int64.from_address(ids).value + 4 * length, 0, 4)

    hardware.fake.after_kernel = damage


def wrong_checksum(hardware, monkeypatch):
    hardware.fake.after_kernel = lambda scatters, tables, fragments, count, ids, crcs, *_: flip(crcs)


def wrong_direct_dma(hardware, monkeypatch):
    hardware.fake.after_direct_dma = flip


def wrong_direct_load(hardware, monkeypatch):
    on_device = hardware.fake.memory

    def damage(target):
        if any(0 <= target - at < len(array) for at, array in on_device.copy().items()):
            flip(target)

    hardware.fake.after_direct_dma = damage


def failing(call):
    return lambda hardware, monkeypatch: hardware.fake.before.update({call: lambda *_: ERROR})


def no_compiler(hardware, monkeypatch):
    hardware.compile = raiser(RuntimeError("ptxas\nfailed"))


def no_c_kernel(hardware, monkeypatch):
    monkeypatch.setattr(kernel, "best", lambda: kernel.PORTABLE)


FAULTS = {
    "registering is refused": (failing("register"), "ring", "cuMemHostRegister_v2 failed with error 719"),
    "direct DMA is wrong": (wrong_direct_dma, "ring", "a save gave other bytes"),
    "only a direct load is wrong": (wrong_direct_load, "ring", "registered memory gave other bytes"),
    "compiling fails": (no_compiler, "torch", r"direct and ring failed (RuntimeError: ptxas\nfailed)"),
    "the kernel does not load": (failing("new_module"), "torch", "cuModuleLoadData failed"),
    "the kernel does not launch": (failing("launch"), "torch", "the driver's error 719"),
    "the device is out of memory": (failing("new_memory"), "torch", "cuMemAlloc_v2 failed"),
    "the gather is wrong": (wrong_gather, "torch", "a save gave other bytes"),
    "the scatter is wrong": (wrong_scatter, "torch", "a load gave other bytes"),
    "the scatter writes past a piece": (overrun, "torch", "a load gave other bytes"),
    "the checksum is wrong": (wrong_checksum, "torch", "a save gave other checksums"),
    "there is no C kernel": (no_c_kernel, "torch", "without its C kernel"),
}


def round_trip(connector, tensors, name=0):
    for tensor in tensors:
        tensor[12:16] = 0
    assert connector.save(chain(4, name), range(4)).blocks == 4
    assert connector.load(chain(4, name), range(12, 16)).blocks == 4
    assert all(torch.equal(tensor[12:16], tensor[:4]) for tensor in tensors)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.triton
@pytest.mark.parametrize("size", [8, 7], ids=["words", "bytes"])
def test_the_real_kernel_passes_the_proof(simulate, caplog, size):
    hardware = simulate()
    hardware.fake.interprets = True
    with kvc.connect(MODEL, hardware.cache([hardware.noise(BLOCKS, size, dtype=torch.uint8)])) as connector:
        assert (path_of(connector), warnings(caplog)) == ("direct", [])


@pytest.mark.triton
@pytest.mark.parametrize("fault", FAULTS)
def test_a_path_that_fails_its_proof_is_never_used_and_is_named_once(simulate, monkeypatch, caplog, fault):
    inject, expected, words = FAULTS[fault]
    inject(hardware := simulate(), monkeypatch)
    tensors = hardware.separate()
    with kvc.connect(MODEL, hardware.cache(tensors)) as connector:
        assert path_of(connector) == expected
        round_trip(connector, tensors)
    (warning,) = warnings(caplog)
    assert f"uses the {expected} copy path" in warning and words in warning
    fake = hardware.fake
    eventually(lambda: not (fake.memory or fake.pinned or fake.registered or fake.streams or fake.events))


@pytest.mark.triton
@pytest.mark.parametrize(("call", "expected"), [("register", "ring"), ("wait", "torch")])
def test_a_proof_that_hangs_is_left_behind(simulate, monkeypatch, caplog, call, expected):
    hardware, released, skipped = simulate(), threading.Event(), [0]

    def hang(*_):
        skipped[0] += paths.PROOF_SECONDS  # time passes only while a call hangs, however slow the machine is
        released.wait(200)
        return ERROR

    monkeypatch.setattr(paths, "time", type("Clock", (), {"monotonic": lambda: skipped[0]}))
    hardware.fake.before[call] = hang
    tensors = hardware.separate()
    with kvc.connect(MODEL, hardware.cache(tensors), threads=1) as connector:
        assert path_of(connector) == expected
        round_trip(connector, tensors)
    released.set()
    assert ["did not finish" in warning for warning in warnings(caplog)] == [True]


@pytest.mark.triton
@pytest.mark.parametrize("call", ["launch", "copy_in", "copy_out", "record", "wait"])
def test_a_driver_error_in_a_request_steps_down_and_the_request_succeeds(simulate, caplog, call):
    hardware = simulate("ring")
    tensors = hardware.separate()
    with hardware.connect(tensors, threads=2) as connector:
        errors = iter([0, ERROR])
        hardware.fake.before[call] = lambda *_: next(errors, 0)
        round_trip(connector, tensors)
        assert path_of(connector) == "torch"
        assert hardware.fake.is_idle
    assert len(warnings(caplog)) == 1


@pytest.mark.triton
def test_a_cache_that_needs_another_kernel_has_that_proved_before_its_first_request(simulate, monkeypatch):
    hardware = simulate("ring")
    with hardware.connect(hardware.separate()) as connector:
        wrong_scatter(hardware, monkeypatch)
        odd = [hardware.noise(BLOCKS, 7, dtype=torch.uint8)]
        round_trip(connector.with_cache(hardware.cache(odd)), odd)
        assert path_of(connector) == "torch"


@pytest.mark.triton
def test_no_request_waits_for_compiling_or_allocating(simulate):
    hardware = simulate()
    tensors = hardware.separate()
    with kvc.connect(MODEL, hardware.cache(tensors)) as connector:
        before = {name: count for name, count in hardware.fake.calls.items() if name.startswith("new_")}
        register(connector)
        round_trip(connector, tensors)
        assert before == {name: count for name, count in hardware.fake.calls.items() if name.startswith("new_")}


def test_without_the_drivers_library_the_torch_path_is_used(simulate, caplog):
    hardware = simulate("torch")
    tensors = hardware.separate()
    with kvc.connect(MODEL, hardware.cache(tensors)) as connector:
        assert path_of(connector) == "torch"
        round_trip(connector, tensors)
    assert len(warnings(caplog)) == 1


def test_when_even_torch_indexing_is_wrong_nothing_is_saved_or_loaded(simulate, monkeypatch, caplog):
    hardware = simulate("torch")
    tensors = hardware.separate()
    with kvc.connect(MODEL, kvc.PagedCache.from_tensors(tensors, 16)) as on_host:
        on_host.save(chain(4), range(4))
    monkeypatch.setattr(device.DeviceMemory, "scatter", lambda *_: None)
    with kvc.connect(MODEL, hardware.cache(tensors)) as connector:
        assert path_of(connector) == "off"
        assert "nothing is saved or loaded" in warnings(caplog)[0]
        assert connector.load(chain(4), range(4, 8)).reason == "unavailable"
        assert connector.save(chain(4, 1), range(4)).reason == "unavailable"
        assert (connector.lookup(chain(4)), connector.lookup(chain(4, 1))) == (4, 0)


@pytest.mark.parametrize(
    ("given", "is_broken", "path", "severities"),
    [("torch", False, "torch", []), ("direct", False, "torch", ["warning"]), ("torch", True, "off", ["error"])],
)
def test_doctor_shows_the_path(simulate, monkeypatch, given, is_broken, path, severities):
    monkeypatch.setattr(gpus, "DEVICE_FILES", ["/dev/null"])
    monkeypatch.setattr(cuda, "first", lambda: (simulate("torch"), "Simulated"))
    if is_broken:
        monkeypatch.setattr(device.DeviceMemory, "gather", raiser(RuntimeError("out of memory")))
    report = doctor.Report("", "", [], [])
    doctor.check_gpu(report, Settings.load(gpu_path=given))
    assert report.gpus == [{"device": "cpu", "name": "Simulated", "path": path}]
    assert [problem["severity"] for problem in report.problems] == severities


@pytest.mark.parametrize(("is_wrong", "later"), [(False, "torch"), (True, "off")])
def test_the_paths_are_tried_again_after_a_lack_of_memory_but_not_after_a_wrong_result(
    simulate, monkeypatch, fast_forward, is_wrong, later
):
    hardware = simulate("torch")
    with monkeypatch.context() as patch:
        if is_wrong:
            patch.setattr(device.DeviceMemory, "scatter", lambda *_: None)
        else:
            patch.setattr(hardware, "pinned", raiser(MemoryError()))
        connector = kvc.connect(MODEL, hardware.cache(hardware.separate()))
    with connector:
        assert (connector.save(chain(1), [0]).blocks, path_of(connector)) == (0, "off")
        fast_forward(connector, 61)
        assert (connector.save(chain(1), [0]).blocks, path_of(connector)) == (not is_wrong, later)
