"""Runs `python -m sglang.launch_server` on the CPU, and talks to it as a client and a trainer would."""

import base64
import json
import os
import pickle
import random
import secrets
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import requests

from tests.plugins.sglang.harness import OURS
from tests.plugins.sglang.tiny_models import VOCABULARY
from tests.support import eventually

PAGE = 64
STORED = 5 * PAGE  # the whole pages of a `prompt`
ADMIN_KEY = secrets.token_hex()  # SGLang serves the routes for updates and adapters only with one
READY = "ready to roll"
# The flags of docs/sglang.md.
EXTRA_CONFIG = json.dumps(OURS | {"hicache_storage_pass_prefix_keys": True})
DOCUMENTED = [
    *("--page-size", PAGE, "--enable-hierarchical-cache", "--hicache-storage-backend", "dynamic"),
    *("--hicache-storage-backend-extra-config", EXTRA_CONFIG),
]
FOR_TESTS = [
    *("--device", "cpu", "--attention-backend", "torch_native", "--lora-backend", "torch_native"),
    *("--max-total-tokens", 4096, "--grammar-backend", "none", "--skip-server-warmup", "--skip-tokenizer-init"),
    *("--admin-api-key", ADMIN_KEY),
    *("--hicache-storage-prefetch-policy", "wait_complete"),  # so that a busy machine cannot shorten a hit
]


def prompt(name):
    return random.Random(name).choices(range(VOCABULARY), k=STORED + 20)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def serialized(tensors):
    return [base64.b64encode(pickle.dumps(tensors)).decode()]


class Answer(NamedTuple):
    from_device: int  # how many of the prompt's tokens came from there
    from_storage: int
    output: list  # each token with its log-probability


class Server:
    def __init__(self, port, log):
        self.url, self.log = f"http://127.0.0.1:{port}", log
        self.http = requests.Session()
        self.http.trust_env = False
        self.http.headers["Authorization"] = f"Bearer {ADMIN_KEY}"

    def call(self, route, method="POST", status=200, **body):
        response = self.http.request(method, f"{self.url}/{route}", json=body, timeout=200)
        assert response.status_code == status, f"{response.text}\n{self.log.read_text()[-2000:]}"
        return response

    def is_ready(self):
        """Without a warm-up, SGLang may say that it is ready before it listens."""
        with suppress(requests.ConnectionError):
            return self.lines(READY) and self.call("model_info", "GET")

    def flush(self):
        """Empty SGLang's own caches. It first waits for every save to end."""
        self.call("flush_cache?timeout=120")

    def ask(self, name, **request):
        sampling = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
        answer = self.call("generate", input_ids=prompt(name), sampling_params=sampling, return_logprob=True, **request)
        meta = answer.json()["meta_info"]
        sources = meta.get("cached_tokens_details") or {}
        return Answer(sources.get("device", 0), sources.get("storage", 0), meta["output_token_logprobs"])

    def ask_together(self, names):
        with ThreadPoolExecutor(len(names)) as pool:
            return list(pool.map(self.ask, names))

    def compute(self, name, **request):
        """Compute a prompt that must miss. Return the answer that a hit in storage must give from then on.

        That has the output of SGLang's own hit on the device. A cold run may round differently.
        """
        self.flush()
        cold, again = self.ask(name, **request), self.ask(name, **request)
        assert (cold[:2], again[:2]) == ((0, 0), (STORED, 0))
        self.flush()
        return Answer(0, STORED, again.output)

    def recall(self, name, **request):
        self.flush()
        return self.ask(name, **request)

    @contextmanager
    def update_session(self):
        self.call("begin_weight_update")
        yield
        self.call("end_weight_update")

    def send_tensors(self, tensors, **request):
        self.call("update_weights_from_tensor", serialized_named_tensors=serialized(list(tensors.items())), **request)

    def lines(self, text):
        return [line for line in self.log.read_text().splitlines() if text in line]


@contextmanager
def launch(log, model, *flags, **variables):
    """Start a server with the environment's settings and `variables`. It is killed at the end, as in a crash."""
    port, cores = free_port(), os.sched_getaffinity(0)
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", model, "--port", port]
    search_path = [Path(__file__).with_name("without_gpu"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "KVC_DRAM_SIZE": "256MB",
        "PYTHONPATH": os.pathsep.join(map(str, search_path)),
        "SGLANG_CPU_OMP_THREADS_BIND": f"{min(cores)}|{max(cores)}",  # without it, each rank needs a NUMA node
        "SGLANG_HOST_IP": "127.0.0.1",
        "TORCHDYNAMO_DISABLE": "1",  # with several ranks, the first request would compile for a minute
        **variables,
    }
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, [*command, *DOCUMENTED, *FOR_TESTS, *flags])),
            env=environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        server = Server(port, log)
        eventually(lambda: process.poll() is not None or server.is_ready(), 600)
        assert process.poll() is None, log.read_text()[-6000:]
        yield server
        assert "Traceback" not in log.read_text().partition(READY)[2]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
