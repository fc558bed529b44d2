"""Programs that were published with a release run, unchanged, against today's code."""

import os
import re
import subprocess
import sys

from tests.testing.entry_points import register


def python(folder, *arguments, **variables):
    """Run today's code in a new interpreter, insist that it succeeds, and return what it printed."""
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_its_example_of_the_api_runs(release, tmp_path):
    (example,) = release.examples("api.md")
    printed = python(tmp_path, "-c", f"{example}\nprint(loaded.tokens, kvc.__file__)")
    assert printed.startswith("48 ") and str(release.source) not in printed and str(release.site) not in printed


def test_its_example_of_backends_runs(release, tmp_path):
    assert "The loaded blocks equal the saved ones." in python(tmp_path, release.source / "examples/backends.py")


def test_its_documented_backend_passes_todays_conformance_suite(release, tmp_path):
    """That backend keeps its blocks in one process, so the test that starts a second is left out."""
    (tmp_path / "mystore.py").write_text("\n".join(release.examples("writing-a-backend.md")))
    register(tmp_path, {"mystore": "mystore:MyBackend"})
    server = "@pytest.fixture\ndef server():\n    return type('Server', (), {'url': 'none'})\n"
    (tmp_path / "test_mystore.py").write_text("\n".join([*release.examples("conformance.md"), server]))
    printed = python(tmp_path, "-m", "pytest", "--quiet", "-k", "not process", "test_mystore.py")
    assert int(re.search(r"(\d+) passed, 1 deselected", printed)[1]) >= 15
