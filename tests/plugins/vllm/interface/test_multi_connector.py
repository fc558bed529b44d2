"""Beside other connectors, under MultiConnector."""

import pytest
import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata, SupportsHMA

from tests.plugins.vllm.interface.rig import OURS, prompt

TEXT = prompt(200)


class Blocks(KVConnectorMetadata):
    def __init__(self, ids):
        self.ids = ids


class Rival(KVConnectorBase_V1, SupportsHMA):
    """Has a handshake of its own. For a request with a priority it claims 64 tokens, and its load of them fails."""

    claimed = ()

    def get_handshake_metadata(self):
        return "rival"

    def set_xfer_handshake_metadata_pp_aware(self, metadata):
        assert set(metadata.values()) == {"rival"}

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return (64 if request.priority else 0), False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            self.claimed = blocks.get_block_ids()[0][:4]

    def build_connector_meta(self, scheduler_output):
        claimed, self.claimed = self.claimed, ()
        return Blocks(claimed)

    def get_block_ids_with_load_errors(self):
        return set(self._get_connector_metadata().ids)

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = lambda *_, **__: None


RIVAL = {"kv_connector": "Rival", "kv_role": "kv_both"}


@pytest.fixture
def beside(start, monkeypatch):
    monkeypatch.setitem(KVConnectorFactory._registry, "Rival", lambda: Rival)

    def engine(*connectors, **options):
        extra = {"kv_connector_extra_config": {"connectors": list(connectors)}}
        return start(transfer={"kv_connector": "MultiConnector", "kv_role": "kv_both"} | extra, **options)

    return engine


@pytest.mark.parametrize("connectors", [(OURS, RIVAL), (RIVAL, OURS)], ids=["first", "second"])
def test_first_request_hits_in_either_place_and_its_counts_get_through(start, beside, connectors):
    start(parallel={"tensor_parallel_size": 2}).run(TEXT)
    rig = beside(*connectors, parallel={"tensor_parallel_size": 2})
    assert rig.run(TEXT) == rig.count("tokens_loaded") == 192
    assert not rig.connector.build_kv_connector_stats(rig.stats[-1]).is_empty()


def test_failed_load_is_recomputed_under_the_outer_default_policy(start, beside, faults):
    start().run(TEXT)
    faults.lose(3)
    assert beside(RIVAL, OURS).run(TEXT) == 48


def test_loser_loads_nothing(start, beside, faults):
    winner = OURS | {"kv_connector_extra_config": {"namespace": "winner"}}
    start(transfer=winner).run(TEXT[:100])
    start().run(TEXT)
    rig = beside(winner, OURS)
    assert rig.run(TEXT) == 96
    assert faults.calls["load"] == 1 and rig.completions == ["request-0"]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_nothing_computed_on_another_connectors_failed_load_is_saved(beside, faults, asynchronous):
    rig = beside(RIVAL, OURS, asynchronous=asynchronous, chunk=48)
    rig.workers[0]._check = lambda *_: None  # vLLM does compute on the bad blocks, and throws the result away
    rig.run(TEXT, priority=1)
    assert not faults.calls["save"]
    assert [rig.run(TEXT), rig.run(TEXT)] == [0, 192]


def test_another_connectors_hit_is_not_saved_where_vllms_hash_leaves_something_out(start, beside, monkeypatch):
    monkeypatch.setattr(Rival, "get_block_ids_with_load_errors", lambda _: set())
    rig, rows = beside(RIVAL, OURS, caching=True), torch.randn(200, 4)
    rig.workers[0]._check = lambda *_: None
    rig.run(None, prompt_embeds=rows[:100], priority=1)
    rig.run(None, prompt_embeds=rows)  # hits those blocks in vLLM's own cache
    assert start().run(None, prompt_embeds=rows) == 0
