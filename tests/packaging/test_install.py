"""Installs the project outside the checkout, in each way that users do."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.support import ROOT

ROUND_TRIP = """
import importlib.util, sys
import numpy as np
import kvconnector as kvc
from kvconnector.memory import kernel

assert kvc.__file__.startswith(sys.prefix) and importlib.util.find_spec("kvconnector_transformers")
memory = np.random.default_rng(0).integers(256, size=(4, 5000), dtype=np.uint8)
cache = kvc.PagedCache.from_addresses([(memory.ctypes.data, 5000, 5000)], 16, num_blocks=4, dtype="uint8")
prefix = kvc.Prefix.from_tokens(range(32), 16)
with kvc.connect(kvc.ModelIdentity("weights"), cache) as connector:
    connector.save(prefix, [0, 1])
with kvc.connect(kvc.ModelIdentity("weights"), cache) as connector:
    print(connector.load(prefix, [2, 3]).blocks, np.array_equal(memory[:2], memory[2:]), kernel.best().guarded)
"""


def check_round_trip(environment, native):
    done = environment.run("python", "-I", "-c", ROUND_TRIP)
    assert done.stdout.split() == ["2", "True", str(native)], done.stderr
    assert done.stderr.count("portable fallback") == (not native)
    assert "bench" in environment.run("kvconnector", "--help").stdout


def test_the_wheel_brings_the_c_kernel_to_a_machine_without_a_compiler(from_wheel):
    check_round_trip(from_wheel, native=True)


def test_the_wheel_is_for_every_supported_python_and_an_old_glibc(dist):
    assert "-cp310-abi3-" in dist["wheel"].name and "manylinux_2_17_" in dist["wheel"].name
    with zipfile.ZipFile(dist["wheel"]) as wheel:
        kernel = wheel.read("kvconnector/memory/_kernel.abi3.so")
    assert os.fsencode(sys.base_prefix + "/lib") not in kernel, "it names a folder of the machine that built it"


def test_the_wheel_holds_every_module(dist):
    modules = {str(path.relative_to(ROOT)) for path in ROOT.glob("kvconnector/**/*.py")}
    modules |= {str(path.relative_to(ROOT / "plugins")) for path in ROOT.glob("plugins/**/*.py")}
    with zipfile.ZipFile(dist["wheel"]) as wheel:
        assert {name for name in wheel.namelist() if name.endswith(".py")} == modules


def test_no_wheel_is_made_if_the_kernel_does_not_compile(tmp_path):
    command = [ROOT / "scripts/wheels.sh", sys.executable, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CC": "false"})
    assert done.returncode == 1 and "The C kernel did not compile" in done.stderr
    assert not list(tmp_path.glob("*.whl"))


def test_the_sdist_holds_the_manual_and_nothing_compiled(dist):
    with tarfile.open(dist["sdist"]) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert names >= {"LICENSE", "README.md", "CHANGELOG.md", "docs/api.md", "examples/backends.py"}
    assert [name for name in names if name.endswith((".so", ".pyc"))] == []


@pytest.mark.parametrize("compiler", [True, False])
def test_the_sdist_installs_with_or_without_a_compiler(dist, install, compiler, tmp_path):
    # A copy of its own keeps uv from reusing a wheel that the other case built.
    check_round_trip(install(shutil.copy(dist["sdist"], tmp_path), compiler), native=compiler)


def test_a_git_repository_installs(install, tmp_path):
    repository = tmp_path / "repository"
    for name in ("kvconnector", "plugins"):
        shutil.copytree(ROOT / name, repository / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, repository)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Test"]):
        subprocess.run([*git, *arguments], check=True, stdout=subprocess.DEVNULL)
    check_round_trip(install(f"git+{repository.as_uri()}", compiler=True), native=True)
