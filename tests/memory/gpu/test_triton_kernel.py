"""The Triton kernel: against the host's kernel in the interpreter, and compiled for real GPUs."""

import os
import re
import subprocess
import sys

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from kvconnector.memory import kernel
from kvconnector.memory.gpu import crc, driver, fragments
from tests.memory.gpu.fake_driver import triton_headers

COMPILE = """
import sys
from kvconnector.memory.gpu import triton_kernel
for unit in (4, 1):
    for scatters in (False, True):
        binary = triton_kernel.compile_for(eval(sys.argv[1]), unit, scatters)
        assert binary.image.startswith(b"\\x7fELF") and binary.name.encode() in binary.image
        open(f"{sys.argv[2]}/{unit}-{scatters}.bin", "wb").write(binary.image)
        print(binary.threads)
"""


@hypothesis.given(st.binary(max_size=300), st.binary(max_size=300), st.integers(0, 1 << 40))
def test_checksums_of_parts_combine(first, second, far):
    def of(data):
        return np.array([kernel.checksum(b"", data)], np.uint32)

    assert crc.followed_by(of(first), len(second)) ^ of(second) == of(first + second)
    assert crc.weights(np.array([far])) == crc.followed_by(np.array([crc.ONE], np.uint32), far)


@pytest.mark.triton
@hypothesis.settings(max_examples=25)
@hypothesis.given(
    unit=st.sampled_from([1, 4]),
    lengths=st.lists(st.sampled_from([1, 2, 63, 64, 65, 1023, 1024, 1025, 2049]), min_size=1, max_size=5),
    seed=st.integers(0, 1 << 32),
)
def test_the_kernel_gives_the_hosts_bytes_and_checksums(unit, lengths, seed):
    from kvconnector.memory.gpu import triton_kernel

    random, sizes = np.random.default_rng(seed), np.array(lengths) * unit
    starts = np.cumsum([unit, *(sizes + unit * random.integers(3, size=len(sizes)))])
    original = random.integers(256, size=(4, starts[-1]), dtype=np.uint8)
    ids, seeds = random.permutation(4)[:2].copy(), random.integers(1 << 32, size=2, dtype=np.uint32)
    stored = random.integers(256, size=(2, size := int(sizes.sum())), dtype=np.uint8)
    for scatters in (False, True):
        results = []
        for on_device in (False, True):
            cache, objects, crcs = original.copy(), stored.copy(), seeds.copy()
            regions = np.stack([cache.ctypes.data + starts[:-1], np.full_like(sizes, starts[-1]), sizes], axis=1)
            if on_device:
                plan, crcs = fragments.plan(regions, unit), ~crc.followed_by(~crcs, size)
                tables, rows, *rest = (each.ctypes.data for each in (plan.tables, plan.fragments, ids, crcs, objects))
                grid = -(-len(plan.fragments) // fragments.ROWS), 2
                triton_kernel.move[grid](tables, rows, len(plan.fragments), *rest, size, plan.steps, unit, scatters)
            else:
                kernel.best().move(scatters, regions, ids, objects.ctypes.data + size * np.arange(2), crcs)
            results.append([each.tobytes() for each in (cache, objects, crcs)])
        assert results[0] == results[1]


@pytest.mark.triton
@pytest.mark.parametrize("target", [("cuda", 80, 32), ("cuda", 90, 32), ("hip", "gfx942", 64)], ids=str)
def test_the_kernel_compiles_without_a_gpu_or_a_c_compiler(target, tmp_path):
    variables = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "CC": "/bin/false"}
    command = [sys.executable, "-c", COMPILE, repr(target), tmp_path]
    ended = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert (ended.stdout.split(), ended.stderr) == ([str(4 * target[2])] * 4, "")
    for path in tmp_path.glob("*.bin") if target[0] == "cuda" else ():
        dump = subprocess.check_output([triton_headers("nvidia").parent / "bin/cuobjdump", "-elf", path], text=True)
        sizes = re.findall(r"Ordinal : \w+\s+Offset\s+: \w+\s+Size\s+: (\w+)", dump)
        assert 8 <= len(sizes) <= 12 and set(sizes) == {"0x8"}, "ring.h passes twelve arguments of eight bytes"


@pytest.mark.triton
def test_each_hip_function_exists_and_takes_as_many_arguments_as_cudas():
    def argument_counts(path, result):
        text = re.sub(r"/\*.*?\*/", "", path.read_text(), flags=re.DOTALL)
        found = re.findall(rf"^{result}\s+(\w+)\(([^;{{]*)\);", text, re.MULTILINE)
        return {name: arguments.count(",") + 1 for name, arguments in found}

    of_cuda = argument_counts(triton_headers("nvidia") / "cuda.h", "CUresult CUDAAPI")
    of_hip = argument_counts(triton_headers("amd") / "hip/hip_runtime_api.h", "hipError_t")
    for cuda_name, hip_name in driver.NAMES.values():
        assert of_hip[hip_name] == of_cuda[cuda_name.removesuffix("_v2")], hip_name
