"""Finds the edits to a model's structure that neither its configuration nor its weights show."""

import copy
import logging
from typing import Any

import torch
import transformers

logger = logging.getLogger("kvconnector")


class Edits:
    """Compares `model` with a twin: a second model that is built from the same configuration on the meta device.

    This finds tied parameters, layers that were replaced by another class, and changed float attributes such as a
    scale. Integers and flags are ignored, because models keep their running state in those.
    """

    def __init__(self, model: Any) -> None:
        pretrained = (module for module in model.modules() if isinstance(module, transformers.PreTrainedModel))
        self._model = next(pretrained, model)
        twin = _twin(self._model)
        self._usual, self._usual_ties = (_structure(twin), _ties(twin)) if twin else ({}, {})

    def read(self) -> dict[str, Any]:
        """Return what differs from the twin, by path. For an ordinary model that is nothing."""
        changed = {path: value for path, value in _structure(self._model).items() if self._differs(path, value)}
        return changed | dict(_ties(self._model).items() - self._usual_ties.items())

    def _differs(self, path: str, value: Any) -> bool:
        # transformers swaps in its own layers for quantization, which the configuration already covers.
        return self._usual.get(path, value) != value and not str(value).startswith("transformers.integrations.")


def _twin(model: Any) -> Any:
    if not type(model).__module__.startswith("transformers.models."):
        return None  # the constructor of other code may download or allocate
    try:
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            return type(model)(copy.deepcopy(model.config))
    except Exception as error:  # noqa: BLE001 - the model's own code
        logger.debug("%s cannot be built without memory: %r", type(model).__name__, error)
        return None


def _structure(model: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        # `attributes.find` covers the layers of other packages.
        if (kind := type(module)).__module__.startswith(("torch.nn.modules.", "transformers.")):
            found[f"{path}.__class__"] = f"{kind.__module__}.{kind.__qualname__}"
            found.update((f"{path}.{name}", value) for name, value in vars(module).items() if type(value) is float)
    return found


def _ties(model: Any) -> dict[str, str]:
    """Map each further path of a tied parameter to its first. The output layer is skipped, as it cannot affect KV."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    heads = {path for path, module in model.named_modules() if module is head}
    firsts: dict[int, str] = {}
    return {
        f"{path}.__tied__": first
        for path, weight in model.named_parameters(remove_duplicate=False)
        if (first := firsts.setdefault(id(weight), path)) != path and path.rpartition(".")[0] not in heads
    }
