"""Takes each published release from git's history, and builds it in a temporary folder."""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support import ROOT

RELEASES = {"0.1.0": "7654a92"}


@dataclass(frozen=True)
class Release:
    source: Path
    site: Path  # where it is installed, without its dependencies

    def examples(self, page):
        """Return the Python examples of one page of its manual."""
        return re.findall(r"```python\n(.*?)```", (self.source / "docs" / page).read_text(), re.DOTALL)


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    commit = RELEASES[request.param]
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    if archive.returncode:
        pytest.fail(
            f"release {request.param} is commit {commit}, which is not in this checkout: use a git clone, and in a "
            f"shallow one run `git fetch --unshallow`. git said: {archive.stderr.decode().strip()}",
            pytrace=False,
        )
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    subprocess.run(["tar", "--extract", "--directory", source], input=archive.stdout, check=True)
    options = ["--quiet", "--offline", "--no-cache", "--no-deps", "--no-build-isolation", "--python", sys.executable]
    subprocess.run([sys.executable, "-m", "uv", "pip", "install", *options, "--target", site, source], check=True)
    assert (site / f"kvconnector-{request.param}.dist-info").is_dir()
    return Release(source, site)
