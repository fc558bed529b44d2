"""What vLLM gets wrong itself is not stored for others, and an audit finds wrong KV that is stored all the same."""

import hashlib
from types import SimpleNamespace

import pytest
import torch
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

import kvconnector as kvc
from kvconnector_vllm.scheduler.provenance import Provenance
from kvconnector_vllm.worker import side as worker
from tests.plugins.vllm.interface.kinds import EVERY_WINDOW, full
from tests.plugins.vllm.interface.rig import OURS, prompt
from tests.plugins.vllm.interface.worker import Worker

TEXT = [*prompt(68), 0, 0, 0, 0, *prompt(128, seed=99)]  # vLLM hashes an embedded position as token 0
ROWS = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))


def embedded(positions, length):
    """vLLM's hash covers the embeddings, but not the positions at which they are used."""
    is_token = [at not in positions for at in range(length)]
    content = {at: "token" for at in range(length) if is_token[at]}
    return {"prompt_embeds": ROWS[:length], "prompt_is_token_ids": is_token, "content": content}


def image(length):
    """Nor does it cover the length of a media item within a block."""
    feature = MultiModalFeatureSpec(None, "image", hashlib.sha256(b"cat").hexdigest(), PlaceholderRange(66, length))
    return {"mm_features": [feature], "content": dict.fromkeys(range(66, 66 + length), "cat")}


@pytest.fixture
def caching(start):
    """An engine with vLLM's own prefix cache, whose model computes on wrong KV without complaint."""

    def engine(*arguments, **options):
        rig = start(*arguments, caching=True, **options)
        rig.scheduler._try_schedule_encoder_inputs = lambda request, done, new, budget, **_: ([], new, budget, [], [])
        rig.workers[0]._check = lambda *_: None
        return rig

    return engine


@pytest.fixture
def reader(start):
    def run(tokens, *arguments, **fields):
        rig = start(*arguments)
        rig.scheduler._try_schedule_encoder_inputs = lambda request, done, new, budget, **_: ([], new, budget, [], [])
        return rig.run(tokens, **fields)

    return run


@pytest.mark.parametrize("kind", ["full", "sliding"])
@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [(embedded(range(68, 72), 130), embedded(range(68, 70), 200), 64), (image(4), image(8), 64)],
    ids=["embeddings", "media"],
)
def test_a_wrong_hit_in_vllms_own_cache_is_not_saved(caching, reader, kind, together, first, second, shared):
    rig = caching(kind, chunk=512, cache=EVERY_WINDOW)
    rig.add(TEXT[:130], **first)
    if not together:
        rig.drain()
    rig.run(TEXT, **second)
    rig.run(TEXT, **second)  # now hits what was computed on top of the wrong hit
    hits = reader(TEXT, kind, **second), reader(TEXT[:130], kind, **first)
    assert hits == (shared, 128) or (together and hits == (192, shared))  # whichever vLLM admitted first is saved


def test_without_that_check_the_wrong_hit_would_reach_other_engines(caching, reader, monkeypatch):
    monkeypatch.setattr(Provenance, "is_sound", lambda *_: True)
    rig = caching()
    rig.run(TEXT[:130], **embedded(range(68, 72), 130))
    rig.run(TEXT, **embedded(range(68, 70), 200))
    with pytest.raises(AssertionError, match="read wrong KV"):
        reader(TEXT, **embedded(range(68, 70), 200))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (embedded(range(68, 72), 128), embedded(range(68, 72), 200)),
        (image(4), image(4)),
        (image(4), {}),
        ({}, image(4)),
    ],
)
def test_what_follows_a_right_hit_in_vllms_own_cache_is_saved(caching, reader, first, second):
    rig = caching()
    rig.run(TEXT[:128], **first)
    rig.run(TEXT, **second)
    assert rig.workers[0].computed < 128 + 200 - 32
    assert reader(TEXT, **second) == 192


def test_a_plain_request_saves_nothing_that_it_took_from_a_request_without_keys(caching, reader):
    rig = caching()
    name = rig.add(TEXT[:100], resumable=True, content={5: "something that is not a token"})
    rig.until(lambda: len(rig.generated[name]) == 2)
    rig.abort(name)
    rig.add(TEXT, sampling={"temperature": 0})
    rig.drain()
    assert reader(TEXT) == 0


def test_the_record_of_authors_stays_bounded_and_forgets_what_vllm_evicted(caching, reader):
    rig = caching(blocks=40)
    rig.run(TEXT, **image(4))
    for seed in range(1, 24):
        rig.run(prompt(200, seed), **image(4))
    assert len(rig.connector._scheduler._provenance._authors) <= 4 * 40
    rig.run(TEXT[:100], **image(8))
    rig.run(TEXT, **image(8))
    assert reader(TEXT, **image(8)) == 192


@pytest.mark.parametrize("how", ["set", "assigned", "layer"])
def test_a_cache_that_moves_is_left_alone(start, how):
    layer = SimpleNamespace(kv_cache=torch.zeros(4), get_attn_backend=lambda: Worker)
    layers = {"model.layers.0.attn": layer}
    options = {"adjust": lambda config: config.compilation_config.static_forward_context.update(layers)}
    start(**options).run(TEXT[:100])
    rig = start(**options)
    (stand_in,) = rig.workers
    if how == "layer":
        layer.kv_cache = torch.zeros(4)
    for name, tensor in stand_in.tensors.items():
        if how == "set":
            tensor.set_(tensor.clone())
        elif how == "assigned":
            tensor.data = tensor.clone()
        stand_in.words[name] = tensor.view(torch.int64).numpy()
    assert rig.run(TEXT) == 0
    assert start(**options).run(TEXT) == 96


def test_a_cache_of_another_size_than_the_models_is_refused(start, monkeypatch):
    register = worker.WorkerSide.register
    monkeypatch.setattr(
        worker.WorkerSide, "register", lambda side, given: register(side, {k: v[:, :1] for k, v in given.items()})
    )
    with pytest.raises(kvc.ConfigError, match="model's shape calls for"):
        start()


def audited(rig):
    return [rig.count(f"audit_{name}") for name in ("blocks", "mismatches")]


def auditing(share=1, **transfer):
    return {"transfer": OURS | {"kv_connector_extra_config": {"audit": share}} | transfer}


@pytest.mark.parametrize(("kind", "blocks"), [("full", 6), ("sliding", 6 + 3), ("mamba", 6)])
def test_an_audited_hit_is_recomputed_and_compared_on_every_rank(start, kind, blocks):
    options = {"parallel": {"tensor_parallel_size": 2}, "chunk": 64}
    start(kind, **options).run(TEXT[:100])
    rig = start(kind, **options, **auditing())
    assert rig.run(TEXT) == 0
    assert audited(rig) == [2 * blocks, 0]
    assert start(kind, **options).run(TEXT) == 192


@pytest.mark.parametrize("fp8", [False, True])
def test_an_audit_replaces_wrong_kv(start, fp8):
    options = {"kind": [full(dtype=torch.uint8)], "cache": {"cache_dtype": "fp8"}} if fp8 else {}
    start(**options).run(TEXT, content={70: "something that the key lacks"})
    rig = start(**options, **auditing())
    assert rig.run(TEXT) == 0 and audited(rig) == [12, 8]
    assert start(**options).run(TEXT) == 192


def test_the_share_of_hits_that_is_audited_follows_the_setting(start):
    rig = start(**auditing(0.25))
    rig.connector._scheduler._chance.seed(0)
    hits = [rig.run(TEXT[:20]) for _ in range(81)][1:]
    assert 10 <= hits.count(0) <= 30 and audited(rig) == [hits.count(0), 0]


def test_an_engine_that_never_saves_audits_nothing(start):
    start().run(TEXT)
    assert start(**auditing(kv_role="kv_consumer")).run(TEXT) == 192
