"""The record of how the archives in v2/ were written, as `python -m tests.format.write_v2`.

Never run it again for format 2. The files stand for the stores that users have: if a test of them fails, mend the code.
"""

import gc
import itertools
import os
import shutil
import tempfile
import zipfile
from pathlib import Path

import kvconnector as kvc
from tests.format.cases import FORMS, MODEL, STORES_V2, V2, in_folder, key_value_store, split_block, tokens
from tests.format.write_v1 import save_all
from tests.plugins.valkey.server import running


def write_values(name, values):
    with zipfile.ZipFile(V2 / name, "w", zipfile.ZIP_DEFLATED) as archive:
        for key, value in values.items():
            archive.writestr(key, value)


def main():
    if (V2 / "stores.zip").exists():
        raise SystemExit("the stores of format 2 have been written, and are kept for good")
    with tempfile.TemporaryDirectory() as folder:
        for name, form in itertools.product(STORES_V2, FORMS):
            # These sizes leave no room for the warm-up's block.
            save_all(**{"dram_size": "256k", "disk_size": "768k"} | in_folder(Path(folder), name, form))
        gc.collect()  # the last connection to close folds SQLite's log into the index
        shutil.make_archive(V2 / "stores", "zip", folder)
    with key_value_store(values := {}):
        save_all(**FORMS["sealed"])
    write_values("objects.zip", values)
    with tempfile.TemporaryDirectory() as folder, running(Path(folder)) as server:
        os.environ.update(server.environment)
        cache, _memory = split_block()
        with kvc.connect(MODEL, cache, backend="valkey") as connector:
            assert connector.save(tokens(1), [0]).blocks == 1
        write_values("valkey.zip", {name: server.client.get(name) for name in server.names()})


if __name__ == "__main__":
    main()
