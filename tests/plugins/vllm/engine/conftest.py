"""Whole engines, from vLLM's CPU build."""

import os

import pytest

pytest.register_assert_rewrite("tests.plugins.vllm.engine.process")

# ruff: noqa: E402
from kvconnector_mooncake import throwaway_cluster
from tests.plugins.vllm import models
from tests.plugins.vllm.engine.process import ENVIRONMENT

os.environ.update(ENVIRONMENT)


@pytest.fixture(autouse=True)
def settings(store, monkeypatch):
    monkeypatch.setenv("KVC_DRAM_SIZE", "256MB")
    monkeypatch.setenv("KVC_DECLINE_SLOW_HITS", "off")  # or the machine's load would decide what hits


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return models.checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def cluster(settings, monkeypatch):
    # However long a holder is paused, the master is not to forget its blocks.
    with throwaway_cluster("512MB", master_flags=["--client_ttl=600"]) as cluster:
        for name, value in cluster.environment.items():
            monkeypatch.setenv(name, value)
        yield cluster
