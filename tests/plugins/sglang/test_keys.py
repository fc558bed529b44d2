"""What must differ for a page key to miss, and what happens when the weights change in a running server."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.managers.scheduler_components import weight_updater
from sglang.srt.runtime_context import get_context

from kvconnector_sglang import updates
from tests.plugins.sglang.harness import OURS, save_model, serving, tokens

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
        ({}, {"options": {"context_length": 4096}}),
        ({}, {"options": {"is_embedding": True}}),
        ({}, {"options": {"enable_quant_communications": True}}),
        ({}, {"options": {"enable_precise_embedding_interpolation": True}}),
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


@pytest.mark.parametrize("option", ["decrypted_config_file", "kt_weight_path", "modelopt_checkpoint_restore_path"])
def test_a_model_that_comes_partly_from_elsewhere_needs_a_version(model, monkeypatch, option):
    with pytest.raises(ValueError, match=f"--{option.replace('_', '-')}.*KVC_WEIGHTS_VERSION"):
        write(model, options={option: "one"})
    monkeypatch.setenv("KVC_WEIGHTS_VERSION", "1")
    write(model, options={option: "one"})
    assert [hits(model, options={option: path}) for path in ("one", "other", None)] == [4, 0, 0]


def test_the_copying_interface_is_refused_by_name(model):
    with pytest.raises(ValueError, match='"interface_v1": 1'):
        write(model, extra={**OURS, "interface_v1": 0})


class Updater(weight_updater.SchedulerWeightUpdaterManager):
    """SGLang's own handling of updates, over a target and a draft that load nothing."""

    def __post_init__(self):
        self.scheduler = Mock(record_weight_version_change=self.rename)
        self.target, self.draft = Mock(), Mock()
        for loader in (self.target, self.draft):
            loader.load_rejection.return_value = loader.end_weight_update.return_value = None
            loader.update_weights_from_disk.return_value = loader.update_weights_from_tensor.return_value = (True, "")
        runners = [(role, Mock(weight_updater=getattr(self, role))) for role in ("target", "draft")]
        self.tp_worker = Mock(weight_update_runners=lambda: runners)

    @staticmethod
    def rename(new_version):
        if new_version is not None:
            get_context().override("scheduler.weight_version", weight_version=new_version)

    def from_disk(self, path):
        get_context().override("model_runner.update_model_fields", model_path=path, load_format="auto")
        return self.update_weights_from_disk(Mock(weight_version=None, flush_cache=False)).success

    @contextmanager
    def session(self):
        assert self.begin_weight_update(SimpleNamespace(selector="all")).success
        yield
        assert self.end_weight_update(None).success

    def bucket(self, version):
        request = Mock(weight_version=version, selector="all", load_format="flattened_bucket", flush_cache=False)
        return self.update_weights_from_tensor(request).success

    def in_memory(self, version):
        with self.session():
            assert self.bucket(version)


@pytest.fixture
def update(monkeypatch):
    patched = weight_updater.SchedulerWeightUpdaterManager
    for method in ("record_weight_version_after_update", "_observe_weight_load", "_weight_update_error"):
        monkeypatch.setattr(patched, method, getattr(patched, method))
    monkeypatch.setattr(weight_updater, "_import_static_state", weight_updater._import_static_state)
    monkeypatch.setattr(weight_updater, "control_request_barrier", lambda: None)
    monkeypatch.setattr(weight_updater, "control_request_all_gather_object", lambda error: [error])
    updates._updates.cache_clear()
    yield Updater(tp_worker=None, draft_worker=None, memory_saver_adapter=None, flush_cache=None, is_fully_idle=None)
    updates._updates.cache_clear()


def flush(rank):
    rank.controller.reset()
    rank.controller.mem_pool_host.clear()


@pytest.mark.parametrize("sides", [[], ["swa"]])
def test_after_an_update_from_disk_the_store_rests_until_the_flush_then_follows_the_files(model, update, sides):
    with serving(model, sides=sides) as rank:
        assert rank.backup(PROMPT) == 4
        assert update.from_disk(save_model(model, seed=1))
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
            update.in_memory(step)
            flush(rank)
            assert rank.prefetch(PROMPT) == 0


@pytest.mark.parametrize(("version", "run"), [(None, "run 7"), ("1", "")])
def test_an_update_in_memory_that_cannot_be_named_turns_the_store_off(model, update, monkeypatch, caplog, version, run):
    monkeypatch.setenv("KVC_WEIGHTS_VERSION", run)
    with serving(model) as rank:
        assert rank.backup(PROMPT) == 4
        update.in_memory(version)
        flush(rank)
        assert (rank.prefetch(PROMPT), rank.backup(PROMPT)) == (0, 0)
    assert "give each update a weight_version" in caplog.text


@pytest.mark.parametrize("what", ["config", "adapter", "draft"])
def test_an_update_from_disk_is_not_taken_for_a_restart_on_the_same_files(model, update, tmp_path, what):
    """SGLang keeps the configuration and the adapters that it has, and fills the draft from the new files."""
    other = save_model(tmp_path / "other", seed=2)
    options = {
        "adapter": {"lora_paths": [LoRARef(lora_name="name", lora_path=other)]},
        "draft": {"speculative_draft_model_path": other},
    }.get(what)
    with serving(model, options=options) as rank:
        if what == "config":
            Path(save_model(model, seed=1), "config.json").write_text(json.dumps({"rope_theta": 5e5}))
        elif what == "adapter":
            save_model(other, seed=3)
        assert update.from_disk(model)
        flush(rank)
        assert (rank.backup(PROMPT), rank.prefetch(PROMPT)) == (4, 4)
    assert hits(model, options=options) == 0


def test_an_update_that_fails_after_changing_the_target_turns_the_store_off_until_one_succeeds(model, update):
    with serving(model) as rank:
        assert rank.backup(PROMPT) == 4
        update.draft.update_weights_from_disk.return_value = (False, "")
        assert not update.from_disk(save_model(model, seed=1))
        flush(rank)
        assert (rank.prefetch(PROMPT), rank.backup(PROMPT)) == (0, 0)
        update.draft.update_weights_from_disk.return_value = (True, "")
        assert update.from_disk(model)
        flush(rank)
        assert (rank.prefetch(PROMPT), rank.backup(PROMPT)) == (0, 4)


@pytest.mark.parametrize("how", ["an earlier name", "straight into memory", "a failed bucket", "a failed transport"])
def test_weights_that_their_name_does_not_stand_for_miss_until_renamed(model, update, monkeypatch, how):
    monkeypatch.setenv("KVC_WEIGHTS_VERSION", "run 7")
    with serving(model) as rank:
        update.in_memory("1")
        flush(rank)
        assert rank.backup(PROMPT) == 4
        with update.session():
            if how == "an earlier name":
                assert update.bucket("1")
            elif how == "a failed bucket":
                assert update.bucket("2")
                update.target.update_weights_from_tensor.return_value = (False, "")
                assert not update.bucket("2")
            elif how == "a failed transport":
                assert update.bucket("2")
                handlers = {"rdma": Mock(side_effect=ConnectionError)}
                monkeypatch.setattr(weight_updater.current_platform, "get_weight_update_handlers", lambda: handlers)
                update.tp_cpu_group = None
                assert not update.plugin_weight_update(Mock(handler="rdma", selector="all")).success
        flush(rank)
        assert (rank.prefetch(PROMPT), rank.backup(PROMPT)) == (0, 0)
        update.rename("3")
        flush(rank)
        assert (rank.prefetch(PROMPT), rank.backup(PROMPT)) == (0, 4)


def test_a_name_that_was_replaced_by_another_cannot_be_given_to_later_weights(model, update, monkeypatch):
    monkeypatch.setenv("KVC_WEIGHTS_VERSION", "run 7")
    with serving(model) as rank:
        update.in_memory("1")
        flush(rank)
        assert rank.backup(PROMPT) == 4
        update.rename("2")
        update.in_memory("1")
        flush(rank)
        assert rank.prefetch(PROMPT) == 0


def test_nothing_is_stored_between_the_buckets_of_one_update(model, update, monkeypatch):
    monkeypatch.setenv("KVC_WEIGHTS_VERSION", "run 7")
    with serving(model) as rank:
        with update.session():
            for _ in range(2):
                assert update.bucket("1")
                flush(rank)
                assert rank.backup(PROMPT) == 0
        assert rank.backup(PROMPT) == 4


@pytest.mark.parametrize(("has_backup", "pages"), [(False, 0), (True, 4)])
def test_weights_whose_memory_was_released_are_known_only_with_a_backup(model, update, has_backup, pages):
    update.memory_saver_adapter, update.offload_tags = Mock(), {"weights"}
    update.stashed_model_static_state, update.tp_worker.model_runner.model = {"buffers": []}, torch.nn.Module()
    with serving(model, options={"enable_memory_saver": True, "enable_weights_cpu_backup": has_backup}) as rank:
        update.resume_memory_occupation(Mock(tags=["weights"]))
        flush(rank)
        assert rank.backup(PROMPT) == pages


def test_an_update_in_memory_needs_no_files(model, update, monkeypatch):
    monkeypatch.setenv("KVC_WEIGHTS_VERSION", "run 7")
    with serving(model) as rank:
        shutil.rmtree(model)
        update.in_memory("1")
        flush(rank)
        assert (rank.backup(PROMPT), rank.prefetch(PROMPT)) == (4, 4)


def test_a_flush_without_an_update_empties_the_pool_and_keeps_the_store(model):
    with serving(model) as rank:
        rank.backup(PROMPT)
        free = rank.hosts["kv"].available_size()
        rank.hosts["kv"].alloc(rank.page)
        flush(rank)
        assert (rank.hosts["kv"].available_size(), rank.prefetch(PROMPT)) == (free, 4)
