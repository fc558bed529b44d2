"""Digests of weight tensors, whole or sampled. They enter keys, so they are part of the stored format."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from kvconnector import encoding
from kvconnector.tensors import as_bytes, dtype_name, is_tensor, tensor_bytes

_SAMPLES = 4
_SAMPLE_BYTES = 1024
_CHUNK_BYTES = 8 << 20


def spans(size: int, full: bool) -> Iterator[tuple[int, int]]:
    """Yield the offset and length of each part to read of a tensor of `size` bytes."""
    if full or size <= _SAMPLES * _SAMPLE_BYTES:
        return ((offset, min(_CHUNK_BYTES, size - offset)) for offset in range(0, size, _CHUNK_BYTES))
    return ((number * (size - _SAMPLE_BYTES) // (_SAMPLES - 1), _SAMPLE_BYTES) for number in range(_SAMPLES))


def of_tensor(name: str, dtype: str, shape: Sequence[int], parts: Iterable[bytes | memoryview]) -> bytes:
    """Digest one tensor from the bytes at its `spans`."""
    content = hashlib.sha256()
    for part in parts:
        content.update(part)
    dimensions = encoding.canonical_json(list(shape))
    return encoding.digest("tensor", name=name, dtype=dtype, shape=dimensions, content=content.digest())


def of_tensors(tensors: Mapping[str, Any], full: bool) -> list[bytes]:
    """Digest torch tensors, on any device."""
    digests = []
    for name, tensor in tensors.items():
        if not is_tensor(tensor) or tensor.device.type == "meta":
            raise ValueError(f"the weight {name!r} is not a torch tensor with data behind it")
        flat = as_bytes(tensor)
        parts = (tensor_bytes(flat[offset : offset + length]) for offset, length in spans(len(flat), full))
        digests.append(of_tensor(name, dtype_name(tensor), tensor.shape, parts))
    return digests


def combine(digests: Iterable[bytes], version: str | None) -> str:
    """Digest a model. The order of its tensors, and their split into files, do not matter."""
    return encoding.digest("weights", tensors=b"".join(sorted(digests)), version=version).hex()
