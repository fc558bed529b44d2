"""Whatever changes a request's KV changes its keys, and nothing else does."""

import hashlib
import shutil
from types import SimpleNamespace

import pytest
import torch
from vllm.config import LoadConfig, LoRAConfig, MultiModalConfig, ParallelConfig, SpeculativeConfig
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

import kvconnector as kvc
from tests.plugins.vllm import models
from tests.plugins.vllm.interface.kinds import EVERY_WINDOW
from tests.plugins.vllm.interface.rig import OURS, model_config, prompt

TEXT = prompt(200)


def test_salt_separates_requests(start):
    rig = start()
    salts = [None, "x", "y", "x", "\N{SNOWMAN}\0'", None]
    assert [rig.run(TEXT, cache_salt=salt) for salt in salts] == [0, 0, 0, 192, 0, 192]


def test_plain_request_shows_the_store_its_real_tokens(start, faults):
    seen = []
    faults.before["save"] = lambda request: seen.append(request.token_ids)
    start().run(TEXT)
    assert seen == [tuple(TEXT[:192])]


def test_model_is_known_by_its_weights_and_options_not_its_folder(start, llama, tmp_path):
    start().run(TEXT)
    assert start(model=shutil.copytree(llama, tmp_path / "copy")).run(TEXT) == 192
    assert start(model=model_config(llama, max_model_len=400, served_model_name="other")).run(TEXT) == 192
    assert start(model=models.checkpoint(tmp_path / "copy", seed=1)).run(TEXT) == 0
    assert start(model=model_config(llama, dtype="bfloat16")).run(TEXT) == 0
    assert start(model=model_config(llama, hf_overrides={"rms_norm_eps": 0.1})).run(TEXT) == 0


def test_dummy_weights_need_a_version_and_never_meet_the_real_ones(start, monkeypatch):
    with pytest.raises(kvc.ConfigError, match="KVC_WEIGHTS_VERSION"):
        start(load_config=LoadConfig(load_format="dummy"))
    monkeypatch.setenv("KVC_WEIGHTS_VERSION", "1")
    start().run(TEXT)
    assert [start(load_config=LoadConfig(load_format="dummy")).run(TEXT) for _ in range(2)] == [0, 192]


def test_extra_config_holds_settings(start):
    def with_settings(**settings):
        return start(transfer=OURS | {"kv_connector_extra_config": settings})

    assert [with_settings(namespace=name).run(TEXT) for name in "aba"] == [0, 0, 192]
    with pytest.raises(kvc.ConfigError, match="nearest is namespace"):
        with_settings(namspace="a")


def media(*items):
    """Arguments for a request with items of (offset, length, content, identifier)."""
    features, content = [], {}
    for offset, length, what, *identifier in items:
        name = identifier[0] if identifier else hashlib.sha256(what.encode()).hexdigest()
        features.append(MultiModalFeatureSpec(None, "image", name, PlaceholderRange(offset, length)))
        content.update({at: (content.get(at), what) for at in range(offset, offset + length)})
    return {"mm_features": features, "content": content}


def with_media(start, *arguments, **options):
    rig = start(*arguments, **options)
    rig.scheduler._try_schedule_encoder_inputs = lambda request, done, new, budget, **_: ([], new, budget, [], [])
    return rig


@pytest.mark.parametrize("kind", ["full", "sliding"])
def test_media_count_from_the_block_where_they_begin(start, kind):
    rig = with_media(start, kind, cache=EVERY_WINDOW)
    hits = [rig.run(TEXT, **media((70, 50, what))) for what in ("cat", "dog", "cat")]
    assert hits == [0, 64, 192]


@pytest.mark.parametrize("kind", ["full", "sliding"])
def test_hit_never_ends_inside_a_media_item(start, kind):
    rig = with_media(start, kind)
    assert [rig.run(TEXT, **media((60, 100, "cat"), (150, 45, "sound"))) for _ in range(2)] == [0, 48]


def test_short_load_is_cut_back_to_before_a_media_item(start, faults):
    rig = with_media(start)
    rig.run(TEXT, **media((70, 50, "cat")))
    faults.lose(6)
    assert rig.run(TEXT, **media((70, 50, "cat"))) == 64


def test_media_named_by_a_client_or_a_counter_end_the_prefix(start):
    rig = with_media(start)
    assert [rig.run(TEXT, **media((70, 50, what, "image-1"))) for what in ("cat", "dog")] == [0, 64]

    def without_hashing(config):
        config.model_config.multimodal_config = MultiModalConfig(mm_processor_cache_gb=0)
        vars(config.model_config)["supports_multimodal_inputs"] = False

    rig = with_media(start, adjust=without_hashing)
    assert [rig.run(TEXT, **media((70, 50, what, "a" * 64))) for what in ("cat", "dog")] == [0, 64]


def test_prompt_embeddings_are_known_by_their_values(start):
    rig, first = start(), torch.randn(100, 4)
    second = torch.cat([first[:50], torch.randn(50, 4)])
    hits = [rig.run(None, prompt_embeds=embeddings) for embeddings in (first, second, first.clone(), first.half())]
    assert hits == [0, 48, 96, 0]
    assert rig.run([0] * 100) == 0


def test_streaming_session_is_left_alone(start, faults):
    rig = start()
    name = rig.add(TEXT, resumable=True)
    rig.until(lambda: len(rig.generated[name]) == 2)
    assert not faults.calls


@pytest.fixture
def lora(start, monkeypatch):
    """Starts an engine whose worker keeps adapters as vLLM's does: by id, whatever happens to their files."""
    monkeypatch.setattr(WorkerLoRAManager, "_load_adapter", lambda _, request: models.describe(request.lora_path))

    def engine():
        rig, loaded = start(lora_config=LoRAConfig()), {}

        def load(request):
            loaded[request.lora_int_id] = WorkerLoRAManager._load_adapter(None, request)

        def run(name, number, folder):
            request = LoRARequest(name, number, str(folder))
            if number not in loaded:
                load(request)
            return rig.run(TEXT, lora_request=request, context=loaded[number])

        return SimpleNamespace(run=run, load=load, rig=rig)

    return engine


def test_adapter_is_known_by_its_content(lora, tmp_path):
    a, b, copy = (models.adapter(tmp_path / name, seed) for name, seed in (("a", 1), ("b", 2), ("copy", 1)))
    engine = lora()
    assert [engine.run("a", 1, a), engine.run("b", 2, b), engine.rig.run(TEXT)] == [0, 0, 0]
    assert lora().run("b", 7, copy) == 192


def test_adapter_replaced_on_disk_after_its_load_neither_loads_nor_saves(lora, tmp_path):
    folder, engine = models.adapter(tmp_path / "a", seed=1), lora()
    engine.load(LoRARequest("a", 1, folder))
    models.adapter(tmp_path / "a", seed=2)
    assert engine.run("a", 1, folder) == 0
    assert lora().run("a", 1, folder) == 0
    assert engine.run("a", 1, folder) == 0


def test_adapter_reloaded_in_place_is_cached_again_after_a_reset(lora, tmp_path):
    folder, engine = models.adapter(tmp_path / "a", seed=1), lora()
    engine.run("a", 1, folder)
    engine.load(LoRARequest("a", 1, models.adapter(tmp_path / "a", seed=2)))
    assert [engine.run("a", 1, folder) for _ in range(2)] == [0, 0]
    assert engine.rig.core.reset_prefix_cache(reset_connector=True)
    assert [engine.run("a", 1, folder) for _ in range(2)] == [0, 192]


def test_adapter_that_cannot_be_read_is_not_cached(start, tmp_path, faults):
    rig = start(lora_config=LoRAConfig())
    assert rig.run(TEXT, lora_request=LoRARequest("a", 1, str(tmp_path / "missing"))) == 0
    assert not faults.calls


@pytest.fixture
def eagle(start, llama_config, tmp_path):
    """Starts an engine whose last layer is a draft's, with KV that depends on the next token."""

    def engine(seed=5, **options):
        speculation = SpeculativeConfig(
            method="eagle",
            model=models.checkpoint(tmp_path / f"draft-{seed}", seed=seed),
            num_speculative_tokens=2,
            target_model_config=llama_config,
            target_parallel_config=ParallelConfig(),
        )
        return with_media(start, speculative_config=speculation, **options)

    return engine


def test_draft_block_is_a_hit_only_with_the_same_next_token_and_draft(start, eagle):
    eagle(chunk=48).run(TEXT)
    rig = eagle()
    assert rig.run(TEXT) == 192
    assert rig.run(TEXT[:96] + prompt(40, seed=1)) == 80
    assert rig.run([7, *TEXT[1:]]) == 0
    assert [rig.run(TEXT, **media((96, 20, what))) for what in ("cat", "dog")] == [80, 80]
    assert [eagle(seed=6).run(TEXT), start().run(TEXT)] == [0, 0]
