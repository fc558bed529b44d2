"""The official vLLM at the scheduler and worker interface. Only the model's arithmetic is a stand-in."""

import os
import sys

os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
os.environ.update(VLLM_CACHE_ROOT=f"{sys.prefix}/cache")

import pytest
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.plugins import load_general_plugins

pytest.register_assert_rewrite("tests.plugins.vllm.interface.rig")

# ruff: noqa: E402
from tests.plugins.vllm import models
from tests.plugins.vllm.interface.rig import PATIENCE, Faults, Rig, model_config
from tests.support import raise_time_floors

load_general_plugins()
models.inspect_models_in_process()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return models.checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def llama_config(llama):
    return model_config(llama)


@pytest.fixture
def faults(monkeypatch):
    return Faults(monkeypatch)


@pytest.fixture
def start(llama_config, faults, monkeypatch, store):
    """Starts engines on one store, and closes them afterwards."""
    monkeypatch.setenv("KVC_TIMEOUT", str(PATIENCE))
    raise_time_floors(monkeypatch.setattr)
    monkeypatch.setenv("KVC_DRAM_SIZE", "64MB")
    monkeypatch.setenv("KVC_DISK_SIZE", "0")
    monkeypatch.setenv("KVC_DECLINE_SLOW_HITS", "off")  # or the machine's load would decide what hits
    for name in ("freeze_gc_heap", "enable_envs_cache"):  # for a process that runs one engine
        monkeypatch.setattr(f"vllm.v1.engine.core.{name}", lambda: None)
    connectors, create = [], KVConnectorFactory.create_connector

    def create_and_note(*arguments, **options):
        connectors.append(create(*arguments, **options))
        return connectors[-1]

    monkeypatch.setattr(KVConnectorFactory, "create_connector", create_and_note)
    yield lambda *arguments, model=llama_config, **options: Rig(model, *arguments, **options)
    for released in faults.holds:
        released.set()
    for connector in reversed(connectors):
        connector.shutdown()
