"""A release writes a store in its own process, with its default settings, and today's code loads every block."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.release import blocks
from tests.testing.entry_points import register


@pytest.fixture
def model(tmp_path):
    """A checkpoint with a tensor so large that its sampled digest and its full one differ."""
    (folder := tmp_path / "model").mkdir()
    save_file({"weight": np.random.default_rng(0).random((64, 64))}, folder / "model.safetensors")
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return folder


def write(release, model, *plugins):
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [release.site, *plugins]))}
    command = [sys.executable, blocks.__file__, model]
    done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True)
    assert Path(done.stdout.strip()).is_relative_to(release.site), "the writer did not import the release"


def check_every_block(model, tier, **settings):
    with blocks.connect(model, **settings) as connector:
        for name, prefix in blocks.PROMPTS.items():
            blocks.memory[:] = 0
            assert connector.lookup(prefix) == blocks.BLOCKS, name
            assert connector.load(prefix, range(blocks.BLOCKS)).by_tier == {tier: blocks.BLOCKS}, name
            assert np.array_equal(blocks.memory, blocks.kv(name)), name


def test_its_blocks_load_from_dram(release, model):
    write(release, model)
    check_every_block(model, "dram")


def test_its_blocks_load_from_the_disk_once_dram_is_lost(release, model, store):
    write(release, model)
    check_every_block(model, "disk", dram_dir=store["dram"] / "after a reboot")


def test_its_blocks_load_from_a_key_value_store(release, model, tmp_path, monkeypatch):
    (objects := tmp_path / "objects").mkdir()
    (plugin := tmp_path / "plugin").mkdir()
    register(plugin, {"folder": "blocks:FolderBackend"})
    monkeypatch.setenv("OBJECTS_FOLDER", str(objects))
    monkeypatch.setenv("KVC_BACKEND", "folder")
    monkeypatch.syspath_prepend(plugin)
    monkeypatch.setitem(sys.modules, "blocks", blocks)
    write(release, model, plugin)
    check_every_block(model, "folder")
