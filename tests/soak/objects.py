"""A key-value backend with a file for each object. Unlike a server, it can run in lockstep."""

import os
import secrets
import time

from kvconnector.backend import Status
from kvconnector.keyvalue import KeyValueBackend

HUNG = "hung"  # while a file of this name lies beside the folder, no call is answered


def folder_beside(dram_dir):
    return dram_dir.parents[1] / "objects"


class ObjectFiles(KeyValueBackend):
    """Each batch takes one round trip, in which a turn can end and a thread can stall."""

    def __init__(self, settings):
        super().__init__(settings)
        self._folder = folder_beside(settings.dram_dir)
        self._folder.mkdir(exist_ok=True)

    def exists(self, names, seconds):
        self._round_trip()
        return [os.path.exists(f"{self._folder}/{name}") for name in names]

    def get(self, names, buffers, seconds):
        self._round_trip()
        for name, buffer in zip(names, buffers, strict=True):
            try:
                with open(f"{self._folder}/{name}", "rb", buffering=0) as file:
                    whole = file.readinto(buffer) == len(buffer) and not file.read(1)
            except FileNotFoundError:
                yield Status.MISS
            else:
                yield Status.OK if whole else Status.CORRUPT

    def put(self, names, buffers, seconds):
        self._round_trip()
        draft = self._folder.with_name(f"draft-{secrets.token_hex(8)}")
        for name, buffer in zip(names, buffers, strict=True):
            draft.write_bytes(buffer)
            os.replace(draft, f"{self._folder}/{name}")
            yield Status.OK

    def delete(self, names, seconds):
        for name in names:
            (self._folder / name).unlink(missing_ok=True)

    def _round_trip(self):
        time.sleep(0.02)
        while self._folder.with_name(HUNG).exists():
            time.sleep(0.1)
        with open(os.devnull, "rb") as file:
            os.preadv(file.fileno(), [bytearray(1)], 0)
