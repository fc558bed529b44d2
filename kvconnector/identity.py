"""ModelIdentity: a model named by its content, never by its name or path."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kvconnector import checkpoint, fingerprint
from kvconnector.encoding import canonical_json
from kvconnector.errors import ConfigError
from kvconnector.settings import Settings

# Only what is known to leave KV alone is dropped: an unknown key may cost a miss, but never a wrong hit.
_IRRELEVANT = frozenset(
    {
        "_attn_implementation_autoset",
        "_commit_hash",
        "_name_or_path",
        "base_model_name_or_path",
        "id2label",
        "initializer_range",
        "label2id",
        "name_or_path",
        "output_attentions",
        "output_hidden_states",
        "peft_version",
        "return_dict",
        "task_specific_params",
        "transformers.js_config",
        "transformers_version",
        "use_cache",
    }
)


@dataclass(frozen=True)
class ModelIdentity:
    """`weights` is any digest or version that changes when the weights do, and `config` the same for the rest.

    `name` only labels the model for people. It is no part of any key.
    """

    weights: str
    config: str = field(default="", repr=False)
    name: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.weights, str) or not self.weights.strip():
            raise ValueError(f"weights must be a digest or a version, as a non-empty string, not {self.weights!r}")
        if not isinstance(self.config, str) or not isinstance(self.name, str):
            raise ValueError("config and name must be strings")

    @classmethod
    def from_pretrained(
        cls, path_or_hub_id: str | os.PathLike[str], *, revision: str | None = None, **settings: Any
    ) -> ModelIdentity:
        """Identify the model or LoRA adapter in a folder, or on the Hugging Face Hub, which may download it.

        `settings` override the environment as in `connect`; `fingerprint` and `weights_version` matter here.
        """
        chosen = Settings.load(**settings)
        if not isinstance(path_or_hub_id, str | os.PathLike):
            raise ValueError(f"a model is named by a path or a Hub id, not by {path_or_hub_id!r}")
        name = os.fspath(path_or_hub_id)
        folder = checkpoint.locate(name, revision)
        digests = checkpoint.tensor_digests(folder, full=chosen.fingerprint == "full")
        return cls(_weights(digests, chosen, repr(name)), _relevant(checkpoint.configuration(folder)), name)

    @classmethod
    def from_tensors(
        cls, tensors: Mapping[str, Any], *, config: Mapping[str, Any] | None = None, name: str = "", **settings: Any
    ) -> ModelIdentity:
        """Identify a model by the named weights that it holds in memory, and by its configuration as plain data."""
        chosen = Settings.load(**settings)
        digests = fingerprint.of_tensors(tensors, full=chosen.fingerprint == "full")
        return cls(_weights(digests, chosen, "the given tensors"), _relevant(config or {}), name)


def _weights(digests: list[bytes], settings: Settings, source: str) -> str:
    if digests:
        return fingerprint.combine(digests, settings.weights_version)
    if settings.weights_version is None:
        raise ConfigError(
            f"no weights can be read from {source} (safetensors and PyTorch files can be): "
            "set KVC_WEIGHTS_VERSION to a value that changes whenever the weights do"
        )
    return f"version:{settings.weights_version}"


def _relevant(config: Mapping[str, Any]) -> str:
    try:
        text = json.dumps(dict(config))
    except TypeError as error:
        raise ValueError(f"config must be plain JSON data: {error}") from None
    return canonical_json(json.loads(text, object_hook=lambda given: {k: given[k] for k in given.keys() - _IRRELEVANT}))
