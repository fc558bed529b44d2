import itertools
import pickle

import pytest
import torch

import kvconnector as kvc
from tests.support import MODEL, Engine, chain


def noise(*shape, dtype=torch.uint8):
    count = torch.Size(shape).numel() * dtype.itemsize
    return torch.randint(256, (count,), dtype=torch.uint8).view(dtype).view(shape)


def bits(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8)


def round_trip(tensors):
    """Save blocks 4, 0 and 2, load them into 1, 5 and 3, and check that nothing else in the storage moved."""
    storages = [torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()) for tensor in tensors]
    before, originals = [storage.clone() for storage in storages], [tensor.clone() for tensor in tensors]
    with kvc.connect(MODEL, kvc.PagedCache.from_tensors(tensors, 16)) as connector:
        assert connector.save(chain(3), [4, 0, 2]).blocks == 3
        assert connector.load(chain(3), [1, 5, 3]).blocks == 3
    for tensor, original in zip(tensors, originals, strict=True):
        for source, target in ((4, 1), (0, 5), (2, 3)):
            assert torch.equal(bits(tensor[target]), bits(original[source]))
        tensor.copy_(original)
    assert all(map(torch.equal, storages, before))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_any_dtype_comes_back_bit_for_bit(dtype):
    round_trip([noise(6, 2, 16, 8, dtype=dtype) for _ in range(4)])


def test_scales_travel_with_their_blocks():
    round_trip([noise(6, 2, 16, 8), noise(6, 2, 16, dtype=torch.float32), noise(6, dtype=torch.float16)])


def test_k_needs_no_v():
    round_trip([noise(6, 16, 576, dtype=torch.bfloat16)])


@pytest.mark.parametrize("order", list(itertools.permutations(range(4)))[::3], ids=str)
def test_any_physical_order_comes_back(order):
    shape = (6, 3, 16, 5)
    physical = noise(*(shape[axis] for axis in order), dtype=torch.int16)
    round_trip([physical.permute(*(order.index(axis) for axis in range(4)))])


def test_views_with_gaps_leave_the_gaps_alone():
    both = noise(12, 2, 20, 10, dtype=torch.int16)
    round_trip([both[::2, 0, :16, 1:9], both[::2, 1, 2:18, ::3]])


def test_layouts_differ_by_dtype_shape_and_order_but_not_by_padding_or_pool_size():
    def layout(tensor):
        return kvc.PagedCache.from_tensors([tensor], 16).layout

    plain = torch.zeros(6, 16, 16, dtype=torch.float16)
    others = [plain.view(torch.bfloat16), plain.view(6, 8, 32), plain.transpose(1, 2)]
    assert len({layout(tensor) for tensor in [plain, *others]}) == 4
    assert layout(torch.zeros(9, 20, 16, dtype=torch.float16)[:, :16]) == layout(plain)


def test_a_layout_survives_json_and_pickle():
    layout = kvc.PagedCache.from_tensors([noise(6, 16, 4)], 16, shard="heads 0-3", window=31).layout
    assert kvc.Layout.from_json(layout.to_json()) == pickle.loads(pickle.dumps(layout)) == layout
    with pytest.raises(ValueError, match="not a layout"):
        kvc.Layout.from_json("[]")


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ([], "empty"),
        (torch.zeros(4, 4), "list of tensors"),
        ([[1, 2]], "tensor 0 is a list"),
        ([torch.zeros(4, 4), torch.zeros(5, 4)], "axis 0"),
        ([torch.zeros(0, 4)], "no block"),
        ([torch.zeros(1, 4).expand(4, 4)], "overlaps itself"),
        ([torch.zeros(4, 4, device="meta")], "meta"),
        ([torch.zeros(4, 4).to_sparse()], "sparse"),
        ([torch.empty(1, 1 << 20, dtype=torch.uint8)] * 1025, "1 GiB"),
    ],
)
def test_tensors_that_cannot_be_a_cache_are_named(tensors, message):
    with pytest.raises(ValueError, match=message):
        kvc.PagedCache.from_tensors(tensors, 16)


@pytest.mark.parametrize(("region", "message"), [((0, 8, 8), "address"), ((64, 4, 8), "stride"), ((64, 8), "triples")])
def test_impossible_addresses_are_named(region, message):
    with pytest.raises(ValueError, match=message):
        kvc.PagedCache.from_addresses([region], 16, num_blocks=2, dtype="uint8")


@pytest.mark.parametrize("call", ["load", "save", "load_async", "save_async"])
def test_a_block_table_may_be_a_tensor_but_not_a_scalar_one(call):
    with Engine().connect() as connector:
        with pytest.raises(ValueError, match="sequence"):
            getattr(connector, call)(chain(3), torch.tensor(1))
        assert connector.lookup(chain(3)) == 0
        assert connector.save(chain(3), torch.arange(3)).blocks == 3
