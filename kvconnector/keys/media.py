"""Describes an image, a sound or an embedding that a run of placeholder tokens stands for."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvconnector.base.errors import whole_number
from kvconnector.base.tensors import dtype_name, is_tensor, tensor_bytes


@dataclass(frozen=True)
class Media:
    """The item that the `length` tokens from `offset` stand for. `digest` must change whenever its content does."""

    offset: int
    length: int
    digest: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "offset", whole_number("a media item's offset", self.offset))
        object.__setattr__(self, "length", whole_number("a media item's length", self.length, 1))
        if not isinstance(self.digest, str) or not self.digest:
            raise ValueError(f"a media item's digest must be a non-empty string, not {self.digest!r}")

    @classmethod
    def from_data(cls, data: Any, *, offset: int, length: int) -> Media:
        """Return the item whose content is `data`: a file's bytes, a NumPy array or a torch tensor.

        The digest of an array covers its shape and dtype. Raises `ValueError` for any other type.
        """
        content: Any
        if isinstance(data, bytes | bytearray):
            heading, content = "bytes|", data
        elif is_tensor(data):
            heading, content = f"{tuple(data.shape)}|{dtype_name(data)}|", tensor_bytes(data)
        elif type(data) in (np.ndarray, np.memmap) and not data.dtype.hasobject:
            heading, content = f"{data.shape}|{data.dtype}|", data.tobytes()
        else:
            kind = "an array of objects" if type(data) is np.ndarray else type(data).__name__
            raise ValueError(f"cannot digest {kind}: pass bytes, a numeric NumPy array or a torch tensor")
        hasher = hashlib.sha256(heading.encode())
        hasher.update(content)
        return cls(offset, length, hasher.hexdigest())
