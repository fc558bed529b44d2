"""The record of how v1/stores.zip and v1/objects.json were written, as `python -m tests.format.write_v1`.

Never run it again for format 1. The files stand for the stores that users have: if a test of them fails, mend the code.
"""

import gc
import json
import os
import shutil
import tempfile

from tests.format.cases import STORES, cases, key_value_store
from tests.format.golden import V1


def save_all(**settings):
    for case in cases():
        with case.connect(timeout=120, **settings) as connector:
            assert case.save(connector) == len(case.prefix.keys)


def main():
    if (V1 / "stores.zip").exists():
        raise SystemExit("the stores of format 1 have been written, and are kept for good")
    os.environ["AS_DRIVER"] = "embedded"
    with tempfile.TemporaryDirectory() as folder:
        for name, alone in STORES.items():
            # These sizes leave no room for the warm-up's block.
            sizes = {"dram_size": "256k", "disk_size": "768k"}
            save_all(dram_dir=f"{folder}/{name}", disk_dir=f"{folder}/{name}", **sizes | alone)
        gc.collect()  # the last connection to close folds SQLite's log into the index
        shutil.make_archive(V1 / "stores", "zip", folder)
    with key_value_store(values := {}):
        save_all()
    (V1 / "objects.json").write_text(json.dumps({name: values[name].hex() for name in values}, indent=1) + "\n")


if __name__ == "__main__":
    main()
