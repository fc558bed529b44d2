"""`ModelIdentity.from_tensors` reads every byte that gives a weight its value, however the weight is held."""

import hashlib
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvconnector as kvc
from kvconnector.keys.weights import fingerprint, tensor_hashes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def digest(value, fingerprint="full"):
    return kvc.ModelIdentity.from_tensors({"w": value, "other": torch.ones(1)}, fingerprint=fingerprint).weights


def matrix(edit=0, rows=256):
    """Return a matrix in which `edit` is added to one element, which no sample covers."""
    values = (torch.arange(rows * 128) % 61 - 30.0).view(rows, 128)
    values[rows // 2, 5] += edit
    return values


class Opaque(torch.Tensor):
    def __new__(cls, inner, context=None):
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape)
        tensor.inner, tensor.context = inner, context
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


class Wrapper(Opaque):
    def __tensor_flatten__(self):
        return ["inner"], self.context


class Intercepting(Wrapper):
    def __new__(cls, data):
        tensor = torch.Tensor._make_subclass(cls, data)
        tensor.inner, tensor.context = torch.ones(1), None
        return tensor


class Subclass(torch.Tensor):
    pass


class Negating(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return -result if func is torch.nn.functional.linear else result


@dataclass(slots=True)
class Scales:
    values: object


def annotated(tensor, **attributes):
    vars(tensor).update(attributes)
    return tensor


def cyclic(edit):
    tensor = matrix().as_subclass(Subclass)
    return annotated(tensor, state={"owner": tensor, "scale": edit})


def per_tensor(data=0, scale=0, zero=0):
    return torch._make_per_tensor_quantized_tensor(matrix(data).to(torch.int8), 0.5 + scale, zero)


def per_channel(scale=0, zero=0, axis=0):
    scales, zeros = torch.ones(128, dtype=torch.double), torch.zeros(128, dtype=torch.long)
    scales[70] += scale
    zeros[70] += zero
    return torch._make_per_channel_quantized_tensor(matrix(rows=128).to(torch.int8), scales, zeros, axis)


def four_bits(edit):
    values = torch.zeros(8, 8)
    values[7, 7] = edit
    return torch.quantize_per_channel(values, torch.ones(8), torch.zeros(8), 0, torch.quint4x2)


def dynamic_state(edit):
    layer = torch.ao.nn.quantized.dynamic.Linear(128, 256)
    layer.set_weight_bias(per_tensor(data=edit), torch.zeros(256))
    return layer.state_dict()


# Each gives another weight for 0 and for 1.
HELD = {
    "plain": matrix,
    "transposed": lambda edit: matrix(edit).T,
    "quantized data": lambda edit: per_tensor(data=edit),
    "quantized scale": lambda edit: per_tensor(scale=edit),
    "quantized zero point": lambda edit: per_tensor(zero=edit),
    "channel scale": lambda edit: per_channel(scale=edit),
    "channel zero point": lambda edit: per_channel(zero=edit),
    "channel axis": lambda edit: per_channel(axis=edit),
    "four bits": four_bits,
    "packed int8": lambda edit: torch.ops.quantized.linear_prepack(per_tensor(data=edit), None),
    "packed bias": lambda edit: torch.ops.quantized.linear_prepack(per_tensor(), torch.zeros(256) + edit),
    "packed float16": lambda edit: torch.ops.quantized.linear_prepack_fp16(matrix(edit), None),
    "quantized state dict": dynamic_state,
    "coo values": lambda edit: matrix(edit).to_sparse(),
    "coo indices": lambda edit: torch.sparse_coo_tensor([[edit]], [1.0], (4,)),
    "coo shape": lambda edit: torch.sparse_coo_tensor([[0]], [1.0], (4 + edit,)),
    "csr": lambda edit: matrix(edit).to_sparse_csr(),
    "csc": lambda edit: torch.eye(4).roll(edit, 0).to_sparse_csc(),
    "bsr": lambda edit: matrix(edit).to_sparse_bsr((2, 2)),
    "bsc": lambda edit: matrix(edit).to_sparse_bsc((2, 2)),
    "mkldnn": lambda edit: matrix(edit).to_mkldnn(),
    "nested": lambda edit: torch.nested.nested_tensor([torch.ones(2, 128), matrix(edit)]),
    "wrapper": lambda edit: Wrapper(matrix(edit)),
    "wrapper of a wrapper": lambda edit: Wrapper(Wrapper(per_tensor(scale=edit))),
    "wrapper's context": lambda edit: Wrapper(matrix(), {"group": (32 + edit, torch.int8), "of": {"k", "q", "v"}}),
    "wrapper's function": lambda edit: Wrapper(matrix(), lambda value: value * edit),
    "wrapper's unlisted attribute": lambda edit: annotated(Wrapper(matrix()), scale=edit),
    "wrapper's own storage": lambda edit: Intercepting(matrix(edit)),
    "subclass's data": lambda edit: annotated(matrix(edit).as_subclass(Subclass), scale=1),
    "subclass's number": lambda edit: annotated(matrix().as_subclass(Subclass), scale=edit),
    "subclass's object": lambda edit: annotated(matrix().as_subclass(Subclass), state=Scales(matrix(edit))),
    "subclass's behaviour": lambda edit: matrix().as_subclass([Subclass, Negating][edit]),
    "parameter's scales": lambda edit: annotated(torch.nn.Parameter(matrix()), state=Scales([matrix(edit)])),
    "cycle": cyclic,
    "array": lambda edit: matrix(edit).numpy().T,
    "array's scalar": np.float32,
    "bytes": lambda edit: bytes([edit]),
    "dtype": lambda edit: [torch.qint8, torch.float16][edit],
}


@pytest.mark.parametrize("kind", HELD)
def test_a_weight_has_the_digest_of_its_value(kind):
    build = HELD[kind]
    assert digest(build(0)) == digest(build(0)) != digest(build(1))
    assert digest(build(0), "sampled") == digest(build(0), "sampled")


def digests_of_all():
    return " ".join(digest(build(0)) for build in HELD.values())


def test_another_process_gets_the_same_digests(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    code = f"from {__name__} import digests_of_all; print(digests_of_all())"
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert child.stdout.split() == digests_of_all().split()


def test_marks_that_leave_the_value_alone_leave_the_digest_alone():
    marked = annotated(torch.nn.Parameter(matrix()), _is_hf_initialized=True, weight_loader=print, output_dim=0)
    assert digest(marked) == digest(matrix().as_subclass(Subclass)) == digest(matrix())


def freed():
    tensor = matrix()
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize("mode", ["full", "sampled"])
@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: torch.ones(4, device="meta"), "meta device"),
        (lambda: Wrapper(torch.ones(4, device="meta")), "meta device"),
        (lambda: Opaque(matrix()), "Opaque.*__tensor_flatten__"),
        (lambda: Wrapper(matrix(), threading.Lock()), "lock"),
        (torch.nn.UninitializedParameter, "not been initialized"),
        (freed, "freed"),
        (lambda: {matrix()}, "no order"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(build, cause, mode):
    with pytest.raises(kvc.ConfigError, match=f"weight 'w' cannot be read.*{cause}"):
        digest(build(), mode)


def test_values_without_any_tensor_are_refused():
    with pytest.raises(kvc.ConfigError, match="'w' is not a torch tensor"):
        kvc.ModelIdentity.from_tensors({"w": "model.safetensors"})


@pytest.fixture(params=["host", "device"])
def hashed(request, monkeypatch):
    """Gives the sizes of the tensors that SHA-256 has read. `device` takes the path of a GPU, with CPU tensors."""
    sizes, sha256 = [], tensor_hashes._sha256
    monkeypatch.setattr(tensor_hashes, "_known", {})
    monkeypatch.setattr(tensor_hashes, "_on_host", lambda tensor: request.param == "host")
    monkeypatch.setattr(tensor_hashes, "_STEP_BYTES", 50_000)
    monkeypatch.setattr(tensor_hashes, "_DEVICE_STEP_BYTES", 1 << 16)
    monkeypatch.setattr(tensor_hashes, "_sha256", lambda tensor: sizes.append(tensor.nbytes) or sha256(tensor))
    return sizes


def expected(tensor, full=True):
    """Digest a plain tensor as the stored format describes it."""
    data = tensor.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8).numpy().tobytes()
    parts = [data[offset : offset + length] for offset, length in fingerprint.spans(len(data), full)]
    return [fingerprint.of_tensor("w", str(tensor.dtype).removeprefix("torch."), tensor.shape, parts)]


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from([0, 1, 3, 17, 64]), max_size=3),
    st.sampled_from([torch.uint8, torch.bfloat16, torch.float32, torch.complex64, torch.float8_e4m3fn]),
    st.randoms(use_true_random=False),
    st.booleans(),
)
def test_a_plain_tensor_is_digested_in_logical_order_whatever_its_strides(shape, dtype, random, full):
    size = 2 * int(np.prod(shape)) * dtype.itemsize
    data = torch.randint(256, (size + 8,), dtype=torch.uint8, generator=torch.Generator().manual_seed(size))
    tensor = data.view(dtype)[: size // dtype.itemsize].view(2, *shape)
    tensor = tensor.permute(random.sample(range(tensor.ndim), tensor.ndim))[..., :: random.choice([1, 2])]
    assert fingerprint.of_tensors({"w": tensor}, full) == expected(tensor, full)


def test_only_the_tensor_that_changed_is_hashed_again(hashed):
    weights = {"a": matrix(rows=256), "b": matrix(rows=512)}
    first = fingerprint.of_tensors(weights, True)
    assert fingerprint.of_tensors(weights, True) == first
    assert sorted(hashed) == [256 * 512, 512 * 512]
    weights["b"].data[300, 7] += 1
    assert [new == old for new, old in zip(fingerprint.of_tensors(weights, True), first, strict=True)] == [True, False]
    assert hashed[2:] == [512 * 512]


EDITS = [
    lambda data: data[100].neg_(),
    lambda data: data[100, 3:5].neg_(),
    lambda data: data[100::128, 3].neg_(),
    lambda data: data.copy_(data[[*range(100), 101, 100, *range(102, len(data))]]),
    lambda data: data.copy_(data.roll(128, 0)),
    lambda data: data[100, 3:5].copy_(data[100, 3:5].flip(0)),
    lambda data: data[-1, -1].add_(1),
    lambda data: data[0, 0].add_(1),
]


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.float64])
def test_no_edit_gets_the_remembered_digest(hashed, dtype):
    values = torch.randint(1, 100, (1 + 601 * 128,), generator=torch.Generator().manual_seed(0)).to(dtype)
    tensor, seen = values[1:].view(601, 128), set()  # neither aligned nor a whole number of steps
    for edit in [lambda data: None, *EDITS]:
        edit(tensor.data)
        for view in tensor, tensor.T, tensor.view(128, 601), tensor.view(128, 601).T:
            assert fingerprint.of_tensors({"w": view}, True) == expected(view)
        seen.update(expected(tensor))
    assert len(seen) == 1 + len(EDITS)


def test_a_write_during_the_hash_is_not_remembered_for_the_old_bytes(hashed, monkeypatch):
    tensor = matrix()
    with monkeypatch.context() as patch:
        patch.setattr(tensor_hashes, "_sha256", lambda given: hashlib.sha256(given.add_(1).numpy()).digest())
        fingerprint.of_tensors({"w": tensor}, True)
    assert fingerprint.of_tensors({"w": matrix()}, True) == expected(matrix())


def test_tensors_are_hashed_side_by_side(hashed, monkeypatch):
    both, sha256 = threading.Barrier(2), tensor_hashes._sha256
    monkeypatch.setattr(tensor_hashes.os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(tensor_hashes, "_sha256", lambda tensor: (both.wait(60), sha256(tensor))[1])
    assert fingerprint.of_tensors({"w": matrix(), "v": matrix(1)}, True)[:1] == expected(matrix())


def test_weights_loaded_on_demand_are_not_all_kept(hashed, monkeypatch):
    monkeypatch.setattr(tensor_hashes.os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(tensor_hashes, "_COPIED_BYTES", matrix().nbytes)
    loaded, alive = [], []

    class OnDemand(Mapping):
        def __getitem__(self, name):
            alive.append(sum(array() is not None for array in loaded))
            array = matrix(int(name)).numpy().copy()
            loaded.append(weakref.ref(array))
            return torch.from_numpy(array)

        def __iter__(self):
            return map(str, range(len(self)))

        def __len__(self):
            return 30

    assert len(set(fingerprint.of_tensors(OnDemand(), True))) == 30
    assert max(alive) <= 4  # one that waits, the one before this, and one that each thread has just finished
