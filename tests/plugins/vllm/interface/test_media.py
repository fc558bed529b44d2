"""An image hits whatever folder the model is in, and what was stored under vLLM's hash of it still hits."""

import pytest
import torch
from vllm.config import ECTransferConfig, MultiModalConfig
from vllm.multimodal.hasher import MultiModalHasher
from vllm.multimodal.inputs import (
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    MultiModalSharedField,
    PlaceholderRange,
)

from kvconnector_vllm.scheduler.media_contents import MediaContents
from tests.plugins.vllm.interface.rig import configure, prompt

TEXT = prompt(200)


def feature(identifier, **fields):
    data = {name: MultiModalFieldElem(value, MultiModalSharedField(batch_size=1)) for name, value in fields.items()}
    return MultiModalFeatureSpec(MultiModalKwargsItem(data) or None, "image", identifier, PlaceholderRange(70, 50))


def image(shade, folder, *, has_data=True):
    """Arguments for a request with an image, as vLLM passes it on if it loaded the model from `folder`."""
    pixels = torch.full((50, 12), shade)
    identifier = MultiModalHasher.hash_kwargs("blake3", model_id=folder, image=pixels)
    fields = {"pixel_values": pixels, "grid": [torch.tensor([1, 5, 10]), 2]} if has_data else {}
    return {"mm_features": [feature(identifier, **fields)], "content": dict.fromkeys(range(70, 120), shade)}


@pytest.fixture
def run(start):
    def run(tokens, fields, kind="full"):
        rig = start(kind)
        rig.scheduler._try_schedule_encoder_inputs = lambda request, done, new, budget, **_: ([], new, budget, [], [])
        return rig.run(tokens, **fields)

    return run


def test_image_hits_from_another_folder_and_another_image_does_not(run):
    assert [run(TEXT, image(*each)) for each in ((1, "/a"), (1, "/b"), (2, "/b"))] == [0, 192, 64]


@pytest.mark.parametrize("kind", ["full", "sliding"])
def test_blocks_under_vllms_hash_still_hit_and_are_continued(run, kind):
    longer = TEXT + prompt(100, seed=1)
    assert run(TEXT, image(1, "/a", has_data=False), kind) == 0  # the golden keys are of such an item
    assert [run(text, image(1, "/a"), kind) for text in (TEXT, longer, longer)] == [192, 192, 288]


def test_nothing_with_media_is_saved_while_the_encoder_cache_may_be_of_earlier_weights(start, faults):
    rig = start()
    rig.scheduler._try_schedule_encoder_inputs = lambda request, done, new, budget, **_: ([], new, budget, [], [])
    rig.core.model_executor.reset_encoder_cache = lambda: None
    rig.run(TEXT, **image(1, "/a"))
    rig.core.set_weight_version("1")
    faults.calls.clear()
    rig.run(TEXT, **image(1, "/a"))
    assert not faults.calls["save"]
    assert [rig.run(prompt(100, seed=1)) for _ in range(2)] == [0, 96]
    rig.core.reset_encoder_cache()
    assert [rig.run(TEXT, **image(1, "/a")) for _ in range(2)] == [0, 192]


PIXELS = torch.zeros(50, 12)


def test_item_that_vllm_sends_without_data_is_known_from_before(llama_config):
    contents = MediaContents(configure(llama_config))
    assert contents.digest(feature("a")) is None
    assert contents.digest(first := feature("a", pixels=PIXELS)) == contents.digest(feature("a")) is not None
    assert not contents.is_slow(first)


def test_identifier_that_has_stood_for_two_contents_names_neither(llama_config):
    contents = MediaContents(configure(llama_config))
    digests = [contents.digest(feature("a", pixels=pixels)) for pixels in (PIXELS, PIXELS + 1, PIXELS)]
    assert digests[0] and digests[1:] == [None, None]


@pytest.mark.parametrize("fields", [{"grid": torch.tensor([1, 5, 10])}, {"pixels": PIXELS, "more": None}])
def test_data_that_only_describes_an_item_is_not_taken_for_its_content(llama_config, fields):
    assert MediaContents(configure(llama_config)).digest(feature("a", **fields)) is None


def test_data_is_not_trusted_where_the_content_travels_apart(llama_config):
    in_shared_memory, encoded_elsewhere = configure(llama_config), configure(llama_config)
    in_shared_memory.model_config.multimodal_config = MultiModalConfig(mm_processor_cache_type="shm")
    encoded_elsewhere.ec_transfer_config = ECTransferConfig(ec_connector="ECExampleConnector", ec_role="ec_consumer")
    for config in (in_shared_memory, encoded_elsewhere):
        assert MediaContents(config).digest(feature("a", pixels=PIXELS)) is None
