"""Runs a client in a second process, which loads one prompt, saves another, and exits when its input ends."""

import json
import os
import selectors
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from kvconnector.testing.client import PATIENCE, Client, Engine, prompt

TO_PEER, FROM_PEER = prompt(4, 1), prompt(5, 2)


@contextmanager
def running(settings: Mapping[str, str]) -> Iterator[list[int]]:
    """Yield how many blocks the second process loaded and saved. Afterwards, check that it exits cleanly."""
    # A pipe of its own, since a backend's libraries may print anything.
    answers, theirs = os.pipe()
    command = [sys.executable, "-c", f"from {__name__} import main; main()", json.dumps(dict(settings)), str(theirs)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with open(answers, "rb", buffering=0) as answer, selectors.DefaultSelector() as selector:
        try:
            process = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, pass_fds=[theirs])
        finally:
            os.close(theirs)
        with process:
            try:
                selector.register(answer, selectors.EVENT_READ)
                assert selector.select(2 * PATIENCE), "the second process gave no answer"
                counts = answer.read(2)
                assert counts, "the second process failed: see its captured output"
                yield list(counts)
                process.communicate(timeout=PATIENCE)
                assert process.returncode == 0, "the second process did not exit cleanly"
            finally:
                process.kill()


def main() -> None:
    client = Client(Engine(), **json.loads(sys.argv[1]))
    os.write(int(sys.argv[2]), bytes([client.load(TO_PEER).blocks, client.save(FROM_PEER).blocks]))
    sys.stdin.read()  # then it exits without `close`, as engines do
