"""The keys of both interfaces are part of the stored format."""

import json
import shutil
import sys
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from kvconnector_fastdeploy.keys import KeyStore
from kvconnector_fastdeploy.shapes import BlockShape
from kvconnector_fastdeploy.tokens import TokenStore
from tests.format.golden import MODEL_FOLDER, saving_golden_keys
from tests.plugins.fastdeploy.engine import BLOCK, options, tokens


@pytest.fixture(autouse=True)
def any_sizes(monkeypatch):
    """The golden blocks are of made-up sizes, which are not those of the golden model."""
    monkeypatch.setattr(BlockShape, "of", Mock())


@pytest.mark.parametrize("case", ["keys", "keys with scales and a draft"])
def test_key_store_saves_under_the_golden_keys(case, tmp_path):
    folder, changes, sizes = shutil.copytree(MODEL_FOLDER, tmp_path / "copy"), {}, {"": 64}
    if case != "keys":
        (folder / "kv_cache_scale.json").write_text("{}")
        draft = {"method": "mtp", "model": str(MODEL_FOLDER), "num_extra_cache_layer": 1}
        changes, sizes["_scale"] = {"cache_dtype": "block_wise_fp8", "speculative_config": json.dumps(draft)}, 8
    sys.argv[1:] = options(folder, max_model_len=2 * BLOCK, **changes)
    buffers, slots = {suffix: np.zeros((2, 2, size), np.uint8) for suffix, size in sizes.items()}, {}
    with saving_golden_keys("fastdeploy", case), closing(KeyStore(tp_rank=1)) as store:
        for suffix, buffer in buffers.items():
            store.register_buffer(buffer.ctypes.data, buffer.nbytes)
            for kind, half in zip(("key", "value"), buffer, strict=True):
                slots |= {f"prefix_{block:064x}_1_{kind}{suffix}": slot for block, slot in enumerate(half)}
        store.batch_set(list(slots), [slot.ctypes.data for slot in slots.values()], list(map(len, slots.values())))


@pytest.mark.parametrize("case", ["tokens", "tokens of a version"])
def test_token_store_saves_under_the_golden_keys(case, tmp_path):
    folder = shutil.copytree(MODEL_FOLDER, tmp_path / "copy")
    if case != "tokens":
        (folder / "version.yaml").write_text("step: 7\n")
    sys.argv[1:] = options(folder)
    memory = np.zeros((2, 2, 64), np.uint8)
    k, v = ([SimpleNamespace(data_ptr=lambda half=half: half.ctypes.data)] for half in memory)
    given = {"shard_id": 1, "shard_num": 2, "block_token_size": BLOCK, "bytes_per_shard_layer_per_block": 64}
    with saving_golden_keys("fastdeploy", case), closing(TokenStore(namespace="model", **given)) as store:
        store.write("task", k, v, tokens(2), [0, 1], 0, 120.0)
