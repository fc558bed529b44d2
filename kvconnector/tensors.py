"""Reads torch tensors without importing torch: whoever holds one has imported it already."""

import sys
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
    flat = tensor.detach().resolve_conj().contiguous().reshape(-1)
    # A tensor of one element counts as contiguous whatever its stride, but cannot be viewed as bytes with it.
    return flat.as_strided(flat.shape, (1,)).view(sys.modules["torch"].uint8)


def tensor_bytes(tensor: Any) -> memoryview:
    """Return the elements in logical order, in host memory."""
    return memoryview(as_bytes(tensor).cpu().numpy())
