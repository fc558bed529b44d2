"""A tensor whose storage changes after `from_tensors` is followed or refused, and never saved from its old address."""

import pytest
import torch

import kvconnector as kvc
from kvconnector.local.backend import LocalBackend
from tests.support import MODEL, chain

PREFIX = chain(2)
SHAPE = (4, 16, 256)


def grow_and_shrink(tensor):
    tensor.resize_(4096, 16, 256).resize_(SHAPE)


def free_and_allocate(tensor):
    size = tensor.untyped_storage().nbytes()
    tensor.untyped_storage().resize_(0)
    tensor.untyped_storage().resize_(size)


def stored_values():
    other = torch.zeros(SHAPE)
    with kvc.connect(MODEL, kvc.PagedCache.from_tensors([other], 16)) as connector:
        return other[: connector.load(PREFIX, [0, 1]).blocks].unique().tolist()


@pytest.mark.parametrize(
    "move",
    [
        torch.Tensor.share_memory_,
        grow_and_shrink,
        free_and_allocate,
        lambda tensor: tensor.resize_(4096, 16, 256),
        lambda tensor: tensor.set_(torch.zeros(SHAPE)),
        lambda tensor: setattr(tensor, "data", torch.zeros(SHAPE)),
        lambda tensor: torch.utils.swap_tensors(tensor, torch.zeros(SHAPE)),
    ],
)
def test_a_moved_tensor_is_followed(move):
    pool = torch.zeros(SHAPE)
    with kvc.connect(MODEL, kvc.PagedCache.from_tensors([pool], 16)) as connector:
        move(pool)
        pool[:2] = 7
        assert connector.save(PREFIX, [0, 1]).blocks == 2 and stored_values() == [7]
        move(pool)
        pool[:] = 0
        assert connector.load(PREFIX, [2, 3]).blocks == 2 and pool[2:4].unique().tolist() == [7]


def test_a_view_follows_its_storage():
    pool = torch.zeros(2, *SHAPE)
    with kvc.connect(MODEL, kvc.PagedCache.from_tensors([pool[1]], 16)) as connector:
        pool.share_memory_()[1] = 7
        assert connector.save(PREFIX, [0, 1]).blocks == 2 and stored_values() == [7]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda pool, given: pool.set_(torch.zeros(2, *SHAPE)), "view of one"),
        (lambda pool, given: setattr(pool, "data", pool.clone()), "view of one"),
        (lambda pool, given: pool.untyped_storage().resize_(0), "freed"),
        (lambda pool, given: given.transpose_(1, 2), "shape, dtype or order"),
        (lambda pool, given: given.resize_(1, 16, 256), "block id 1"),
    ],
)
@pytest.mark.parametrize("call", ["load", "save"])
def test_a_tensor_that_cannot_be_followed_is_refused(change, message, call):
    given = (pool := torch.zeros(2, *SHAPE))[1]
    with kvc.connect(MODEL, kvc.PagedCache.from_tensors([given], 16)) as connector:
        change(pool, given)
        with pytest.raises(ValueError, match=message):
            getattr(connector, call)(PREFIX, [0, 1])


def test_a_move_under_a_call_in_flight_fails_the_call(monkeypatch):
    pool, save = torch.ones(SHAPE), LocalBackend.save
    with kvc.connect(MODEL, kvc.PagedCache.from_tensors([pool], 16)) as connector, monkeypatch.context() as patch:
        patch.setattr(LocalBackend, "save", lambda *arguments: (pool.share_memory_(), save(*arguments)))
        assert connector.save(PREFIX, [0, 1]).blocks == 0
    assert stored_values() == []
