"""Sums the weights in a worker's memory on their own device, to tell whether they have changed."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from vllm.logger import init_logger

from kvconnector_vllm.messages import PARTIAL

logger = init_logger("vllm.kvconnector")

_COLUMNS = 4096  # words of 8 bytes
_PROBE_ROWS = 8


def checksum(models: Sequence[Any], *, is_partial: bool = False) -> str | None:
    """Return a digest of the parameters and saved buffers of `models`, or None if there are none or one cannot be read.

    Each tensor is read as a matrix of words, and the sums of its rows and of its columns are hashed. So a changed word
    shows and so does a moved one, while only a small part of the bytes leaves the device.

    The digest starts with `PARTIAL` if `is_partial` says that these are not all the weights that KV depends on, or if a
    kernel keeps one to itself.
    """
    hasher = hashlib.sha256()
    try:
        for name, tensor in (weight for model in models for weight in _weights(model)):
            hasher.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            is_partial |= name.endswith("weight") and not tensor.numel()
            for sums in _sums(tensor.detach()) if tensor.numel() else ():
                hasher.update(sums.cpu().numpy().tobytes())
    except (AssertionError, AttributeError, RuntimeError, TypeError) as error:  # such as for a sparse tensor
        logger.warning_once("kvconnector cannot read the weights, and takes every pause to change them: %s", str(error))
        return None
    return PARTIAL * is_partial + hasher.hexdigest() if models else None


def _weights(model: Any) -> Iterator[tuple[str, Any]]:
    for path, module in model.named_modules():
        buffers = module.named_buffers(path, recurse=False)
        saved = (each for each in buffers if each[0].rpartition(".")[2] not in module._non_persistent_buffers_set)
        for name, tensor in (*module.named_parameters(path, recurse=False), *saved):
            is_packed = not tensor.numel() and tensor is getattr(module, "weight", None) and _can_probe(module)
            yield from _plain(name, _probe(module) if is_packed else tensor)


def _can_probe(layer: Any) -> bool:
    return hasattr(layer, "cpu_linear") and hasattr(layer, "input_size_per_partition")


def _probe(layer: Any) -> Any:
    """Return a linear layer's output for a fixed input, since vLLM's CPU kernels take its weight away."""
    inputs = torch.randn(_PROBE_ROWS, layer.input_size_per_partition, generator=torch.Generator().manual_seed(0))
    with torch.inference_mode():
        return layer.cpu_linear(inputs.to(layer.weight.dtype), layer.weight, layer.bias)


def _plain(name: str, tensor: Any) -> Iterator[tuple[str, Any]]:
    """Yield the tensors that hold a weight's bytes. Quantized and partitioned weights keep theirs in inner tensors."""
    inner = getattr(tensor, "partitions", None)
    if hasattr(tensor, "__tensor_flatten__"):
        inner = {field: getattr(tensor, field) for field in tensor.__tensor_flatten__()[0]}
    if inner is None:
        yield name, tensor
    else:
        yield from (each for key, part in inner.items() for each in _plain(f"{name}.{key}", part))


def _sums(tensor: Any) -> Iterator[Any]:
    # In the order of its memory a transposed weight is contiguous too, and needs no copy.
    in_order = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    data = in_order.contiguous().view(-1).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    whole = len(data) - len(data) % (8 * _COLUMNS)
    if whole:
        words = data[:whole].view(torch.int64).view(-1, _COLUMNS)
        yield from (words.sum(0), words.sum(1))
    yield data[whole:]
