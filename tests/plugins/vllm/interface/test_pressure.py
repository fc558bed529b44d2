"""A block pool that is too small for its requests."""

import pytest

from tests.plugins.vllm.interface.rig import OURS, prompt


def by_priority(config):
    config.scheduler_config.policy, config.scheduler_config.long_prefill_token_threshold = "priority", 64


@pytest.mark.parametrize("blocks", [36, 38, 40, 42])
def test_a_chunk_preempted_before_it_ran_is_never_saved(start, blocks):
    rig, text = start(caching=True, blocks=blocks, chunk=128, adjust=by_priority), prompt(490)
    patient = rig.scheduler.requests[rig.add(text, priority=5)]
    rig.until(lambda: rig.scheduler.running)
    urgent = rig.add(prompt(300, 1), priority=0)
    rig.until(lambda: patient.num_preemptions or patient.is_finished())
    rig.abort(urgent)
    rig.drain()
    assert start().run(text) == 480


def test_a_stalled_save_does_not_keep_vllm_from_preempting(start, faults):
    rig = start(blocks=34, chunk=512, transfer=OURS | {"kv_connector_extra_config": {"timeout": 3600}})
    reached, released = faults.hold("save")
    first = rig.add(prompt(40), 1)
    rig.until(lambda: first in rig.ended and reached.is_set())
    others = [rig.scheduler.requests[rig.add(prompt(200, seed), 100)] for seed in (1, 2)]
    rig.until(lambda: any(request.num_preemptions for request in others))
    assert not rig.count("bytes", "save")
    released.set()
    rig.drain()
