"""Finds the edits to a model's structure that neither its configuration nor its weights show."""

import copy
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers

from kvconnector_transformers.weights import attributes, code

logger = logging.getLogger("kvconnector")

# transformers' own methods, such as `resize_token_embeddings`, leave these unlike a new model's. The shapes of the
# weights or the layout already cover them, or they matter only in training.
_COVERED = frozenset(
    {
        "_attn_implementation",
        "_gradient_checkpointing_func",
        "gradient_checkpointing",
        "name_or_path",
        "num_embeddings",
        "out_features",
        "vocab_size",
        "vocab_size_per_layer_input",
    }
)
_PLAIN = (bool, int, float, str, type(None))
# The configuration covers the layers that transformers swaps in for quantization.
_SWAPPED_IN = "transformers.integrations."


class Edits:
    """Compares `model` with a twin: a second model that is built from the same configuration on the meta device.

    This finds tied parameters, and layers and attributes that were changed, added or removed. If no twin can be built,
    everything counts as added. An attribute that the layer's own `forward` assigns is running state, and is ignored
    unless it is a float.
    """

    def __init__(self, model: Any) -> None:
        pretrained = (module for module in model.modules() if isinstance(module, transformers.PreTrainedModel))
        self._model = next(pretrained, model)
        twin = _twin(self._model)
        self._usual, self._usual_ties = ({}, {}) if twin is None else (_structure(twin), _ties(twin))

    def read(self) -> dict[str, Any]:
        """Return what differs from the twin, by path. For an ordinary model that is nothing."""
        found, skipped = dict(_ties(self._model).items() - self._usual_ties.items()), set()
        layers = _structure(self._model)
        for path in sorted(layers.keys() | self._usual.keys()):  # a parent sorts before its children
            layer, usual = layers.get(path, {"__class__": "removed"}), self._usual.get(path, {})
            if layer == usual:
                continue
            if path.rpartition(".")[0] in skipped or layer.get("__class__", "").startswith(_SWAPPED_IN):
                skipped.add(path)
            elif layer:
                found.update((f"{path}.{name}", value) for name, value in _differences(layer, usual))
        return found


def _differences(layer: dict[str, str], usual: dict[str, str]) -> Iterator[tuple[str, str]]:
    for name in layer.keys() | usual.keys():
        # Loading and training attach their records to a model, and to the models inside it.
        record = "__model__" in usual and name not in usual and not name.endswith("()")
        if layer.get(name) != usual.get(name) and not record:
            yield name, layer.get(name, "removed")


def _twin(model: Any) -> Any:
    try:
        with torch.random.fork_rng(devices=[]), torch.device("meta"):  # as `from_pretrained` builds it
            return type(model)(copy.deepcopy(model.config))
    except Exception as error:  # noqa: BLE001 - the model's own code
        logger.debug("%s cannot be built without memory: %r", type(model).__name__, error)
        return None


def _structure(model: Any) -> dict[str, dict[str, str]]:
    """Describe each layer by its path. The description is empty for a layer that `attributes.find` covers."""
    layers = {
        path.replace("._orig_mod", "").removeprefix("_orig_mod."): module  # `torch.compile` adds that step
        for path, module in model.named_modules(remove_duplicate=False)
        if "parametrizations" not in path.split(".")
    }
    known = {id(module): f"module {path}" for path, module in layers.items()} | dict(_configs(model.config, "config"))
    return {
        path: dict(_describe(module, known)) if attributes.is_configured(module, model) else {}
        for path, module in layers.items()
    }


def _configs(config: Any, path: str) -> Iterator[tuple[int, str]]:
    yield id(config), path
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            yield from _configs(value, f"{path}.{name}")


def _describe(module: torch.nn.Module, known: dict[int, str]) -> Iterator[tuple[str, str]]:
    kind = attributes.class_of(module)
    yield "__class__", f"{kind.__module__}.{kind.__qualname__}"
    if isinstance(module, transformers.PreTrainedModel):
        yield "__model__", ""
    if isinstance(module, torch.nn.Sequential | torch.nn.ModuleDict):
        yield "__order__", repr(list(module._modules))
    state = code.assigned_by_forward(kind)
    for name in vars(module).keys() - attributes.BOOKKEEPING - _COVERED:
        value = vars(module)[name]
        if name == "padding_idx" and isinstance(module, torch.nn.Embedding | transformers.PreTrainedModel):
            continue  # it affects only gradients, and users often set `pad_token_id` after loading
        if attributes.is_replaced_method(module, name):
            if name != "forward" and code.is_foreign(value):  # with such a `forward`, calls run without the store
                yield f"{name}()", _text(value, known)
        elif name not in state or type(value) is float:
            yield name, _text(value, known)


def _text(value: Any, known: dict[int, str]) -> str:
    if type(value) in _PLAIN:
        return repr(value)
    if id(value) in known:
        return known[id(value)]
    if isinstance(value, transformers.PretrainedConfig):  # a copy for one layer
        value = {name: held for name, held in vars(value).items() if not name.startswith("_") and name != "dtype"}
    elif not callable(value) and not isinstance(value, Mapping | list | tuple | set | frozenset | attributes.Scalar):
        return type(value).__qualname__  # such objects fill caches of their own, and `attributes.find` reads tensors
    return repr(attributes.scalars(value, known))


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
