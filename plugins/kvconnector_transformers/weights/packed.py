"""Digests the packed parameters of torch's quantized layers.

Each is digested only once, because unpacking takes as long as dozens of decode steps.
"""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import kvconnector as kvc


class Packed:
    """Remembers a summary of each packed object that a model holds.

    Python cannot reach the packed bytes: loading other weights into a layer makes a new object. Only the tensors that
    the object shares with Python, such as its bias, can be edited, so those are read again each time.
    """

    def __init__(self) -> None:
        self._known: dict[str, tuple[torch.ScriptObject, Any]] = {}

    def summarized(self, weights: dict[str, Any]) -> dict[str, Any]:
        """Return `weights` with each packed object replaced by its digest and the tensors that it shares."""
        known = {name: pair for name, pair in self._known.items() if weights.get(name) is pair[0]}
        for name, value in weights.items():
            if name not in known and _is_packed(value):
                digest = kvc.ModelIdentity.from_tensors({name: value}, fingerprint="full").weights
                known[name] = value, [digest, _shared(value)]
        self._known = known
        return weights | {name: summary for name, (_, summary) in known.items()}


def _is_packed(value: Any) -> bool:
    if not isinstance(value, torch.ScriptObject):
        return False
    return bool(value._type().qualified_name().startswith("__torch__.torch.classes.quantized."))


def _shared(packed: Any) -> list[torch.Tensor]:
    """Return the tensors that `packed` shares with Python: those at the same address in two unpacked states."""
    pairs = zip(tree_leaves(packed.__getstate__()), tree_leaves(packed.__getstate__()), strict=True)
    return [one for one, other in pairs if isinstance(one, torch.Tensor) and one.data_ptr() == other.data_ptr()]
