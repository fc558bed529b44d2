"""After a weight update nothing old comes back, and nothing old is stored as new."""

import threading

from tests.plugins.vllm.interface.rig import prompt

TEXT = prompt(200)


def update(rig, weights, **options):
    for worker in rig.workers:
        worker.load_weights(weights)
    return rig.core.reset_prefix_cache(reset_connector=True, **options)


def test_reset_with_a_save_in_flight_succeeds_and_leaves_it_with_the_old_weights(start, faults):
    rig = start(caching=True, parallel={"tensor_parallel_size": 2})
    reached, released = faults.hold("save")
    name = rig.add(TEXT, 1)
    rig.until(lambda: name in rig.ended and reached.is_set())
    assert update(rig, "new")
    assert rig.free == 127 - 12
    released.set()
    assert rig.run(TEXT) == 0
    assert rig.core.reset_prefix_cache()
    assert rig.run(TEXT) == 192
    assert start(parallel={"tensor_parallel_size": 2}).run(TEXT) == 192


def test_engines_share_a_named_version_and_never_an_unnamed_one(start, monkeypatch, tmp_path):
    settings = tmp_path / "settings.env"
    settings.write_text("KVC_WEIGHTS_VERSION=1")
    monkeypatch.setenv("KVC_ENV_FILE", str(settings))
    rigs = [start(), start()]
    for text, weights, shared in [("2", "b", 192), ("2", "c", 0), ("3", "d", 192), ("'", "e", 0)]:
        settings.write_text(f"KVC_WEIGHTS_VERSION={text}")
        assert all(update(rig, weights) for rig in rigs)
        assert [rig.run(TEXT) for rig in rigs] == [0, shared]


def test_answer_from_before_a_reset_is_not_used_after_it(start):
    rig = start(blocks=40)
    rig.run(TEXT)
    hog = rig.add(prompt(480, seed=1), 30)
    rig.until(lambda: rig.generated[hog])
    waiting = rig.add(TEXT, context="new")
    while rig.connector.get_num_new_matched_tokens(rig.scheduler.requests[waiting], 0)[0] is None:
        pass
    rig.abort(hog)
    assert update(rig, "new")
    rig.drain()
    assert rig.count("tokens_matched") == 0


def test_kv_of_old_weights_that_vllm_could_not_drop_is_not_saved_as_new(start, faults):
    rig = start(caching=True)
    running = rig.add(TEXT, 40)
    rig.until(lambda: rig.generated[running])
    rig.workers[0].connector._worker.settle()  # without taking steps, in which the request could end
    rig.until(lambda: not rig.connector.has_pending_push_work())
    assert not rig.core.reset_prefix_cache(reset_connector=True)
    faults.calls.clear()
    rig.drain()
    rig.run(TEXT + prompt(50, seed=1))  # builds on the old blocks in vLLM's own cache
    assert not faults.calls["save"]
    assert rig.core.reset_prefix_cache()
    rig.run(TEXT)
    assert faults.calls["save"]


def test_sleep_takes_the_memory_only_once_saves_have_ended(start, faults):
    rig = start()
    reached, released = faults.hold("save")
    name = rig.add(TEXT, 1)
    rig.until(lambda: name in rig.ended and reached.is_set())
    threading.Timer(0.2, released.set).start()
    rig.core.sleep()
    rig.drain()
    assert start().run(TEXT) == 192
