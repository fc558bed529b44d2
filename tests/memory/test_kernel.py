import mmap
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvconnector.memory import kernel
from tests.support import Engine, chain, run

NATIVE = kernel.native_kernels()
each_native = pytest.mark.parametrize("native", NATIVE, ids=lambda native: native.name)
sizes = st.one_of(st.integers(1, 700), st.integers(3000, 3200), st.integers(1, 20000))


def arrays(*rows):
    return (np.array(row, dtype=np.int64) for row in rows)


def test_the_c_kernel_was_built():
    assert NATIVE[-1].name == "table"
    assert kernel.best().name == NATIVE[0].name


@pytest.mark.parametrize("chosen", [*NATIVE, kernel.PORTABLE], ids=lambda chosen: chosen.name)
def test_the_checksum_is_crc32c(chosen):
    source, target, crcs = np.frombuffer(b"123456789", dtype=np.uint8), np.zeros(9, np.uint8), np.zeros(1, np.uint32)
    chosen.move(False, *arrays([[source.ctypes.data, 9, 9]], [0], [target.ctypes.data]), crcs)
    assert (target.tobytes(), crcs[0]) == (b"123456789", 0xE3069283)


@each_native
@settings(max_examples=150)
@given(
    pieces=st.lists(st.tuples(sizes, st.integers(0, 70)), min_size=1, max_size=4),
    blocks=st.lists(st.integers(0, 3), unique=True, max_size=4),
    shifts=st.tuples(st.integers(0, 70), st.integers(0, 70)),
    seed=st.integers(0, 2**32 - 1),
    scatter=st.booleans(),
)
def test_each_kernel_equals_the_fallback(native, pieces, blocks, shifts, seed, scatter):
    block_bytes = sum(size for size, _ in pieces)
    spans = [4 * (size + gap) for size, gap in pieces]
    offsets = np.cumsum([shifts[0], *spans])
    total = int(offsets[-1]) + 4 * (block_bytes + shifts[1]) + 200

    def outcome(chosen):
        memory = np.frombuffer(mmap.mmap(-1, total), dtype=np.uint8)  # page-aligned, so the shifts are the alignment
        memory[:] = np.random.default_rng(seed).integers(256, size=total)
        base = memory.ctypes.data
        regions = [(base + offset, size + gap, size) for offset, (size, gap) in zip(offsets, pieces, strict=False)]
        objects = [base + offsets[-1] + shifts[1] + at * (block_bytes + shifts[1]) for at in range(len(blocks))]
        crcs = np.full(len(blocks), seed, dtype=np.uint32)
        assert not chosen.move(scatter, *arrays(regions, blocks, objects), crcs).any()
        return memory.tobytes(), crcs.tolist()

    assert outcome(native) == outcome(kernel.PORTABLE)


@each_native
@pytest.mark.parametrize("scatter", [True, False])
@pytest.mark.parametrize("count", [1, 127, 128, 129, 300])
def test_a_cut_file_fails_its_blocks_and_no_others(native, scatter, count, tmp_path):
    sizes, rng = (4096, 100, 3996), np.random.default_rng(count)
    with (tmp_path / "file").open("w+b") as file:
        file.truncate((count + 2) * 8192)
        mapped = np.frombuffer(mmap.mmap(file.fileno(), 0), dtype=np.uint8)
        os.truncate(file.fileno(), count * 8192 + 4096)
    stored, tensors = mapped[: count * 8192].reshape(count, -1), [np.empty((count, size), np.uint8) for size in sizes]
    for array in (stored, *tensors):
        array[:] = rng.integers(256, size=array.shape)
    blocks, slots, crcs = rng.permutation(count), np.arange(count), np.zeros(count, dtype=np.uint32)
    slots[::127], slots[-1] = count, count + 1  # the first of these slots is cut after one piece, the second before
    regions = [(tensor.ctypes.data, size, size) for tensor, size in zip(tensors, sizes, strict=True)]
    faults = native.move(scatter, *arrays(regions, blocks, mapped.ctypes.data + 8192 * slots), crcs)
    assert (faults == (slots >= count)).all()
    assert (np.hstack(tensors)[blocks] == stored)[~faults].all()
    assert crcs[~faults].tolist() == [kernel.checksum(b"", block.data) for block in stored[~faults]]


def test_another_librarys_bus_error_handler_is_left_in_place():
    code = """
        import signal
        signal.signal(signal.SIGBUS, lambda *_: print("theirs"))
        engine = Engine()
        with engine.connect() as connector:
            engine.save(connector, chain(4))
        signal.raise_signal(signal.SIGBUS)
    """
    assert run(code).strip() == "theirs"


@pytest.mark.parametrize("writer_is_portable", [True, False])
@pytest.mark.parametrize("tier", ["dram", "disk"])
def test_the_fallback_and_the_kernel_share_a_store(monkeypatch, writer_is_portable, tier):
    engine, kernels = Engine(piece_bytes=1001), [kernel.PORTABLE, NATIVE[0]][:: 1 if writer_is_portable else -1]
    off = {"disk_size" if tier == "dram" else "dram_size": 0}
    monkeypatch.setattr(kernel, "best", lambda: kernels[0])
    with engine.connect(**off) as connector:
        engine.save(connector, chain(9))
    monkeypatch.setattr(kernel, "best", lambda: kernels[1])
    with engine.connect(**off) as connector:
        assert engine.load(connector, chain(9)).by_tier == {tier: 9}


def test_several_threads_move_the_same_bytes():
    engine = Engine(blocks=37, piece_bytes=65536)
    with engine.connect(threads=5, disk_size=0) as connector:
        engine.save(connector, chain(37))
        assert engine.load(connector, chain(37)).blocks == 37
