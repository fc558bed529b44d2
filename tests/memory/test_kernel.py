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
def test_a_cut_file_fails_its_block_and_not_the_process(native, scatter, tmp_path):
    with (tmp_path / "file").open("w+b") as file:
        file.truncate(2 * 65536)
        mapped = np.frombuffer(mmap.mmap(file.fileno(), 0), dtype=np.uint8)
        os.truncate(file.fileno(), 65536)
    engine, base = np.zeros(2 * 65536, dtype=np.uint8), mapped.ctypes.data
    moves = arrays([[engine.ctypes.data, 65536, 65536]], [0, 1], [base + 65536, base])
    assert native.move(scatter, *moves, np.zeros(2, dtype=np.uint32)).tolist() == [True, False]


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
