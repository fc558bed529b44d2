"""Builds the sdist and the wheel as `make wheels` does, and installs them in environments outside the checkout."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support import ROOT


@dataclass(frozen=True)
class Environment:
    folder: Path

    def run(self, program, *arguments):
        """Run one of its programs with nothing else on PATH, so that no compiler can be found."""
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        variables["PATH"] = str(self.folder / "bin")
        return subprocess.run([program, *arguments], capture_output=True, text=True, cwd=self.folder, env=variables)


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([ROOT / "scripts/wheels.sh", sys.executable, folder], check=True)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist}


@pytest.fixture(scope="session")
def install(tmp_path_factory):
    """Gives a function that installs a requirement in a new environment, with or without a compiler in reach."""

    def install(requirement, compiler):
        folder = tmp_path_factory.mktemp("venv")
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True, cwd=folder.parent)
        variables = os.environ | ({} if compiler else {"PATH": str(folder / "bin"), "CC": str(folder / "no-compiler")})
        command = [*uv, "pip", "install", "--python", folder / "bin/python", requirement]
        subprocess.run(command, check=True, cwd=folder, env=variables)
        return Environment(folder)

    return install


@pytest.fixture(scope="session")
def from_wheel(dist, install):
    """The wheel with no extra, installed without a compiler."""
    return install(dist["wheel"], compiler=False)
