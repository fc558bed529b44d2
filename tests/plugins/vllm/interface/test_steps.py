"""How many steps a hit costs, and that no step waits where it would hold up other engines."""

import threading
import time

import pytest

from tests.plugins.vllm.interface.rig import PATIENCE, prompt

TEXT = prompt(200)


def steps_until_computed(rig, tokens):
    """Return how many scheduling passes a new request sits out, on an engine that is generating for another."""
    name, passes, schedule = rig.add(tokens), [], rig.scheduler.schedule
    rig.scheduler.schedule = lambda *arguments: passes.append(schedule(*arguments)) or passes[-1]
    rig.until(lambda: name in rig.ended)
    del rig.scheduler.schedule
    return next(at for at, output in enumerate(passes) if name in output.num_scheduled_tokens), rig.cached[name]


@pytest.fixture
def patient(monkeypatch):
    """Lets each bounded wait last until its answer comes, so that the machine's speed decides nothing."""
    monkeypatch.setattr("kvconnector_vllm.scheduler.finder._LOCAL_WAIT_SECONDS", PATIENCE)
    monkeypatch.setattr("kvconnector_vllm.worker.side._SHORT_LOAD_SECONDS", PATIENCE)


@pytest.mark.parametrize("kind", ["full", "sliding", "mamba"])
@pytest.mark.parametrize(("asynchronous", "steps"), [(False, 1), (True, 2)])
def test_short_hit_is_computed_as_soon_as_vllm_has_the_output_of_its_first_step(
    start, patient, kind, asynchronous, steps
):
    start(kind).run(TEXT)
    rig = start(kind, asynchronous=asynchronous)
    running = rig.add(prompt(20, seed=1), 100)
    rig.until(lambda: rig.generated[running])
    assert steps_until_computed(rig, prompt(200, seed=2)) == (0, 0)
    assert steps_until_computed(rig, TEXT) == (steps, 192)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_load_starts_before_the_forward_pass_of_its_step(start, patient, faults, asynchronous):
    rig = start(asynchronous=asynchronous)
    rig.run(TEXT)
    reached, released = faults.hold("load")
    rig.workers[0].before_forward = lambda: reached.wait(PATIENCE) and released.set()
    rig.add(TEXT)
    rig.step()
    assert released.is_set()
    rig.drain()


@pytest.fixture
def waits(monkeypatch):
    """The timeouts with which this thread, which takes the engine's steps, sleeps or waits."""
    monkeypatch.setattr("kvconnector_vllm.scheduler.finder._LOCAL_WAIT_SECONDS", 0)
    engine_thread, noted, wait, sleep = threading.current_thread(), [], threading.Event.wait, time.sleep

    def note(seconds):
        if threading.current_thread() is engine_thread:
            noted.append(seconds)
        return seconds

    monkeypatch.setattr(threading.Event, "wait", lambda event, timeout=None: wait(event, timeout and note(timeout)))
    monkeypatch.setattr(time, "sleep", lambda seconds: sleep(note(seconds)))
    return noted


def test_step_does_not_wait_for_a_long_load_while_others_generate(start, faults, waits, monkeypatch):
    monkeypatch.setattr("kvconnector_vllm.worker.side._SHORT_LOAD_BYTES", 12 * 1024 - 1)
    rig = start()
    rig.run(TEXT)
    running = rig.add(prompt(20, seed=1), 490)
    rig.until(lambda: rig.generated[running])
    faults.hold("load")
    waits.clear()
    request = rig.scheduler.requests[rig.add(TEXT)]
    while rig.connector.get_num_new_matched_tokens(request, 0)[0] is None:
        pass
    for _ in range(3):
        rig.step()
    assert request.num_computed_tokens == 192 and not waits


@pytest.mark.parametrize("verb", ["lookup", "load", "save"])
@pytest.mark.parametrize("is_moe", [False, True])
def test_idle_step_waits_only_if_no_other_rank_steps_with_it(start, faults, waits, monkeypatch, verb, is_moe):
    def two_engines(config):
        config.parallel_config.data_parallel_size = 2

    start().run(TEXT[:100])
    with monkeypatch.context() as patch:
        patch.setattr("vllm.config.ModelConfig.is_moe", is_moe)
        rig = start(adjust=two_engines)
    rig.config.parallel_config.data_parallel_size = rig.workers[0].config.parallel_config.data_parallel_size = 1
    reached, released = faults.hold(verb)
    waits.clear()
    name = rig.add(TEXT, 1)
    rig.until(reached.is_set)
    for _ in range(5):
        rig.step()
    assert bool(waits) != is_moe
    released.set()
    rig.drain()
    assert rig.cached[name] == 96
