"""A save with `audit` compares the engine's blocks with the stored ones, and replaces those that are wrong."""

import pytest
import torch

import kvconnector as kvc
from kvconnector.dispatch import audit
from tests.dispatch.test_adoption import SAMPLED, model
from tests.format.cases import key_value_store
from tests.support import chain, metric

MODEL = kvc.ModelIdentity("audited weights", name="audited")
PREFIX, TABLE = chain(6), [5, 0, 3, 1, 4, 2]


class Pool:
    def __init__(self, dtype="float32", as_bytes=False, tensors=2, **options):
        generator = torch.Generator().manual_seed(0)
        self.tensors = [torch.randn(6, 16, 32, generator=generator).to(getattr(torch, dtype)) for _ in range(tensors)]
        described = [tensor.view(torch.uint8) if as_bytes else tensor for tensor in self.tensors]
        self.cache = kvc.PagedCache.from_tensors(described, 16, **options)

    def change(self, place, share):
        for tensor in self.tensors:
            tensor[TABLE[place]] = (tensor[TABLE[place]].double() * (1 - share)).to(tensor.dtype)

    def contents(self):
        return torch.stack([tensor.view(torch.uint8) for tensor in self.tensors])

    def audit(self, connector, start=0):
        before = self.contents()
        assert connector.save(PREFIX, TABLE, start, audit=True).blocks == 6 - start
        assert torch.equal(self.contents(), before)
        return [metric(connector, f"audit_{name}_total") for name in ("blocks", "mismatches")]

    def is_stored(self, connector):
        before = self.contents()
        return connector.load(PREFIX, TABLE).blocks == 6 and torch.equal(self.contents(), before)


@pytest.mark.parametrize("dtype", audit.TOLERANCES)
def test_a_difference_past_the_tolerance_is_counted_logged_and_replaced(dtype, caplog):
    pool = Pool(dtype)
    with kvc.connect(MODEL, pool.cache) as connector:
        connector.save(PREFIX, TABLE)
        pool.change(2, audit.TOLERANCES[dtype] / 4)
        assert pool.audit(connector) == [6, 0] and "audit" not in caplog.text
        pool.change(4, 2 * audit.TOLERANCES[dtype])
        assert pool.audit(connector) == [12, 1] and pool.is_stored(connector)
        assert pool.audit(connector) == [18, 1]
        assert metric(connector, "tokens_loaded_total", tier="dram") == 6 * 16
    assert "1 of 6 blocks" in caplog.text and "'audited' (weights audited weights" in caplog.text


@pytest.mark.parametrize("spoil", [torch.zeros_like, torch.neg, lambda values: values.roll(1, 0)])
def test_one_wrong_tensor_is_found_in_a_deep_model(spoil):
    pool = Pool("bfloat16", tensors=160)
    with kvc.connect(MODEL, pool.cache) as connector:
        connector.save(PREFIX, TABLE)
        pool.tensors[70][3] *= 0.7  # as when rounding sends a token to another expert
        assert pool.audit(connector) == [6, 0]
        pool.tensors[70][3] = spoil(pool.tensors[70][3])
        assert pool.audit(connector) == [12, 1] and pool.is_stored(connector)


@pytest.mark.parametrize("written_back", [False, True])
def test_the_disk_loses_the_wrong_blocks_too(written_back):
    pool = Pool()
    with kvc.connect(MODEL, pool.cache) as connector:
        connector.save(PREFIX, TABLE)
        if written_back:
            kvc.connect(MODEL, pool.cache).close()
        pool.change(0, 0.5)
        assert pool.audit(connector) == [6, 1]
    with kvc.connect(MODEL, pool.cache, dram_size=0) as connector:
        assert pool.is_stored(connector)


def test_a_key_value_store_is_mended():
    pool = Pool()
    with key_value_store({}), kvc.connect(MODEL, pool.cache, backend="near,far") as connector:
        connector.save(PREFIX, TABLE)
        pool.change(5, 0.5)
        assert pool.audit(connector) == [6, 1] and pool.is_stored(connector)


def test_only_the_stored_blocks_from_start_on_are_compared_in_bounded_rounds(monkeypatch):
    pool = Pool()
    monkeypatch.setattr(audit, "_SCRATCH_BYTES", 2 * pool.cache.layout.block_bytes)
    with kvc.connect(MODEL, pool.cache) as connector:
        connector.save(PREFIX.head(4), TABLE)
        pool.change(0, 0.5)
        pool.change(3, 0.5)
        assert pool.audit(connector, start=1) == [3, 1]


def test_wrongly_adopted_blocks_are_found_and_replaced():
    pool = Pool()
    with kvc.connect(SAMPLED(), pool.cache) as older, kvc.connect(model(1), pool.cache) as connector:
        older.save(PREFIX, TABLE)
    with kvc.connect(SAMPLED(), pool.cache) as older, kvc.connect(model(1), pool.cache) as connector:
        pool.change(1, 0.5)
        assert pool.audit(connector) == [6, 1] and pool.is_stored(connector)
        assert older.lookup(PREFIX) == 0


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_number_that_is_not_finite_matches_only_itself(value):
    pool = Pool()
    with kvc.connect(MODEL, pool.cache) as connector:
        pool.tensors[0][0, 0, 0], pool.tensors[1][1] = value, 0
        connector.save(PREFIX, TABLE)
        assert pool.audit(connector) == [6, 0]
        pool.tensors[0][0, 0, 0] = 1
        assert pool.audit(connector) == [12, 1]


def test_bytes_are_compared_only_where_their_meaning_is_given(caplog):
    named, unnamed = (Pool("float8_e4m3fn", True, value_dtype=name) for name in ("float8_e4m3fn", None))
    named.change(0, 0.5)
    with kvc.connect(MODEL, unnamed.cache) as connector:
        connector.save(PREFIX, TABLE)
        assert unnamed.audit(connector) == [0, 0] and "passed over" in caplog.text
        assert named.audit(connector.with_cache(named.cache)) == [6, 1]


@pytest.mark.parametrize("value", ["-0.1", "1.5", "nan", "often"])
def test_a_share_that_is_not_between_0_and_1_is_refused(value, monkeypatch):
    monkeypatch.setenv("KVC_AUDIT", value)
    with pytest.raises(kvc.ConfigError, match="KVC_AUDIT"):
        kvc.connect(MODEL, Pool().cache)
