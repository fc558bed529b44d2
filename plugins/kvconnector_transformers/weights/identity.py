"""Computes the identity of a model in memory, and keeps it up to date as the model changes."""

import json
from contextlib import AbstractContextManager
from typing import Any

import torch

import kvconnector as kvc
from kvconnector.settings import Settings
from kvconnector_transformers.weights import offload
from kvconnector_transformers.weights.packed import Packed
from kvconnector_transformers.weights.state import State


class Weights:
    """Identifies `model`, a transformers model or a `PeftModel`. `settings` are those of `kvconnector.connect`.

    `identity` covers the configuration, every weight however it is held, and the state of PEFT adapters. Raises
    `ConfigError` for a weight that cannot be read. accelerate's offloading needs no exception from a check for forward
    hooks, because it replaces `forward` and registers none.
    """

    def __init__(self, model: Any, settings: dict[str, Any]) -> None:
        self._model, self._settings = model, settings
        self._sampled = Settings.load(**settings).fingerprint == "sampled"
        _check_adapters(model)
        self._state, self._packed = State(model), Packed()
        self._samples: kvc.ModelIdentity | None = None
        self._versions: list[tuple[int, int]] = []
        self._sparse_edits = False
        self.identity = self._identify()

    def refresh(self) -> bool:
        """Read the model again, update `identity`, and return whether it has changed. Call it before each `generate`.

        Raises `ConfigError` if a weight can no longer be read.
        """
        before, self.identity = self.identity, self._identify()
        return self.identity != before

    def generating(self) -> AbstractContextManager[None]:
        """Return a context to run the model in. A position table that grows inside it does not change `identity`."""
        return self._state.running()

    def _identify(self) -> kvc.ModelIdentity:
        model = self._model
        _check_adapters(model)
        weights = offload.with_offloaded(model, self._packed.summarized(self._state.read()))
        config = json.loads(model.config.to_json_string(use_diff=False))

        def digest(**overrides: Any) -> kvc.ModelIdentity:
            name = str(model.config.name_or_path)
            return kvc.ModelIdentity.from_tensors(weights, config=config, name=name, **self._settings | overrides)

        if not self._sampled:
            return digest()  # reads every byte, but hashes only the tensors that have changed
        samples, versions = digest(), [_version(weight) for weight in model.parameters()]
        if (samples, versions) == (self._samples, self._versions):
            return self.identity
        # After an edit that the samples missed, such as to a few embeddings, only a full digest tells the versions
        # apart.
        self._sparse_edits |= samples == self._samples
        identity = digest(fingerprint="full") if self._sparse_edits else samples
        self._samples, self._versions = samples, versions
        return identity


def _version(weight: torch.Tensor) -> tuple[int, int]:
    dense = type(weight) is torch.nn.Parameter and weight.layout == torch.strided
    return weight.data_ptr() if dense else 0, 0 if weight.is_inference() else weight._version


def _check_adapters(model: Any) -> None:
    """Raise `ConfigError` for a PEFT method with which KV depends on more than the weights and earlier tokens."""
    for name, config in (getattr(model, "peft_config", None) or {}).items():
        if config.is_prompt_learning:
            cause = "puts virtual tokens before the prompt"
        elif getattr(config, "alora_invocation_tokens", None):
            cause = "is activated by tokens later in the prompt"
        elif config.peft_type == "XLORA":
            cause = "mixes its experts in a pass of its own over the prompt"
        else:
            continue
        raise kvc.ConfigError(f"{type(model).__name__} cannot use kvconnector: its PEFT adapter {name!r} {cause}")
