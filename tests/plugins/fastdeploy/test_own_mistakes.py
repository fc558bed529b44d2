"""KV that FastDeploy itself files under the wrong key never reaches the store.

The stand-in ends, and the test with it, when a hit is not what the model would have computed.
"""

import os

import pytest

from tests.plugins.fastdeploy.engine import BLOCK, server, tokens

TALK = tokens(6)
IMAGE = {"offset": BLOCK + 2, "length": 8, "width": 2, "pixels": "white"}


@pytest.mark.parametrize("name", ["mooncake", "attention_store"])
def test_a_block_that_ends_with_the_last_sampled_token_is_not_stored(model, name):
    writes = ["write_cache_to_storage", "write_cache_to_storage_decode", "write_all_cache_to_storage"]
    with server(model, name=name) as call:
        for number, write in enumerate(writes if name == "mooncake" else writes[:2]):
            talk = tokens(6, number)
            call("generate", prompt=talk[:20], output=talk[20 : 3 * BLOCK], write=write)
            call("forget")
            assert call("generate", prompt=talk[: 3 * BLOCK + 1], output=talk[3 * BLOCK + 1 : 4 * BLOCK + 1]) == 2
            call("forget")
            assert call("generate", prompt=talk) == 4


def test_the_next_turn_is_not_computed_on_a_block_that_lacks_a_token(model):
    with server(model) as call:
        call("generate", prompt=TALK[:20], output=TALK[20 : 3 * BLOCK])
        call("generate", prompt=TALK)
        call("forget")
        assert call("generate", prompt=TALK) == 6


def test_a_block_of_image_and_output_is_not_stored_under_a_key_that_names_no_image(model):
    with server(model) as call:
        call("generate", prompt=TALK[:30], output=TALK[30:], image=IMAGE)
        call("forget")
        assert call("generate", prompt=TALK) == 1


def test_the_same_pixels_on_another_grid_miss(model):
    with server(model) as call:
        call("generate", prompt=TALK, image=IMAGE)
        for image, blocks in ((IMAGE | {"width": 4}, 1), (IMAGE, 6)):
            call("forget")
            assert call("generate", prompt=TALK, image=image) == blocks


@pytest.mark.parametrize(
    ("name", "versions", "resumed"),
    [("mooncake", ("RL-STEP1-1-a", "RL-STEP1-2-b"), 6), ("attention_store", (None, None), 0)],
)
def test_new_weights_under_a_version_already_used_are_kept_out_of_the_store(model, name, resumed, versions):
    def name_weights(version):
        if version:
            (model / "version.yaml").write_text(f"version: {version}")

    os.environ["KVC_WEIGHTS_VERSION"] = "run 7"
    name_weights(versions[0])
    with server(model, "--dynamic-load-weight", name=name) as call:
        call("generate", prompt=tokens(2))
        name_weights(versions[1])
        call("update_weights", weights=1)
        assert call("generate", prompt=TALK) == 0
        name_weights("RL-STEP2-3-c")
        call("update_weights", weights=2)
        assert call("generate", prompt=TALK) == 0
        call("forget")
        assert call("generate", prompt=TALK) == resumed
