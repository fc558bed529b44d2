"""`kvconnector explain` against pages that SGLang's own request class, hash function and controller have stored."""

import json
from array import array
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.managers.req import Req
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from kvconnector_sglang import key_scheme
from tests.cli.conftest import cli
from tests.plugins.sglang.harness import PAGE, WINDOW, save_model, serving, tokens

__all__ = ["cli"]

TEXT = tokens(6)
EDITED = [*TEXT[: 4 * PAGE], *[0] * 2 * PAGE]


def key(token_ids, is_bigram=False, **request):
    """What SGLang's radix cache hands to the controller for a request."""
    made = Req("id", "", array("q", token_ids), SamplingParams(), **request)
    return RadixKey.from_req(made, made.origin_input_ids, is_bigram=is_bigram).page_aligned(PAGE)


@pytest.fixture
def explained(cli, model):
    """Gives the number of stored pages in each pool, or None where it is unknown."""

    def explain(token_ids, *arguments):
        rows = cli("explain", model, "--token-ids", token_ids, *arguments, "--json").json["identities"]
        assert {(row["engine"], len(row["differences"])) for row in rows} == {("sglang", 0)}
        return {row["group"]: (found := row["prefix"]["stored_tokens"]) and found // PAGE for row in rows}

    return explain


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(0, 999_999), max_size=12),
    st.integers(1, 4),
    st.booleans(),
    *[st.none() | st.text(max_size=3)] * 2,
)
def test_the_page_hashes_are_sglangs_own(token_ids, page, is_bigram, extra_key, salt):
    theirs = RadixKey(array("q", token_ids), extra_key, is_bigram, cache_salt=salt).page_aligned(page)
    ours = key_scheme._page_hashes(token_ids, page, key_scheme._seed(extra_key, salt or None), is_bigram)
    assert list(ours) == get_storage_hash_str(theirs, page_size=page)


def test_the_algorithms_with_bigram_keys_are_sglangs_own():
    theirs = {algorithm.name for algorithm in SpeculativeAlgorithm if algorithm.is_eagle()}
    assert set(key_scheme._BIGRAM_ALGORITHMS) == theirs | {"NEXTN"}  # another name for EAGLE


@pytest.mark.parametrize("salt", ["tenant", "sglang-mm-v1:tenant"])
def test_explain_foretells_the_hit_of_a_salt_and_an_extra_key(model, explained, salt):
    request, flags = {"cache_salt": salt, "extra_key": "team"}, ("--salt", salt, "--extra-key", "team")
    with serving(model) as rank:
        rank.backup(key(TEXT[: 2 * PAGE]))
        rank.backup(key(TEXT, **request))
        assert explained(TEXT) == {"kv": rank.prefetch(key(TEXT))} == {"kv": 2}
        assert explained(EDITED, *flags) == {"kv": rank.prefetch(key(EDITED, **request))} == {"kv": 4}
    assert explained(TEXT, *flags[:2]) == explained(TEXT, *flags[2:]) == {"kv": 0}


def test_explain_does_not_guess_at_a_prompt_that_sglang_takes_for_media(model, explained):
    with serving(model) as rank:
        rank.backup(key(TEXT))
        for last, pages, foretold in ((999_999, 6, 6), (1_000_000, 0, None)):
            prompt = [*TEXT, *TEXT, last]
            assert (rank.prefetch(key(prompt)), explained(prompt)) == (pages, {"kv": foretold})


def test_explain_finds_an_adapters_pages_only_with_that_adapter(model, explained, tmp_path):
    paths = {name: save_model(tmp_path / name, seed) for seed, name in enumerate("ab", 1)}
    ids = {name: LoRARef.deterministic_id(name, path) for name, path in paths.items()}
    adapters = [LoRARef(lora_id=ids[name], lora_name=name, lora_path=paths[name]) for name in "ba"]
    with serving(model, options={"lora_paths": adapters}) as rank:
        rank.backup(key(TEXT, lora_id=ids["a"]))
        rank.backup(key(TEXT[: 3 * PAGE], lora_id=ids["a"], extra_key="team"))
        hit = rank.prefetch(key(EDITED, lora_id=ids["a"]))
    assert explained(EDITED, "--lora", f"a={paths['a']}") == explained(EDITED, "--lora", paths["a"]) == {"kv": hit}
    assert (hit, explained(TEXT, "--lora", paths["a"], "--extra-key", "team")) == (4, {"kv": 3})
    assert explained(TEXT) == explained(TEXT, "--lora", paths["b"]) == {"kv": 0}
    assert explained(TEXT, "--lora", f"loaded later={paths['a']}") == {"kv": None}


@pytest.mark.parametrize(("is_bigram", "pages"), [(True, 3), (False, 4)], ids=["bigrams", "recurrent state"])
def test_explain_follows_eagles_keys(model, explained, is_bigram, pages):
    with serving(model, options={"speculative_algorithm": "EAGLE"}) as rank:
        rank.backup(key(TEXT, is_bigram))
        assert explained(EDITED) == {"kv": rank.prefetch(key(EDITED, is_bigram))} == {"kv": pages}


def test_explain_ends_each_side_pool_where_sglang_can_resume(cli, model, explained):
    Path(model, "config.json").write_text(json.dumps({"sliding_window": WINDOW * PAGE}))
    with serving(model, sides=["swa", "mamba"]) as rank:
        rank.backup(tokens(4))
        rank.backup(tokens(12))
        assert explained(tokens(11)) == {"kv": 11, "swa": 4, "mamba": 4}
        assert explained(tokens(13)) == {"kv": 12, "swa": 12, "mamba": 12}
        assert [rank.prefetch(tokens(pages)) for pages in (11, 13)] == [4, 12]
    assert "window is not known" not in cli("explain", model).out


def test_explain_says_when_it_does_not_know_a_pools_window(cli, model, explained):
    with serving(model, sides=["swa"]) as rank:
        rank.backup(tokens(12))
    assert explained(tokens(11)) == {"kv": 11, "swa": 11}
    assert cli("explain", model).out.count("window is not known") == 1
