"""A pause or a sleep keeps the cache unless the weights changed. The workers check that no old KV is read."""

import logging

import pytest
import torch

from kvconnector_vllm.worker.weight_checksum import checksum
from tests.plugins.vllm.interface.rig import OURS, prompt

TEXT = prompt(200)
TP2 = {"tensor_parallel_size": 2}


def update(rig, weights, version=None, *, clear_cache=True):
    """Change the weights behind vLLM's back, during a pause."""
    rig.core.pause_scheduler(clear_cache=clear_cache)
    for worker in rig.workers:
        worker.load_weights(weights)
    if version is not None:
        rig.core.set_weight_version(version)
    rig.core.resume_scheduler()
    return rig


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_pause_and_sleep_keep_the_cache_and_go_on_sharing_it(start, asynchronous, nested):
    several = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [OURS]}}
    rig = start(parallel=TP2, caching=True, asynchronous=asynchronous, transfer=OURS | several if nested else OURS)
    rig.run(TEXT)
    assert update(rig, None).run(TEXT) == 192
    rig.core.sleep()
    rig.core.resume_scheduler()
    assert [rig.run(TEXT), rig.run(prompt(100, seed=1))] == [192, 0]
    assert start(parallel=TP2).run(prompt(100, seed=1)) == 96


def test_request_that_a_pause_kept_resumes_from_the_store(start):
    rig = start()
    name = rig.add(TEXT, 100)
    rig.until(lambda: rig.generated[name])
    rig.workers[0].connector._worker.settle()
    rig.core.pause_scheduler("keep")
    rig.core.resume_scheduler()
    rig.drain()
    assert rig.count("tokens_loaded") >= 192


def test_weights_changed_in_a_pause_get_keys_of_their_own_and_the_log_says_so(start, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    rig = start(parallel=TP2)
    rig.run(TEXT)
    update(rig, None).run(TEXT)
    assert "weights may have changed" not in caplog.text
    assert [update(rig, "new").run(TEXT), update(rig, "new").run(TEXT)] == [0, 192]
    assert caplog.text.count("weights may have changed") == 1
    assert update(start(parallel=TP2), "new").run(TEXT) == 0


def test_change_on_one_rank_before_the_pause_counts(start):
    rig = start(parallel=TP2)
    rig.run(TEXT)
    rig.workers[1].get_model().weight[2, 5] += 1
    assert update(rig, None).run(TEXT) == 0


def test_weights_are_not_read_until_the_engine_runs_again(start):
    rig = start()
    rig.run(TEXT)
    rig.core.pause_scheduler()
    rig.abort(rig.add(TEXT))  # which makes a paused engine take a step
    rig.drain()
    rig.workers[0].load_weights("new")
    rig.core.resume_scheduler()
    assert rig.run(TEXT) == 0


def test_checksum_from_before_a_second_pause_is_not_used(start):
    rig = start(asynchronous=True)
    rig.run(TEXT)
    update(rig, None).add(prompt(20, seed=1))
    rig.step()
    assert rig.core.batch_queue, "the workers' answer is to be still on its way"
    assert update(rig, "new").run(TEXT) == 0


@pytest.mark.parametrize(("method", "hit"), [("my_extension", 0), (len, 0), ("get_model_inspection", 192)])
def test_unknown_worker_method_in_a_pause_may_have_changed_what_no_checksum_sees(start, method, hit):
    rig = start()
    rig.run(TEXT)
    rig.core.collective_rpc(method)
    assert rig.run(TEXT) == 192
    assert update(rig, None).run(TEXT) == hit


@pytest.mark.parametrize("method", ["update_weights", "reload_weights"])
def test_vllms_own_update_needs_no_reset(start, method):
    rig = start()
    rig.run(TEXT)
    rig.core.collective_rpc(method)
    rig.workers[0].weights = "new"
    assert [rig.run(TEXT), rig.run(TEXT), start().run(TEXT)] == [0, 192, 192]


def test_weights_that_cannot_be_read_count_as_changed_in_every_pause(start):
    rig = start()
    rig.run(TEXT)
    rig.workers[0].get_model().register_buffer("absent", torch.empty(3, device="meta"))
    assert [update(rig, None).run(TEXT) for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("clear_cache", [False, True])
def test_engines_share_under_vllms_version_only_with_the_same_version_and_weights(start, clear_cache):
    start().run(TEXT)
    updates = [("b", "1"), ("b", "1"), ("b", "2"), ("another run's", "1"), (None, "1"), (None, "default")]
    hits = [update(start(), *each, clear_cache=clear_cache).run(TEXT) for each in updates]
    assert hits == [0, 192, 0, 0, 0, 192]


def test_version_outlasts_a_pause_but_not_another_change(start):
    rig = update(start(), "b", "1")
    assert [rig.run(TEXT), update(rig, "b").run(TEXT), update(rig, "c", "1").run(TEXT)] == [0, 192, 0]


def test_default_version_leads_back_to_the_first_keys_only_with_the_first_weights(start):
    rig = start()
    steps = [(None, "default"), (None, "1"), (None, "default"), ("b", "2"), ("b", "default")]
    assert [update(rig, *each).run(TEXT) for each in steps] == [0, 0, 192, 0, 0]


def test_old_kv_in_vllms_own_cache_is_not_saved_under_a_new_version(start, faults):
    rig = start(caching=True)
    rig.run(TEXT)
    rig.core.set_weight_version("1")
    faults.calls.clear()
    rig.run(TEXT + prompt(50, seed=1))
    assert not faults.calls["save"]


@pytest.mark.parametrize("pause", [lambda core: core.sleep(0), lambda core: core.pause_scheduler(clear_cache=False)])
def test_worker_extension_is_noticed_in_a_pause_that_clears_no_cache(start, pause):
    rig = start()
    rig.run(TEXT)
    pause(rig.core)
    rig.core.collective_rpc("my_extension")
    rig.workers[0].load_weights("new")
    rig.core.resume_scheduler()
    assert rig.run(TEXT) == 0


def test_first_weights_do_not_keep_the_keys_of_some_that_could_not_be_read(start):
    rig = start()
    (model := rig.workers[0].get_model()).register_buffer("absent", torch.empty(3, device="meta"))
    update(rig, "new").run(TEXT)
    del model.absent
    assert update(rig, None).run(TEXT) == 0


def test_named_version_waits_for_the_weights_that_it_names(start, tmp_path, monkeypatch):
    (file := tmp_path / "env").write_text("")
    monkeypatch.setenv("KVC_ENV_FILE", str(file))
    ahead, behind = start(), start()
    file.write_text("KVC_WEIGHTS_VERSION=v2\n")
    assert [update(*each).run(TEXT) for each in ((ahead, "v2"), (behind, None), (behind, "v2"))] == [0, 0, 192]


def test_version_is_not_shared_if_the_checksum_cannot_see_every_weight(start):
    def hit(unseen):
        rig = start()
        rig.workers[0].get_model().register_buffer("packed_weight", torch.empty(0))
        rig.core.collective_rpc("reload_weights")
        rig.workers[0].weights = unseen
        rig.core.set_weight_version("step-200")
        return rig.run(TEXT)

    assert [hit("one run's"), hit("another run's")] == [0, 0]


def flip(weight):
    weight.view(torch.int16)[100, 7] ^= 1


def swap_rows(weight):
    weight[[0, 128]] = weight[[128, 0]]


def swap_words(weight):
    weight[0, :8] = weight[0, :8].roll(4)


def change_the_end(weight):
    weight[-1, -1] += 1


@pytest.mark.parametrize("change", [flip, swap_rows, swap_words, change_the_end, torch.neg_])
@pytest.mark.parametrize("offset", [0, 1])
def test_checksum_sees_a_changed_or_moved_value(change, offset):
    weight = torch.randn(300 * 128 + offset, generator=torch.Generator().manual_seed(0)).bfloat16()[offset:]
    model = torch.nn.Module()
    model.transposed = torch.nn.Parameter(weight.view(300, 128).T, requires_grad=False)
    model.scale = torch.nn.Parameter(torch.tensor(1.0))
    model.register_buffer("scratch", torch.zeros(4), persistent=False)
    before = checksum([model])
    model.scratch += 1
    assert before is not None and checksum([model]) == before
    change(weight.view(300, 128))
    assert checksum([model]) != before
