"""Reads torch tensors without importing torch, which a caller that has a tensor has already imported."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any


def is_tensor(value: object) -> bool:
    """Say whether `value` is a torch tensor."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def dtype_name(tensor: Any) -> str:
    """Return the dtype as NumPy would name it, such as `bfloat16`."""
    return str(tensor.dtype).removeprefix("torch.")


def as_bytes(tensor: Any) -> Any:
    """Return a flat uint8 tensor of the elements in logical order, on the same device."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().reshape(-1)
    # A tensor of one element counts as contiguous whatever its stride, but cannot be viewed as bytes with it.
    return flat.as_strided(flat.shape, (1,)).view(sys.modules["torch"].uint8)


def tensor_bytes(tensor: Any) -> memoryview:
    """Return the elements in logical order, in host memory."""
    return memoryview(as_bytes(tensor).cpu().numpy())


def byte_range(tensor: Any, offset: int, length: int) -> Any:
    """Return `as_bytes(tensor)[offset : offset + length]`, and copy no rows of the tensor but those that it touches."""
    if tensor.ndim == 0:
        return as_bytes(tensor)[offset : offset + length]
    row = tensor.nbytes // len(tensor)
    first, end = offset // row, -(-(offset + length) // row)
    if end - first == 1:
        return byte_range(tensor[first], offset - first * row, length)
    return as_bytes(tensor[first:end])[offset - first * row :][:length]


def host_bytes(tensor: Any, spans: Iterable[tuple[int, int]]) -> Iterator[memoryview]:
    """Yield the bytes at each offset and length of the elements in logical order, in host memory."""
    if tensor.is_cpu and tensor.is_contiguous():
        whole = tensor_bytes(tensor)
        return (whole[offset : offset + length] for offset, length in spans)
    return (tensor_bytes(byte_range(tensor, offset, length)) for offset, length in spans)
