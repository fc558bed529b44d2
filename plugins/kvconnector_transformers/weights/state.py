"""Separates a model's weights from the state that its own forward pass leaves on its modules.

State is treated as a weight, which at worst costs a miss, unless running the model shows that it can be ignored. That
holds for scratch tensors, which each pass replaces without reading them, and for position tables that grow.
"""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from kvconnector_transformers.weights import attributes
from kvconnector_transformers.weights.edits import Edits

logger = logging.getLogger("kvconnector")


@dataclass(frozen=True)
class _Growth:
    """A table that the model has extended itself. While it equals `latest`, the identity uses `first` instead."""

    first: Any
    latest: Any


class _Reads(TorchFunctionMode):
    """Collects the ids of the tensors that torch functions are given."""

    def __init__(self) -> None:
        self.ids: set[int] = set()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ids.update(map(id, tree_leaves((args, kwargs))))
        return func(*args, **kwargs or {})


class State:
    """Reads the weights of `model` before each call, and remembers which of its attributes are not weights."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._tested: set[str] = set()
        self._scratch: set[str] = set()
        self._grown: dict[str, _Growth] = {}
        self._ordinary = False
        self._edits = Edits(model)
        if attributes.find(model).custom_code:
            self._run_first_pass()

    def read(self) -> dict[str, Any]:
        """Return the parameters, the buffers, the other tensors by path, and the options."""
        found = attributes.find(self._model)
        if found.tensors.keys() - self._tested:
            found = self._run_first_pass()
        elif self._scratch:  # after an edit to the model, a scratch tensor may have become a weight
            found = self._find_scratch(found)
        self._ordinary = not (found.tensors or found.options)
        buffers = dict(self._model.named_buffers())
        self._forget_edited(buffers | found.tensors | found.options)

        def counted(values: dict[str, Any]) -> dict[str, Any]:
            kept = {path: value for path, value in values.items() if path not in self._scratch}
            return kept | {path: growth.first for path, growth in self._grown.items() if path in kept}

        return (
            dict(self._model.named_parameters())
            | counted(buffers)
            | counted(found.tensors)
            | _folded(self._edits.read() | counted(found.options))
        )

    @contextmanager
    def running(self) -> Iterator[None]:
        """Record the tables that grow inside this context. Only the model's own code may run in it."""
        self._forget_edited(before := self._values())
        yield
        after = self._values()
        tables = [path for path, table in before.items() if _extends(after.get(path), table)]
        if not tables or not self._run():
            return
        again = self._values()
        # A tensor that grows with every pass holds earlier inputs, so it is not a position table.
        latest = {path: after[path].clone() for path in tables if _equal(after[path], again.get(path))}
        lengths = {(path.rpartition(".")[0], length) for path, table in latest.items() for length in table.shape}
        for path, value in after.items():  # the attribute in which a module keeps its table's length
            if type(value) is type(before.get(path)) is int and (path.rpartition(".")[0], value) in lengths:
                latest[path] = value
        for path, value in latest.items():
            self._grown[path] = _Growth(self._grown[path].first if path in self._grown else before[path], value)

    def _values(self) -> dict[str, Any]:
        found = attributes.Attributes() if self._ordinary else attributes.find(self._model)
        return dict(self._model.named_buffers()) | found.tensors | found.options

    def _forget_edited(self, values: dict[str, Any]) -> None:
        self._grown = {path: growth for path, growth in self._grown.items() if _equal(growth.latest, values.get(path))}

    def _run_first_pass(self) -> attributes.Attributes:
        """Run the model once, so that it does any lazy set-up such as repacking, and return its attributes."""
        self._run()
        return self._find_scratch(attributes.find(self._model))

    def _find_scratch(self, before: attributes.Attributes) -> attributes.Attributes:
        """Note the tensors that a pass replaces without having read them, and return what the model then holds."""
        self._scratch = set()
        if not before.tensors:
            return before
        with _Reads() as reads:
            if not self._run():
                return before
        after = attributes.find(self._model)
        for path, tensor in before.tensors.items():
            replaced = after.tensors.get(path, tensor) is not tensor
            if replaced and type(tensor) is torch.Tensor and id(tensor) not in reads.ids:
                self._scratch.add(path)
        self._tested |= before.tensors.keys() | after.tensors.keys()
        return after

    def _run(self) -> bool:
        """Run the model on two tokens, and say whether that worked."""
        if self._model.training:  # a pass would update statistics and draw random numbers
            return False
        device = "cpu" if self._model.device.type == "meta" else self._model.device
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                self._model(input_ids=torch.tensor([[3, 4]], device=device), use_cache=False)
        except Exception as error:  # noqa: BLE001
            logger.debug("%s failed on two tokens, so all its state counts: %r", type(self._model).__name__, error)
            return False
        return True


def _folded(options: dict[str, Any]) -> dict[str, Any]:
    """Join the scalar options into one JSON text, which is quicker to digest. A large adapter has thousands."""
    plain = {path: value for path, value in options.items() if type(value) in (bool, int, float, str)}
    others = {path: value for path, value in options.items() if path not in plain}
    return others | ({"<options>": json.dumps(plain, sort_keys=True)} if plain else {})


def _is_dense(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided and not (value.is_meta or value.is_quantized)


def _equal(one: Any, other: Any) -> bool:
    if _is_dense(one) and _is_dense(other):
        return (one.dtype, one.device) == (other.dtype, other.device) and torch.equal(one, other)
    return type(one) is type(other) is int and one == other


def _extends(table: Any, before: Any) -> bool:
    """Say whether `table` is larger than `before`, and starts with it."""
    if table is before or not (_is_dense(table) and _is_dense(before)):
        return False
    if table.ndim != before.ndim or not 0 < before.numel() < table.numel():
        return False
    return _equal(table[tuple(map(slice, before.shape))], before)
