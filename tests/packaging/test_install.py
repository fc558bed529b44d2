"""Installs the project outside the checkout, in each way that users do, into an environment without torch."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

UV = [sys.executable, "-m", "uv", "--quiet"]
USE = """
import importlib.util, sys
import numpy as np
import kvconnector as kvc
from kvconnector.memory import kernel

assert kvc.__file__.startswith(sys.prefix) and not importlib.util.find_spec("torch")
assert importlib.util.find_spec("kvconnector_transformers")
memory = np.random.default_rng(0).integers(256, size=(4, 5000), dtype=np.uint8)
cache = kvc.PagedCache.from_addresses([(memory.ctypes.data, 5000, 5000)], 16, num_blocks=4, dtype="uint8")
prefix = kvc.Prefix.from_tokens(range(32), 16)
with kvc.connect(kvc.ModelIdentity("weights"), cache) as connector:
    connector.save(prefix, [0, 1])
with kvc.connect(kvc.ModelIdentity("weights"), cache) as connector:
    print(connector.load(prefix, [2, 3]).blocks, np.array_equal(memory[:2], memory[2:]), kernel.best().guarded)
"""


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    repository = folder / "repository"
    for name in ("kvconnector", "plugins"):
        shutil.copytree(ROOT / name, repository / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, repository)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Test"]):
        call(*git, *arguments)
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository)
    (wheel,), (sdist,) = folder.glob("*abi3*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{repository.as_uri()}"}


@pytest.mark.parametrize(("source", "compiler"), [("wheel", True), ("sdist", True), ("git", True), ("sdist", False)])
def test_an_installed_copy_saves_and_loads(sources, source, compiler, tmp_path):
    python = tmp_path / "venv/bin/python"
    (tmp_path / "overrides.txt").write_text("torch; sys_platform == 'never'\n")
    call(*UV, "venv", "--python", sys.executable, "venv", cwd=tmp_path)
    # A copy of its own keeps uv from reusing a wheel that was built with a compiler.
    wanted = sources[source] if source == "git" else shutil.copy(sources[source], tmp_path)
    environment = os.environ | ({} if compiler else {"CC": str(tmp_path / "no-compiler")})
    call(
        *UV, "pip", "install", "--python", python, "--override", "overrides.txt", wanted, cwd=tmp_path, env=environment
    )
    done = call(python, "-I", "-c", USE, cwd=tmp_path)
    assert done.stdout.split() == ["2", "True", str(compiler)]
    assert done.stderr.count("portable fallback") == (not compiler)
    assert "bench" in call(python.with_name("kvconnector"), "--help").stdout
