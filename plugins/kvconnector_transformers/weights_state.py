"""Tells a model's weights from the state that its own forward pass leaves on its modules.

State counts as a weight, which can only cost a miss, unless the model's behaviour shows that it need not.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from kvconnector_transformers import weights_attributes

logger = logging.getLogger("kvconnector")


@dataclass(frozen=True)
class _Growth:
    """A value that the model has extended itself. `first` stands for it for as long as it equals `latest`."""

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
    """Reads one model from call to call, and remembers which of its attributes are not weights."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._tested: set[str] = set()
        self._scratch: set[str] = set()
        self._grown: dict[str, _Growth] = {}
        self._last: dict[str, Any] = {}

    def read(self) -> dict[str, Any]:
        """Return the parameters, the buffers, the other tensors by path, and the options as one more entry."""
        found = weights_attributes.find(self._model)
        if found.tensors.keys() - self._tested:
            found = self._settle()
        buffers = dict(self._model.named_buffers())
        self._last = buffers | found.tensors | found.options
        self._grown = {path: seen for path, seen in self._grown.items() if _equal(seen.latest, self._last.get(path))}

        def counted(values: dict[str, Any]) -> dict[str, Any]:
            kept = {path: value for path, value in values.items() if path not in self._scratch}
            return kept | {path: growth.first for path, growth in self._grown.items() if path in kept}

        weights = dict(self._model.named_parameters()) | counted(buffers) | counted(found.tensors)
        return weights | ({"<options>": counted(found.options)} if found.options else {})

    def accept_growth(self) -> None:
        """Note the tables that have been extended since `read`, when only the model has run in between."""
        if not any(isinstance(value, torch.Tensor) for value in self._last.values()):
            return
        now = self._values()
        tables = [path for path, before in self._last.items() if _extends(now.get(path), before)]
        if not tables or not self._run():
            return
        again = self._values()
        # What grows with every pass is a memory of earlier inputs, and not a table of positions.
        tables = [path for path in tables if _equal(now[path], again.get(path))]
        lengths = {length for path in tables for length in now[path].shape}
        counters = [path for path, value in now.items() if type(value) is int and value in lengths]
        owners = {path.rpartition(".")[0] for path in tables}
        for path in tables + [path for path in counters if path in self._last and path.rpartition(".")[0] in owners]:
            first = self._grown[path].first if path in self._grown else self._last[path]
            self._grown[path] = _Growth(first, now[path].clone() if path in tables else now[path])

    def _values(self) -> dict[str, Any]:
        found = weights_attributes.find(self._model)
        return dict(self._model.named_buffers()) | found.tensors | found.options

    def _settle(self) -> weights_attributes.Attributes:
        """Let the model do what it leaves to its first pass, such as repacking, and find its scratch tensors.

        Those are the ones that a second pass replaces without having read them.
        """
        self._run()
        before = weights_attributes.find(self._model)
        with _Reads() as reads:
            self._run()
        after = weights_attributes.find(self._model)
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
            with torch.no_grad():
                self._model(input_ids=torch.tensor([[3, 4]], device=device), use_cache=False)
        except Exception as error:  # noqa: BLE001
            logger.debug("%s failed on two tokens, so all its state counts: %r", type(self._model).__name__, error)
            return False
        return True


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
