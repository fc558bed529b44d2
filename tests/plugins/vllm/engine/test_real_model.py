"""DistilGPT2, by its Hub id: another process hits on every backend, and answers as an engine without a cache does."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.local import files as files_in
from tests.monitoring import VLLM, free_port, prometheus
from tests.plugins.files import server as files
from tests.plugins.s3 import server as s3
from tests.plugins.valkey import server as valkey
from tests.plugins.vllm.engine.process import OURS, PATIENCE, Engine, assert_same, cached
from tests.support import ROOT, eventually

MODEL = "distilbert/distilgpt2"
TEXT = " ".join(f"Locker {number} holds {3 * number + 1} coins." for number in range(40)) + " Locker 7 holds"


@pytest.fixture(scope="module")
def expected():
    with Engine(MODEL, kv_transfer_config=None) as engine:
        return engine.generate([TEXT])


@pytest.mark.parametrize("backend", ["mooncake", "attentionstore"])
def test_second_process_hits_and_gives_the_same_answer(expected, backend, request, monkeypatch):
    if backend == "mooncake":
        request.getfixturevalue("cluster")
    monkeypatch.setenv("KVC_BACKEND", backend)
    monkeypatch.setenv("AS_DRIVER", "embedded")
    for hit in (0, 256):
        with Engine(MODEL) as engine:
            answers = engine.generate([TEXT])
            assert engine.metric("tokens_loaded_total", tier=backend) == hit
        assert cached(answers) == [hit]
        assert_same(answers, expected)


@pytest.mark.parametrize("shared", ["files", "s3", "valkey"])
def test_engine_with_its_own_local_folders_answers_from_what_another_computed(
    expected, shared, store, monkeypatch, tmp_path
):
    def on_machine(name):
        for tier in store:
            monkeypatch.setenv(f"KVC_{tier.upper()}_DIR", str(store[tier] / name))
        return Engine(MODEL)

    with {"files": files, "s3": s3, "valkey": valkey}[shared].running(tmp_path) as running:
        for name, value in (running.environment | {"KVC_BACKEND": f"local,{shared}"}).items():
            monkeypatch.setenv(name, value)
        with on_machine("first") as first:
            assert cached(first.generate([TEXT])) == [0]
            eventually(lambda: first.saved_tokens(shared) >= 256)
            with on_machine("second") as second:
                answers = second.generate([TEXT])
                assert second.metric("tokens_loaded_total", tier=shared) == 256
    assert cached(answers) == [256]
    assert_same(answers, expected)


@contextmanager
def server(port):
    command = [Path(sys.executable).with_name("vllm"), "serve", MODEL, "--kv-transfer-config", json.dumps(OURS)]
    command += f"--host 127.0.0.1 --port {port} --dtype float32 --enforce-eager --max-model-len 512".split()
    command += ["--kv-cache-memory-bytes", str(64 << 20), "--gpu-memory-utilization", "0.05"]
    environment = os.environ | {"VLLM_SERVER_DEV_MODE": "1"}  # for /pause
    process = subprocess.Popen([*command, "--enable-prompt-tokens-details"], env=environment, start_new_session=True)

    def is_up():
        assert process.poll() is None, "vllm serve ended"
        with suppress(httpx.TransportError):
            return client.get("/health").is_success

    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE, trust_env=False) as client:
            eventually(is_up, PATIENCE)
            yield client
        process.terminate()
        process.wait(PATIENCE)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def check_monitoring(client, scraper, store):
    """Make the server evict, hit and meet damage, and then run the dashboard and the alerts on its metrics."""

    def complete(first_token):
        client.post("/reset_prefix_cache").raise_for_status()
        client.post("/v1/completions", json={"prompt": [first_token] * 260, "max_tokens": 1}).raise_for_status()

    def value(name):
        return sum(number for _, number in scraper.query(f"{VLLM}_{name}"))

    def load_fails():
        """A copy that reaches the shared tier meanwhile can rescue the load."""
        (arena,) = files_in(store["dram"], "arena")
        with arena.open("r+b") as file:
            file.write(bytes(arena.stat().st_size))
        for pack in Path(os.environ["KVC_FILES_DIR"]).glob("files-*/kvp*/*/*/*"):
            pack.unlink(missing_ok=True)
        complete(3)
        return re.search(r'kvconnector_cut_short_total{.*operation="load"', client.get("/metrics").text)

    for token in (1, 2, 3, 3):
        complete(token)
    eventually(load_fails)
    scraper.check_all_queries(VLLM)
    eventually(lambda: value('evicted_age_seconds_count{tier="dram"}') and value("prefill_saved_seconds_total"))
    assert scraper.by_tier(f"{VLLM}_tokens_saved_total")["dram"] >= 3 * 256
    used, capacity = (scraper.by_tier(f"{VLLM}_{name}_bytes") for name in ("used", "capacity"))
    assert used.keys() == {"dram", "files"} and 0 < used["dram"] <= capacity["dram"] == 32 << 20


def test_vllm_serve_hits_what_another_process_left_in_the_embedded_store(expected, capfd, store, tmp_path, monkeypatch):
    monkeypatch.setenv("KVC_DRAM_SIZE", "32MiB")
    monkeypatch.setenv("KVC_DISK_SIZE", "0")
    with Engine(MODEL) as engine:
        assert_same(engine.generate([TEXT]), expected)
    capfd.readouterr()
    monkeypatch.setenv("KVC_BACKEND", "local,files")
    monkeypatch.setenv("KVC_FILES_DIR", str(tmp_path / "shared"))
    with prometheus(tmp_path, [port := free_port()]) as scraper, server(port) as client:
        body = {"prompt": TEXT, "max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": 0}
        reply = client.post("/v1/completions", json=body | {"return_token_ids": True}).raise_for_status().json()
        families = text_string_to_metric_families(client.get("/metrics").text)

        def hit_after_a_pause(**calls):
            for path, given in {"pause": None, **calls, "resume": None}.items():
                client.post(f"/{path}", json=given).raise_for_status()
            return client.post("/v1/completions", json=body).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert hit_after_a_pause() == 256
        assert hit_after_a_pause(update_weight_version={"new_version": "1"}) == 0
        assert hit_after_a_pause() == 256
        assert hit_after_a_pause(collective_rpc={"method": "get_model_inspection"}) == 256
        assert hit_after_a_pause(collective_rpc={"method": "check_health"}) == 0
        check_monitoring(client, scraper, store)
    (line,) = [line for line in "".join(capfd.readouterr()).splitlines() if "storing KV" in line]
    assert re.search(r"INFO [-\d]+ [:\d]+ \[\S+\] kvconnector: storing KV in local .dram .* identity \w{12}$", line)
    (choice,) = reply["choices"]
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 256
    assert choice["token_ids"] == expected[0].tokens
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected[0].logprobs, abs=1e-3)
    samples = {sample.name: sample for family in families for sample in family.samples}
    for name in ("asked", "matched", "loaded"):
        assert samples[f"vllm:kvconnector_tokens_{name}_total"].value == 256
    assert samples["vllm:kvconnector_bytes_total"].value == 256 * 6 * 12 * 2 * 64 * 4
    assert samples["vllm:kvconnector_breaker_open"].value == 0


def test_example_hands_a_prompt_from_prefill_to_decode_over_mooncake():
    example = [sys.executable, ROOT / "examples/prefill_decode.py", "--model", MODEL]
    printed = subprocess.run(example, stdout=subprocess.PIPE, text=True, timeout=PATIENCE, check=True).stdout
    assert "decode loaded 256 of" in printed
    assert "the same token as prefill: True" in printed
