"""Requests and models whose KV is not what SGLang's page keys say."""

import json
from array import array
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from sglang.srt.disaggregation.decode_kvcache_offload_manager import DecodeKVCacheOffloadManager
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.managers.req import Req
from sglang.srt.mem_cache.utils import storage_namespace_seed
from sglang.srt.sampling.sampling_params import SamplingParams

from kvconnector_sglang import adapters
from tests.plugins.sglang.harness import PAGE, save_model, serving, tokens
from tests.plugins.sglang.test_keys import flush, update  # noqa: F401


def request(**given):
    return Req("id", "", array("q", tokens(2)), SamplingParams(), **given)


def test_the_base_model_cannot_be_given_an_adapters_keys(model, tmp_path):
    adapter = LoRARef(lora_name="name", lora_path=save_model(tmp_path / "adapter"))
    with serving(model, options={"lora_paths": [adapter]}):
        tuned = request(extra_key="team", lora_id=adapter.lora_id)
        base = request(extra_key=f"team{adapter.lora_id}")
        assert storage_namespace_seed(tuned.extra_key, None) != storage_namespace_seed(base.extra_key, None)
        assert (tuned.extra_key, request(extra_key="team").extra_key) == (f"team{adapter.lora_id}", "team")


def test_the_base_model_cannot_be_given_the_keys_of_an_adapter_that_another_server_has_loaded(model):
    key = adapters.MARK + "0" * 64
    with serving(model):
        assert request(extra_key=key).extra_key == f"{key}|base"


def test_a_decode_instance_needs_a_flush_if_it_took_a_request_before_an_update(model, update):  # noqa: F811
    with serving(model, options={"disaggregation_mode": "decode"}) as rank:
        for takes_request, pages in ((False, 2), (True, 0)):
            flush(rank)
            if takes_request:
                request()
            assert update.from_disk(model)
            assert rank.backup(tokens(2)) == pages


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"positional_embed_overrides": MagicMock()},
        {"input_embeds": [[0.0]] * 2 * PAGE},
        {"decision_layout": [1, 2]},
        {"multi_item_delimiter_indices": [3]},
        {"bootstrap_host": "2.2.2.2"},  # SGLang's mark for a request whose prompt has no real KV
    ],
    ids=lambda given: next(iter(given), "plain"),
)
def test_a_request_with_inputs_that_no_key_holds_is_neither_cached_nor_offloaded(model, given):
    with serving(model):
        made, manager = request(**given), MagicMock()
        made.output_ids, made.kv.req_pool_idx = array("q", [1] * 2 * PAGE), 0
        manager.req_to_token_pool.req_to_token[0].numel.side_effect = reads_kv = MagicMock(return_value=0)
        DecodeKVCacheOffloadManager.offload_kv_cache(manager, made)
        assert (made.skip_radix_cache_insert, reads_kv.called) == (bool(given), not given)


@pytest.mark.parametrize(("length", "long_factor", "refused"), [(None, 4, True), (4096, 4, False), (None, 1, False)])
def test_longrope_is_refused_where_a_long_request_would_change_the_kv_of_its_batch(model, length, long_factor, refused):
    rope = {"type": "longrope", "short_factor": [1], "long_factor": [long_factor]}
    config = {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096, "rope_scaling": rope}
    Path(model, "config.json").write_text(json.dumps(config))
    server = serving(model, options={"context_length": length})
    if refused:
        with pytest.raises(ValueError, match="set --context-length to 4096"), server:
            pass
    else:
        with server as rank:
            assert rank.backup(tokens(2)) == 2


def test_shared_tier_gets_the_pages_before_those_that_sglang_backs_up(model, monkeypatch, tmp_path):
    monkeypatch.setenv("KVC_FILES_DIR", str(tmp_path / "shared"))
    with serving(model) as rank:
        assert rank.backup(tokens(4)) == 4
    monkeypatch.setenv("KVC_BACKEND", "local,files")
    with serving(model) as rank:
        keys = rank.keys(tokens(7))
        rank.controller.write_storage(rank.compute("kv", keys[4:]), tokens(7)[4 * PAGE :], keys[4:], keys[:4])
        assert rank.controller.ack_backup_queue.get(timeout=120).completed_tokens == 3 * PAGE
    monkeypatch.setenv("KVC_BACKEND", "files")
    with serving(model) as rank:
        assert rank.prefetch(tokens(7)) == 7
