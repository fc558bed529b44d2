"""What must differ for a page key to miss, and what happens when the weights change in a running server."""

import json
from types import SimpleNamespace

import pytest
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.runtime_context import get_context

from kvconnector_sglang import updates
from tests.engines.sglang.harness import OURS, save_model, serving, tokens

PROMPT = tokens(4)


def hits(model, **server):
    with serving(model, **server) as rank:
        return rank.prefetch(PROMPT)


def write(model, **server):
    with serving(model, **server) as rank:
        assert rank.backup(PROMPT) == 4


@pytest.mark.parametrize(
    ("writer", "reader"),
    [
        ({}, {"dtype": "float16"}),
        ({"dtype": "float8_e4m3fn"}, {"dtype": "float8_e5m2"}),
        ({}, {"layout": "page_first_direct"}),
        ({}, {"layout": "page_head"}),
        ({}, {"heads": 4, "dim": 4}),
        ({}, {"kv_cache_layout": "hnd"}),
        ({"ranks": 2}, {"ranks": 2, "rank": 1}),
        ({"ranks": 2}, {"ranks": 4}),
        ({"stages": 2}, {"stages": 2, "stage": 1}),
        ({}, {"options": {"quantization": "fp8"}}),
        ({}, {"options": {"json_model_override_args": json.dumps({"rope_theta": 5e5})}}),
        ({}, {"options": {"attention_backend": "triton"}}),
    ],
    ids=str,
)
def test_pages_of_the_same_size_and_another_meaning_miss(model, writer, reader):
    write(model, **writer)
    assert (hits(model, **reader), hits(model, **writer)) == (0, 4)


def test_other_weights_in_the_same_folder_miss(model):
    write(model)
    assert hits(save_model(model, seed=1)) == 0


@pytest.mark.parametrize("what", ["adapter", "draft", "scales"])
def test_other_content_under_the_same_path_misses(model, tmp_path, what):
    path = tmp_path / what
    options = {
        "adapter": {"lora_paths": [LoRARef(lora_name="name", lora_path=str(path))]},
        "draft": {"speculative_draft_model_path": str(path)},
        "scales": {"quantization_param_path": str(path / "model.safetensors")},
    }[what]
    save_model(path, seed=1)
    write(model, options=options)
    assert hits(model, options=options) == 4
    save_model(path, seed=2)
    assert hits(model, options=options) == 0


def test_every_mla_rank_reads_what_the_first_wrote_and_keeps_its_own_state(model):
    write(model, kind="mla", ranks=2, sides=["mamba"])
    assert hits(model, kind="mla", ranks=4, rank=3) == 4
    assert hits(model, kind="mla", ranks=2, rank=1, sides=["mamba"]) == 0
    write(model, kind="mla", ranks=2, rank=1, sides=["mamba"])
    assert [hits(model, kind="mla", ranks=2, rank=rank, sides=["mamba"]) for rank in (0, 1)] == [4, 4]


def test_a_hub_id_is_found_in_the_download_dir(model, tmp_path):
    repository, commit = tmp_path / "hub" / "models--someone--tiny", "a" * 40
    for folder in ("refs", "snapshots"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    save_model(repository / "snapshots" / commit)
    write(model)
    assert hits("someone/tiny", options={"download_dir": str(tmp_path / "hub")}) == 4


def test_dummy_weights_need_a_version_and_never_meet_the_real_ones(model, monkeypatch):
    dummy = {"load_format": "dummy"}
    with pytest.raises(ValueError, match="KVC_WEIGHTS_VERSION"):
        write(model, options=dummy)
    monkeypatch.setenv("KVC_WEIGHTS_VERSION", "1")
    write(model, options=dummy)
    assert (hits(model), hits(model, options=dummy)) == (0, 4)


def test_the_copying_interface_is_refused_by_name(model):
    with pytest.raises(ValueError, match='"interface_v1": 1'):
        write(model, extra={**OURS, "interface_v1": 0})


@pytest.fixture
def update(monkeypatch):
    """Ends a weight update with the calls that SGLang's scheduler makes. A `path` makes it one from disk."""
    method = "record_weight_version_after_update"
    monkeypatch.setattr(SchedulerWeightUpdaterManager, method, getattr(SchedulerWeightUpdaterManager, method))
    updates._updates.cache_clear()

    def rename(new_version):
        if new_version is not None:
            get_context().override("scheduler.weight_version", weight_version=new_version)

    def update(version=None, path=None):
        if path:
            get_context().override("model_runner.update_model_fields", model_path=path, load_format="auto")
        updater = SimpleNamespace(scheduler=SimpleNamespace(record_weight_version_change=rename))
        getattr(SchedulerWeightUpdaterManager, method)(updater, version)

    yield update
    updates._updates.cache_clear()


def flush(rank):
    rank.controller.reset()
    rank.controller.mem_pool_host.clear()


@pytest.mark.parametrize("sides", [[], ["swa"]])
def test_after_an_update_from_disk_the_store_rests_until_the_flush_then_follows_the_files(model, update, sides):
    with serving(model, sides=sides) as rank:
        assert rank.backup(PROMPT) == 4
        update(path=save_model(model, seed=1))
        assert (rank.prefetch(PROMPT), rank.backup(tokens(4, 1))) == (0, 0)
        flush(rank)
        assert (rank.prefetch(PROMPT), rank.prefetch(tokens(4, 1)), rank.backup(tokens(2))) == (0, 0, 2)
    with serving(model, sides=sides) as restarted:
        assert restarted.prefetch(PROMPT) == 2


def test_a_named_update_in_memory_starts_afresh_in_a_named_run(model, update, monkeypatch):
    monkeypatch.setenv("KVC_WEIGHTS_VERSION", "run 7")
    with serving(model) as rank:
        for step, pages in (("1", 4), ("2", 3)):
            assert (rank.backup(tokens(pages)), rank.prefetch(PROMPT)) == (pages, pages)
            update(step)
            flush(rank)
            assert rank.prefetch(PROMPT) == 0


@pytest.mark.parametrize(("version", "run"), [(None, "run 7"), ("1", "")])
def test_an_update_in_memory_that_cannot_be_named_turns_the_store_off(model, update, monkeypatch, caplog, version, run):
    monkeypatch.setenv("KVC_WEIGHTS_VERSION", run)
    with serving(model) as rank:
        assert rank.backup(PROMPT) == 4
        update(version)
        flush(rank)
        assert (rank.prefetch(PROMPT), rank.backup(PROMPT)) == (0, 0)
    assert "give each update a weight_version" in caplog.text


def test_a_flush_without_an_update_empties_the_pool_and_keeps_the_store(model):
    with serving(model) as rank:
        rank.backup(PROMPT)
        free = rank.hosts["kv"].available_size()
        rank.hosts["kv"].alloc(rank.page)
        flush(rank)
        assert (rank.hosts["kv"].available_size(), rank.prefetch(PROMPT)) == (free, 4)
