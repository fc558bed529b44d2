import re
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT


def test_a_real_model_answers_from_another_processs_cache(store, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    before = set(Path("/dev/shm").glob("kvconnector-demo-*"))
    command = [sys.executable, ROOT / "examples/quickstart.py", "--tokens", "300"]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    reused, length = map(int, re.search(r"Tokens reused: +(\d+) of (\d+)", printed).groups())
    assert reused == (length - 1) // 16 * 16 > 250
    assert "Captain Quill" in printed
    assert "tokens equal those of a run with no cache" in printed
    assert set(Path("/dev/shm").glob("kvconnector-demo-*")) <= before
    assert not [*tmp_path.glob("kvconnector-demo-*"), *store["dram"].iterdir()]
