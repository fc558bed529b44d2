"""Puts the fake SDK in the real one's place."""

import importlib
import sys
from pathlib import Path

import pytest

FAKE_SDK = Path(__file__).parent / "fake_sdk"


@pytest.fixture
def sdk(store, monkeypatch, tmp_path):
    """Gives the fake's `service` module, and fails a test in which the SDK was called wrongly."""
    (tmp_path / "sdk").mkdir()
    monkeypatch.setenv("FAKE_AS_DIR", str(tmp_path / "sdk"))
    monkeypatch.setenv("KVC_BACKEND", "attentionstore")
    monkeypatch.syspath_prepend(FAKE_SDK)
    service = importlib.import_module("attentionstore_sdk.service")
    yield service
    for name in [name for name in sys.modules if name.partition(".")[0] == "attentionstore_sdk"]:
        del sys.modules[name]
    assert not service.misuses


def flip_a_bit(file, at=0):
    content = bytearray(file.read_bytes())
    content[at] ^= 1
    file.write_bytes(content)
