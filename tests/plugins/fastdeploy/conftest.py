import os

import pytest

from tests.plugins.attentionstore.fixtures import sdk  # noqa: F401
from tests.plugins.fastdeploy.engine import save_model
from tests.plugins.mooncake.conftest import private_network  # noqa: F401


@pytest.fixture(autouse=True)
def model(monkeypatch, tmp_path, store):
    """A model folder, in an environment that enables the plugin and that a test may change at will."""
    before = dict(os.environ)
    for name in before:
        if name.startswith("FD_") or name == "ENABLE_V1_KVCACHE_MANAGER":
            del os.environ[name]
    os.environ.update(FD_PLUGINS="kvconnector", FD_KVC_QUANTIZATION="none", KVC_DISK_SIZE="0")
    monkeypatch.setattr("sys.argv", ["cache_transfer_manager.py"])
    yield save_model(tmp_path / "model")
    monkeypatch.undo()
    for name in [name for name in os.environ if name.startswith(("FD_", "AS_", "KVC_", "_KVC")) and name not in before]:
        del os.environ[name]
