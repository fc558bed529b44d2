"""The sdist installs with its C kernel on free-threaded Python, for which no wheel of the limited API can be made."""

import subprocess
import sys

from tests.packaging.conftest import Environment
from tests.packaging.test_install import check_round_trip


def test_the_sdist_works_on_free_threaded_python(dist, tmp_path):
    folder, channel = tmp_path / "python", ["--override-channels", "--channel", "conda-forge"]
    create = ["micromamba", "create", "--quiet", "--yes", "--prefix", folder, *channel, "python-freethreading=3.14"]
    subprocess.run(create, check=True)
    install = [sys.executable, "-m", "uv", "--quiet", "pip", "install", "--python", folder / "bin/python"]
    subprocess.run([*install, dist["sdist"]], check=True, cwd=folder)
    environment = Environment(folder)
    assert "free-threading" in environment.run("python", "-VV").stdout
    check_round_trip(environment, native=True)
