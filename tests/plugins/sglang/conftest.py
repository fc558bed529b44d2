import pytest

import kvconnector_mooncake
from tests.plugins.mooncake.conftest import private_network  # noqa: F401
from tests.plugins.sglang.harness import save_model


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model")


@pytest.fixture
def cluster(monkeypatch, store):
    """Makes Mooncake the backend."""
    with kvconnector_mooncake.throwaway_cluster("256MB") as started:
        for name, value in {**started.environment, "KVC_BACKEND": "mooncake"}.items():
            monkeypatch.setenv(name, value)
        yield started
