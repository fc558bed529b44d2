"""An adapter that is named by a Hub id costs no call to the Hub beyond vLLM's own, and never hits another revision.

The Hub is a stand-in on the loopback. Its client, its cache and vLLM's way of fetching an adapter are real.
"""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import HfApi, constants
from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.transformers_utils import repo_utils

from tests.plugins.vllm import models
from tests.plugins.vllm.interface.rig import prompt

TEXT, REQUEST = prompt(200), LoRARequest("sql", 1, "team/adapter")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Counts how often the newest revision is asked for. The files of each revision are in the cache already."""
    repository = tmp_path / "hub/models--team--adapter"
    (repository / "snapshots").mkdir(parents=True)

    def publish(seed):
        state.commit = hashlib.sha1(bytes([seed])).hexdigest()
        state.folder = Path(models.adapter(repository / "snapshots" / state.commit, seed))
        return models.describe(state.folder)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.calls.append(self.path)
            paths = list(state.folder.iterdir())
            files = [
                {"type": "file", "path": path.name, "size": path.stat().st_size, "oid": "0" * 40} for path in paths
            ]
            about = {"id": "team/adapter", "sha": state.commit, "siblings": [{"rfilename": p.name} for p in paths]}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(files if "/tree/" in self.path else about).encode())

    state = SimpleNamespace(calls=[], publish=publish)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(repo_utils, "_hf_api", HfApi(endpoint=endpoint))
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        yield state
        server.shutdown()


@pytest.fixture
def engine(start, monkeypatch):
    """Starts an engine. Its `load` fetches an adapter as vLLM's worker does, and returns a digest of what it got."""

    def load_adapter(_, request):
        return models.describe(get_adapter_absolute_path(request.lora_path))

    def engine():
        monkeypatch.setattr(WorkerLoRAManager, "_load_adapter", load_adapter)
        rig, held = start(lora_config=LoRAConfig()), set()
        wrapped = WorkerLoRAManager._load_adapter

        def load(request=REQUEST):
            held.add(request.lora_int_id)
            return wrapped(SimpleNamespace(list_adapters=lambda: held), request)

        def run(weights, request=REQUEST):
            return rig.run(TEXT, lora_request=request, context=weights)

        return SimpleNamespace(load=load, unload=held.clear, run=run)

    return engine


def test_requests_never_ask_the_hub_and_share_blocks_with_the_same_files_in_a_folder(hub, engine, tmp_path):
    weights, first = hub.publish(1), engine()
    assert first.load() == weights and hub.calls
    hub.calls.clear()
    assert [first.run(weights) for _ in range(3)] == [0, 192, 192]
    folder = shutil.copytree(hub.folder, tmp_path / "copy")
    assert engine().run(weights, LoRARequest("copy", 2, str(folder))) == 192
    assert hub.calls == []


def test_a_hit_before_vllm_has_loaded_the_adapter_makes_its_one_fetch(hub, engine):
    weights, first, second = hub.publish(1), engine(), engine()
    first.run(first.load())
    hub.calls.clear()
    assert second.run(weights) == 192 and hub.calls
    hub.calls.clear()
    hub.publish(2)
    assert second.run(weights) == 192
    assert second.load() == weights  # the revision whose KV was loaded
    assert hub.calls == []
    assert second.load() != weights


@pytest.mark.parametrize("case", ["new engine", "unloaded", "in place"])
def test_the_downloaded_revision_does_not_hit_if_vllm_is_about_to_load_a_newer_one(hub, engine, case):
    old, running = hub.publish(1), engine()
    assert [running.run(running.load()), running.run(old)] == [0, 192]
    new, request = hub.publish(2), LoRARequest("sql", 1, "team/adapter", load_inplace=case == "in place")
    if case == "new engine":
        running = engine()
    elif case == "unloaded":
        running.unload()
    assert running.run(new, request) == 0
    assert running.load(request) == new


def test_a_revision_that_another_process_downloads_is_not_taken_for_the_loaded_one(hub, engine):
    old, first = hub.publish(1), engine()
    first.load()
    new, second = hub.publish(2), engine()
    assert [second.run(second.load()), first.run(old), second.run(new)] == [0, 0, 192]


@pytest.mark.parametrize("path", ["team/absent", "no/such/folder"])
def test_an_adapter_that_was_never_downloaded_is_not_cached(hub, engine, path):
    running = engine()
    assert [running.run("weights", LoRARequest("a", 1, path)) for _ in range(2)] == [0, 0]
    assert hub.calls == []
