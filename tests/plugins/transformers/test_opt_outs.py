import pytest

from kvconnector_transformers import CachedModel
from tests.plugins.transformers.test_generate import check, make, prompt


@pytest.mark.parametrize(("most", "loaded"), [(0, 0), (40, 32), (1000, 64)])
def test_a_call_saves_and_loads_only_within_its_limits(most, loaded):
    with CachedModel(make()) as cached:
        check(cached, prompt(70), max_offload_tokens=most)
        assert check(cached, prompt(70))[0] == [loaded]
        assert check(cached, prompt(70), max_load_tokens=most)[0] == [loaded]


def test_a_call_reads_only_its_load_tiers():
    with CachedModel(make(), dram_size=0) as cached:
        loaded = [check(cached, prompt(70), load_tiers=tiers)[0] for tiers in ([], ["s3"], iter(["disk"]))]
    assert loaded == [[0], [0], [64]]


@pytest.mark.parametrize("limit", [{"max_offload_tokens": -1}, {"max_load_tokens": "9"}, {"load_tiers": "disk"}])
def test_a_bad_limit_is_ignored_with_a_warning(caplog, limit):
    with CachedModel(make()) as cached:
        assert [check(cached, prompt(70), **limit)[0] for _ in range(2)] == [[0], [64]]
    assert caplog.text.count(f"ignores a {next(iter(limit))}") == 1
