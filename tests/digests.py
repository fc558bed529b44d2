"""Makes a test's small checkpoints take the path of large ones, and lets it hold their digest back."""

import threading

from kvconnector.keys import identity
from kvconnector.keys.weights import file_digests, weight_digest


class Reads:
    """Lists the files that are read whole. While `released` is clear, each read waits for it."""

    def __init__(self, monkeypatch):
        self.paths, self.reached, self.released = [], threading.Event(), threading.Event()
        self.released.set()
        self._monkeypatch, run = monkeypatch, file_digests.Task.run

        def note_and_run(task):
            self.paths.append(task.file.path)
            self.reached.set()
            assert self.released.wait(240)
            return run(task)

        monkeypatch.setattr(weight_digest, "SMALL_BYTES", 0)
        monkeypatch.setattr(identity, "_LONGEST_WAIT", 240)
        monkeypatch.setattr(file_digests.Task, "run", note_and_run)

    def hold(self):
        """From now on a checkpoint is too large to wait for, and is not read until `released` is set."""
        self._monkeypatch.setattr(identity, "_AWAITED_BYTES", 0)
        self.reached.clear()
        self.released.clear()
