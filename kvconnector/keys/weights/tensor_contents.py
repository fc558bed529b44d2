"""Splits a weight of any kind (quantized, packed, a subclass) into dense tensors and a description of the rest.

The description goes into keys, so it is part of the stored format. It never holds an address or a device's number.
"""

import enum
import hashlib
import sys
import types
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvconnector.base.errors import ConfigError
from kvconnector.base.optional import require
from kvconnector.base.tensors import is_tensor
from kvconnector.keys import encoding

# Marks that torch and transformers put on a tensor, which do not change its value.
_MARKS = frozenset({"_is_buffer", "_is_hf_initialized", "_is_param"})
_SPARSE_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    "torch.sparse_csr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_bsr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_csc": ("ccol_indices", "row_indices", "values"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices", "values"),
}


@dataclass(frozen=True)
class Contents:
    """`form` is JSON in which `["tensor", n]` stands for `tensors[n]`. It is None for a plain tensor."""

    form: str | None
    tensors: list[Any]


def of(name: str, value: Any) -> Contents:
    """Take apart the weight `value`, or raise a `ConfigError` that names it and says why it cannot be read."""
    reader = _Reader()
    try:
        form = reader.describe(value)
    except Exception as error:  # tensor subclasses and packed objects run code of their own
        raise ConfigError(f"the weight {name!r} cannot be read: {error}") from error
    return Contents(None if form == ["tensor", 0] else encoding.canonical_json(form), reader.tensors)


class _Reader:
    """Describes one weight, and collects its dense tensors."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self._torch: Any = sys.modules.get("torch")
        self._enclosing: list[int] = []

    def describe(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            return ["enum", _name(type(value)), value.name]
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) in self._enclosing:
            return ["cycle", self._enclosing.index(id(value))]
        self._enclosing.append(id(value))
        try:
            return self._tensor(value) if is_tensor(value) else self._other(value)
        finally:
            self._enclosing.pop()

    def _tensor(self, tensor: Any) -> Any:
        torch, kind = self._torch, type(tensor)
        # bitsandbytes points back at the layer that holds the weight, or does not, depending on how it was moved.
        ignored = _MARKS | {"module"} if kind.__module__.startswith("bitsandbytes.") else _MARKS
        attributes = {name: held for name, held in _attributes(tensor).items() if name not in ignored}
        if kind in (torch.Tensor, torch.nn.Parameter):
            # Engines attach loaders and flags to plain tensors. Only attributes that hold data of their own count.
            attributes = {name: held for name, held in attributes.items() if _holds_tensor(held, {id(tensor)})}
            data = self._data(tensor)
            return ["annotated", data, self.describe(attributes)] if attributes else data
        if kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
            with torch._C.DisableTorchFunctionSubclass():
                data = self._data(tensor)
            usual = (torch.Tensor.__torch_function__.__func__, torch.nn.Parameter.__torch_function__)
            if not attributes and getattr(kind.__torch_function__, "__func__", kind.__torch_function__) in usual:
                return data
        elif hasattr(tensor, "__tensor_flatten__"):
            data = self._own_storage(tensor)
        else:
            raise TypeError(f"{_name(kind)} is a tensor subclass that does not list its data in __tensor_flatten__")
        context = None
        if hasattr(tensor, "__tensor_flatten__"):
            inner, context = tensor.__tensor_flatten__()
            attributes |= {name: getattr(tensor, name) for name in inner}
        outside = [str(tensor.dtype), None if tensor.is_nested else list(tensor.shape)]
        return ["subclass", _name(kind), *outside, data, self.describe(attributes), self.describe(context)]

    def _own_storage(self, tensor: Any) -> Any:
        """Describe the bytes of a subclass that intercepts every operation. A mere wrapper has none."""
        storage = tensor.untyped_storage()
        try:
            if not storage.data_ptr():
                return None
        except RuntimeError:
            return None
        plain = self._torch.empty(0, dtype=tensor.dtype, device=storage.device)
        return self._data(plain.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride()))

    def _data(self, tensor: Any) -> Any:
        torch = self._torch
        if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
            raise ValueError("it has not been initialized")
        if tensor.is_meta:
            raise ValueError("it is on the meta device, so it has no data")
        if tensor.is_nested:
            return ["nested", *map(self._data, tensor.unbind())]
        if tensor.is_mkldnn:
            return ["mkldnn", self._data(tensor.to_dense())]
        if parts := _SPARSE_PARTS.get(str(tensor.layout)):
            return [str(tensor.layout), list(tensor.shape), *(self._data(getattr(tensor, part)()) for part in parts)]
        if tensor.is_quantized:
            if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
                scales = [tensor.q_scale(), tensor.q_zero_point()]
            else:
                scales = [
                    tensor.q_per_channel_scales(),
                    tensor.q_per_channel_zero_points(),
                    tensor.q_per_channel_axis(),
                ]
            held = [tensor.dtype, tensor.qscheme(), tensor.shape, tensor.int_repr(), *scales]
            return ["quantized", *map(self.describe, held)]
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise ValueError("its storage has been freed, as sharded training does between steps")
        self.tensors.append(tensor.detach())
        return ["tensor", len(self.tensors) - 1]

    def _other(self, value: Any) -> Any:
        torch, kind = self._torch, type(value)
        if kind in (list, tuple, deque) or (torch and kind is torch.Size):
            return ["list", *map(self.describe, value)]
        if kind is dict:
            keys = sorted(value, key=self._text)
            return ["dict", *([self.describe(key), self.describe(value[key])] for key in keys)]
        if kind in (set, frozenset):
            return ["set", *map(self.describe, sorted(value, key=self._text))]
        if kind in (bytes, bytearray):
            return ["bytes", hashlib.sha256(value).hexdigest()]
        if kind is np.ndarray and not value.dtype.hasobject:
            return ["array", str(value.dtype), list(value.shape), self._array(value)]
        if isinstance(value, types.FunctionType) and "<" in value.__qualname__:  # its name does not say which it is
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            held = [value.__code__, value.__defaults__, value.__kwdefaults__, cells]
            return ["function", _name(value), self.describe(held)]
        if isinstance(value, types.CodeType):
            return ["code", self.describe([value.co_code, value.co_consts, value.co_names])]
        if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            return ["name", _name(value)]
        if torch and isinstance(value, torch.dtype | torch.layout | torch.qscheme | torch.memory_format):
            return ["name", str(value)]
        if torch and isinstance(value, torch.device):
            return ["device"]
        if torch and isinstance(value, torch.ScriptObject):
            return ["packed", self.describe(value.__getstate__())]
        return self._object(value)

    def _object(self, value: Any) -> Any:
        """Describe an object by its attributes, and by what it would be pickled as, which shows what C code holds."""
        reduced = value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return ["name", reduced]
        _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        attributes = _attributes(value)
        if isinstance(state, dict) and all(attributes.get(key, state) is held for key, held in state.items()):
            state = None  # nothing but attributes
        held = [arguments, state, list(items or ()), list(pairs or ()), attributes]
        return ["object", _name(type(value)), *map(self.describe, held)]

    def _array(self, array: Any) -> Any:
        require("digesting an array", "torch")
        import torch

        flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        self.tensors.append(torch.from_numpy(flat if flat.flags.writeable else flat.copy()))
        return ["tensor", len(self.tensors) - 1]

    @staticmethod
    def _text(key: Any) -> str:
        """Return a text to sort keys by, which is the same in every process."""
        reader = _Reader()
        text = encoding.canonical_json(reader.describe(key))
        if reader.tensors:
            raise TypeError("it has tensors in a set or as keys, where they have no order")
        return text


def _name(code: Any) -> str:
    return f"{code.__module__}.{code.__qualname__}"


def _attributes(value: Any) -> dict[str, Any]:
    """Return an object's `__dict__` and slots."""
    slots = [
        name
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, types.MemberDescriptorType) and hasattr(value, name)
    ]
    return dict(getattr(value, "__dict__", {})) | {name: getattr(value, name) for name in slots}


def _holds_tensor(value: Any, seen: set[int]) -> bool:
    if id(value) in seen or (callable(value) and not is_tensor(value)) or isinstance(value, types.ModuleType):
        return False
    seen.add(id(value))
    if is_tensor(value) or isinstance(value, np.ndarray):
        return True
    if not isinstance(value, list | tuple | deque | set | frozenset):
        value = (value if isinstance(value, Mapping) else _attributes(value)).values()
    return any(_holds_tensor(member, seen) for member in value)
