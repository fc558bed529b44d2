"""Digests of weight tensors, whole or sampled. They enter keys, so they are part of the stored format."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from kvconnector.base.errors import ConfigError
from kvconnector.base.tensors import dtype_name, host_bytes
from kvconnector.keys import encoding
from kvconnector.keys.weights import tensor_contents
from kvconnector.keys.weights.tensor_hashes import Hash, Hasher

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
    return _of_dense(name, dtype, shape, _sha256(parts))


def of_tensors(tensors: Mapping[str, Any], full: bool) -> list[bytes]:
    """Digest each value of `tensors`: a torch tensor of any kind on any device, or whatever else a state dict holds.

    A mapping may load its values on demand, since few are kept at a time. Raises `ConfigError` for a value that cannot
    be read, and if there are values but no tensor among them.
    """
    weights = []
    with Hasher() as hasher:
        for name, value in tensors.items():
            held, dense = tensor_contents.of(name, value), []
            copied = held.form is not None or not isinstance(tensors, dict)
            for tensor in held.tensors:
                content = hasher.submit(tensor, copied) if full else _sample(tensor)
                dense.append((dtype_name(tensor), tensor.shape, content))
            weights.append((name, held.form, dense))
    if weights and not any(dense for _, _, dense in weights):
        raise ConfigError(f"the weight {weights[0][0]!r} is not a torch tensor with data behind it, nor is any other")
    return [_of_weight(*weight) for weight in weights]


def combine(digests: Iterable[bytes], version: str | None) -> str:
    """Digest a model. The order of its tensors, and their split into files, do not matter."""
    return encoding.digest("weights", tensors=b"".join(sorted(digests)), version=version).hex()


def _sample(tensor: Any) -> Hash:
    return Hash(_sha256(host_bytes(tensor, spans(tensor.nbytes, full=False))))


def _sha256(parts: Iterable[bytes | memoryview]) -> bytes:
    content = hashlib.sha256()
    for part in parts:
        content.update(part)
    return content.digest()


def _of_dense(name: str, dtype: str, shape: Sequence[int], content: bytes) -> bytes:
    dimensions = encoding.canonical_json(list(shape))
    return encoding.digest("tensor", name=name, dtype=dtype, shape=dimensions, content=content)


def _of_weight(name: str, form: str | None, dense: Sequence[tuple[str, Sequence[int], Hash]]) -> bytes:
    digests = b"".join(_of_dense(name, dtype, shape, content.value) for dtype, shape, content in dense)
    return digests if form is None else encoding.digest("composite", name=name, form=form, tensors=digests)
