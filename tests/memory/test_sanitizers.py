"""The C kernel, built with AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import subprocess
import sys
import sysconfig

import pytest

from tests.support import ROOT

SOURCE = ROOT / "kvconnector" / "memory"
OPTIONS = "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=1:symbolize=0"  # Python is slow under the defaults
LOAD = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("kvconnector.memory._kernel", sys.argv[1])
sys.modules[spec.name] = built = importlib.util.module_from_spec(spec)
import kvconnector.memory
kvconnector.memory._kernel = built
"""
# Each piece and object is an allocation of its own, of just its size, so that one byte too many is seen.
EXACT_FITS = """
import numpy as np
from kvconnector.memory import kernel
for native in kernel.native_kernels():
    for size in [*range(1, 200, 7), *range(500, 720, 3), 1023, 1024, 1087, 3071, 3072, 3073, 4096, 4159, 6144, 20000]:
        for shift in (0, 1, 33, 63):
            pieces = [np.full(size + number, number, np.uint8) for number in range(4)]
            whole = np.empty(shift + sum(map(len, pieces)), np.uint8)[shift:]
            regions = np.array([(piece.ctypes.data, len(piece), len(piece)) for piece in pieces])
            for scatter in (False, True):
                native.move(scatter, regions, np.array([0]), np.array([whole.ctypes.data]), np.zeros(1, np.uint32))
            assert whole.tobytes() == b"".join(pieces)
print("moved")
"""
KERNEL_TESTS = """
import pytest
chosen = "crc32c or equals_the_fallback or cut_file or several_threads or cut_in_the_middle"
tests = ["tests/memory/test_kernel.py", "tests/local/test_database.py"]
sys.exit(pytest.main([*tests, "-qsx", "-k", chosen, "-p", "no:cacheprovider", "--basetemp", sys.argv[2]]))
"""
RING_TESTS = """
import pytest
chosen = "among_the_threads or no_host_copy or is_cut_during or no_longer"
options = ["-qsx", "-m", "triton", "-k", chosen, "-p", "no:cacheprovider", "--basetemp", sys.argv[2]]
sys.exit(pytest.main(["tests/memory/gpu/test_ring.py", *options]))
"""


def sanitized(folder, code, right="", wrong=""):
    """Run `code` on a kernel in whose source `right` was replaced by `wrong`."""
    for path in SOURCE.glob("*.[ch]"):
        (folder / path.name).write_text(path.read_text().replace(right, wrong))
    flags = ["-O1", "-g", "-Wall", "-Wextra", "-Werror", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    include, built = sysconfig.get_paths()["include"], folder / "_kernel.so"
    subprocess.run(
        ["gcc", *flags, "-shared", "-fPIC", "-isystem", include, folder / "_kernel.c", "-o", built], check=True
    )
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    variables = {**os.environ, "LD_PRELOAD": runtime, "ASAN_OPTIONS": OPTIONS}
    # Before gcc 14, the sanitizer crashes at random where the kernel spreads mappings over 32 bits.
    fixed = ["setarch", "-R"] if subprocess.run(["setarch", "-R", "true"]).returncode == 0 else []
    command = [*fixed, sys.executable, "-c", LOAD + code, built, folder / "tests"]
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=280)


@pytest.mark.parametrize("intel", ["0", "1"])
def test_the_kernels_tests_pass_under_the_sanitizers_with_either_tuning(tmp_path, intel):
    vendor = '__builtin_cpu_is("intel")'
    assert vendor in (SOURCE / "copy_crc.h").read_text()
    ended = sanitized(tmp_path, EXACT_FITS + KERNEL_TESTS, vendor, intel)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "moved" in ended.stdout and " passed" in ended.stdout


@pytest.mark.triton
def test_the_gpu_loop_passes_its_tests_under_the_sanitizers(tmp_path):
    ended = sanitized(tmp_path, RING_TESTS)
    assert ended.returncode == 0 and " passed" in ended.stdout, ended.stdout + ended.stderr


@pytest.mark.parametrize(
    ("right", "wrong", "verdict"),
    [
        ("memcpy(to, from, size);", "memcpy(to, from, size + 1);", "heap-buffer-overflow"),
        ("advance(1u << bit,", "advance(1u << (bit + 1),", "shift exponent 32 is too large"),
    ],
    ids=["overrun", "undefined"],
)
def test_the_sanitizers_catch_a_planted_fault(tmp_path, right, wrong, verdict):
    ended = sanitized(tmp_path, EXACT_FITS, right, wrong)
    assert ended.returncode != 0
    assert verdict in ended.stderr
