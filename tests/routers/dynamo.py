"""Dynamo's real indexer. It listens on all interfaces, so it runs in a network namespace and reads Unix sockets."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager

from tests.support import ROOT, eventually

PYTHON = ROOT / ".venv-dynamo/bin/python"
# Starts the indexer, and passes it each line of its input as a request.
_RELAY = """
import http.client, json, subprocess, sys
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
subprocess.Popen([sys.executable, "-m", "dynamo.indexer", *sys.argv[1:]], stdin=subprocess.DEVNULL, stdout=sys.stderr)
for route, body in map(json.loads, sys.stdin):
    try:
        link = http.client.HTTPConnection("127.0.0.1", 8090, timeout=60)
        link.request("POST" if body else "GET", route, body and json.dumps(body), {"Content-Type": "application/json"})
        print(link.getresponse().read().decode().strip(), flush=True)
    except ConnectionRefusedError:
        print("null", flush=True)
"""


class Indexer:
    def __init__(self, process):
        self._process = process

    def ask(self, route, **body):
        print(json.dumps([route, body or None]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def claims(self, worker, tokens, **fields):
        """How many leading tokens it takes `worker` to have: on the GPU, with DRAM as well, and with the disk too."""
        answer = self.ask("/query", token_ids=tokens, model_name="default", **fields)
        found = answer["instances"].get(str(worker), {})
        return tuple(found.get(tier, 0) for tier in ("gpu", "cpu", "disk"))

    def register_again(self, worker):
        """What Dynamo asks for after a worker's restart, whose events it ignores otherwise."""
        (known,) = (each for each in self.ask("/workers") if each["instance_id"] == worker)
        name = {"instance_id": worker, "model_name": "default"}
        self.ask("/unregister", **name)
        self.ask("/register", **name, endpoint=known["endpoints"]["0"], block_size=known["block_size"])


@contextmanager
def indexer(log, block_size, endpoints):
    """The workers are numbered from 0, in the order of their `endpoints`."""
    assert PYTHON.exists(), "Dynamo is not installed: run `make .venv-dynamo/test.done`"
    workers = ",".join(f"{number}={endpoint}" for number, endpoint in enumerate(endpoints))
    command = ["unshare", "--user", "--map-root-user", "--net", PYTHON, "-c", _RELAY]
    command += [f"--block-size={block_size}", f"--workers={workers}", "--threads=1"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with log.open("w") as output, subprocess.Popen(command, stderr=output, **pipes) as process:
        try:
            eventually(lambda: Indexer(process).ask("/workers"))
            yield Indexer(process)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
