"""Both stores behind the entry point, called from the stand-in's transfer processes."""

import fcntl
import os
import subprocess

import pytest

import kvconnector_mooncake
from tests.plugins.fastdeploy.engine import python, serving, tokens, transfer_process

SHAPES = ["mooncake", "attention_store"]
IMPORT = (
    "from fastdeploy.cache_manager.transfer_factory import *; print(MooncakeStore.__name__, AttentionStore.__name__)"
)


def finish(process):
    with process:
        output, errors = process.communicate(timeout=120)
    return process.returncode, output.strip(), errors


@pytest.fixture
def backend(request, monkeypatch):
    monkeypatch.setenv("KVC_BACKEND", request.param)
    if request.param != "mooncake":
        yield
        return
    with kvconnector_mooncake.throwaway_cluster("256MB") as cluster:
        for name, value in cluster.environment.items():
            monkeypatch.setenv(name, value)
        yield


@pytest.mark.parametrize(
    ("backend", "name", "dtype"),
    [
        ("local", "mooncake", "bfloat16"),
        ("local", "mooncake", "block_wise_fp8"),
        ("local", "attention_store", "bfloat16"),
        ("mooncake", "mooncake", "block_wise_fp8"),
        ("mooncake", "attention_store", "uint8"),
        ("attentionstore", "mooncake", "block_wise_fp8"),
        ("attentionstore", "attention_store", "bfloat16"),
    ],
    indirect=["backend"],
)
def test_a_restarted_engine_reads_back_each_ranks_blocks_while_it_writes_others(model, backend, name, dtype):
    with serving(model, name, cache_dtype=dtype) as engine:
        assert [engine.write(tokens(blocks)) for blocks in (5, 20, 20)] == [5, 15, 0]
    with serving(model, name, cache_dtype=dtype) as engine:
        assert [engine.read(tokens(25), start) for start in (0, 3, 18, 20)] == [20, 17, 2, 0]
        for last in range(8):
            read = {"verb": "read", "tokens": tokens(20, last), "start": 0}
            assert engine.run(read, {"verb": "write", "tokens": tokens(20, last + 1)}) == [20, 20]


def test_real_paddle_tensors_are_filled_and_share_blocks_with_bare_pointers(model):
    with serving(model, "attention_store", "--paddle", ranks=1) as paddle:
        assert paddle.write(tokens(9)) == 9
        with serving(model, "attention_store", ranks=1) as plain:
            assert (plain.read(tokens(9)), plain.write(tokens(12))) == (9, 3)
        assert paddle.read(tokens(14), 2) == 10


def test_fp8_scales_are_exact_after_a_prompt_was_extended(model):
    options = {"ranks": 1, "cache_dtype": "block_wise_fp8", "default_dtype": "float16"}
    with serving(model, "mooncake", "--paddle", **options) as engine:
        assert [engine.write(tokens(3)), engine.write(tokens(10))] == [3, 7]
    with serving(model, "mooncake", **options) as engine:
        assert [engine.read(tokens(10)), engine.read(tokens(10), 3)] == [10, 7]


@pytest.mark.parametrize("name", SHAPES)
def test_transfers_go_on_while_the_engine_holds_its_kv_lock(model, tmp_path, name):
    os.environ["KVC_LOCK_FILE"] = str(tmp_path / "lock")
    with open(tmp_path / "lock", "w") as lock, serving(model, name, ranks=1) as engine:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert (engine.write(tokens(4)), engine.read(tokens(4))) == (4, 4)


@pytest.mark.parametrize(("name", "replaced"), list(zip(SHAPES, ["MooncakeStore", "AttentionStore"], strict=True)))
def test_the_transfer_process_logs_that_the_plugin_took_effect(model, name, replaced):
    status, _, log = finish(transfer_process(model, name, stderr=subprocess.PIPE))
    assert status == 0
    assert f"kvconnector is serving as FastDeploy's {replaced} for rank 0 of 2, on the backend local" in log


@pytest.mark.parametrize("enabled", ["", "other", "kvconnector2"])
def test_nothing_is_replaced_unless_enabled(enabled):
    os.environ["FD_PLUGINS"] = enabled
    code = f"import kvconnector_fastdeploy; kvconnector_fastdeploy.register(); {IMPORT}"
    assert finish(python("-c", code))[:2] == (0, "MooncakeStore AttentionStore")


def late(change):
    """Import the stand-in's classes, change them, and only then run the entry point, twice."""
    code = f"""
import os, kvconnector_fastdeploy
enabled = os.environ.pop("FD_PLUGINS")
from fastdeploy.cache_manager import transfer_factory as factory
{change}
os.environ["FD_PLUGINS"] = "other, " + enabled
kvconnector_fastdeploy.register()
kvconnector_fastdeploy.register()
{IMPORT}
"""
    return finish(python("-c", code, stderr=subprocess.PIPE))


def test_classes_imported_before_the_entry_point_ran_are_replaced_too():
    assert late("")[:2] == (0, "KeyStore TokenStore")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("del factory.AttentionStore", "has no class AttentionStore"),
        ("del factory.MooncakeStore.register_buffer", "MooncakeStore has no method register_buffer"),
        ("factory.MooncakeStore.query = lambda self, k, v, timeout: 0", "MooncakeStore.query takes other arguments"),
        ("factory.MooncakeStore.batch_get = lambda self, keys, ptrs, sizes: 0", "(keys, ptrs, sizes)"),
        ("os.environ['ENABLE_V1_KVCACHE_MANAGER'] = '1'", "unset ENABLE_V1_KVCACHE_MANAGER"),
    ],
)
def test_a_fastdeploy_that_is_not_as_expected_is_refused(change, message):
    status, _, errors = late(change)
    assert status != 0
    assert message in errors


def test_an_unexpected_class_fails_the_import_that_would_have_used_it(tmp_path):
    (tmp_path / "transfer_factory.py").write_text("class MooncakeStore: ...")
    code = f"import fastdeploy.cache_manager as package; package.__path__[:] = [{str(tmp_path)!r}]; {IMPORT}"
    status, _, errors = finish(python("-c", code, stderr=subprocess.PIPE))
    assert status != 0
    assert "kvconnector does not support this FastDeploy" in errors


def test_the_replaced_package_still_finds_its_own_files():
    code = "import importlib.resources as r; print(r.files('fastdeploy.cache_manager.transfer_factory').is_dir())"
    assert finish(python("-c", code))[:2] == (0, "True")
