"""The identity of the model that vLLM is serving: its weights, and the options that change its KV."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import kvconnector as kvc
from kvconnector.settings import Settings

_SAFETENSORS_FORMATS = {"auto", "fastsafetensors", "hf", "instanttensor", "runai_streamer", "safetensors"}
_FOLDER_FORMATS = _SAFETENSORS_FORMATS | {"bitsandbytes", "mistral", "runai_streamer_sharded", "sharded_state"}
_MODEL_OPTIONS = (
    "disable_sliding_window",
    "dtype",
    "model_class_overrides",
    "model_impl",
    "quantization",
    "quantization_config",
)
_MEDIA_OPTIONS = (
    "media_io_kwargs",
    "mm_encoder_attn_dtype",
    "mm_processor_kwargs",
    "video_pruning_method",
    "video_pruning_rate",
)
_FIXED_ROPES = {"default", "linear", "llama3", "mrope", "yarn", "deepseek_yarn"}


def served_model(config: Any, overrides: Mapping[str, Any]) -> kvc.ModelIdentity:
    """Identify the model together with its draft, where a draft's layers share the cache."""
    target, speculation = _identity(config.model_config, config.load_config, overrides), config.speculative_config
    if speculation is None or not (speculation.use_eagle() or speculation.uses_draft_model()):
        return target
    load_config = speculation.draft_load_config or config.load_config
    draft = _identity(speculation.draft_model_config, load_config, overrides)
    options = [target.config, draft.config, speculation.method, config.num_prefill_lookahead_tokens]
    return kvc.ModelIdentity(json.dumps([target.weights, draft.weights]), json.dumps(options), target.name)


def _identity(model: Any, load_config: Any, overrides: Mapping[str, Any]) -> kvc.ModelIdentity:
    load_format = str(load_config.load_format).lower()
    options = {name: getattr(model, name) for name in _MODEL_OPTIONS}
    options["load_format"] = None if load_format in _SAFETENSORS_FORMATS else load_format
    options["hf_config"] = model.hf_config.to_dict()  # after --hf-overrides
    if not _FIXED_ROPES.issuperset(_rope_types(options["hf_config"])):
        options["max_model_len"] = model.max_model_len  # LongRoPE picks its factors by it
    if model.multimodal_config is not None:
        options.update((name, getattr(model.multimodal_config, name)) for name in _MEDIA_OPTIONS)
    if load_format in _FOLDER_FORMATS and not model.model_weights and not Path(model.model).is_file():
        source = _source(model, load_config)
        stored = kvc.ModelIdentity.from_pretrained(source, revision=model.revision, **overrides)
        if model.multimodal_config is not None:
            files = Path(source).glob("*processor_config.json")
            options["processors"] = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
    elif version := Settings.load(**overrides).weights_version:
        stored = kvc.ModelIdentity(f"version:{version}")
    else:
        raise kvc.ConfigError(
            f"the weights of {model.model!r} (load format {load_format}) do not come from a model folder: "
            "set KVC_WEIGHTS_VERSION to a value that changes whenever they do"
        )
    plain = json.loads(json.dumps(options, default=_plain))
    # Only the core knows which entries of a configuration, such as its path, leave KV alone.
    relevant = kvc.ModelIdentity.from_tensors({}, config=plain, weights_version="none").config
    return kvc.ModelIdentity(stored.weights, json.dumps([stored.config, relevant]), model.model)


def _source(model: Any, load_config: Any) -> str:
    """Return the folder that vLLM has just loaded. The Hub may have moved on, or be out of reach."""
    if Path(model.model).is_dir():
        return str(model.model)
    from huggingface_hub import try_to_load_from_cache

    for name in ("model.safetensors.index.json", "model.safetensors", "consolidated.safetensors"):
        found = try_to_load_from_cache(model.model, name, cache_dir=load_config.download_dir, revision=model.revision)
        if isinstance(found, str):
            return str(Path(found).parent)
    return str(model.model)


def _rope_types(config: object) -> Iterator[str]:
    for key, value in config.items() if isinstance(config, dict) else ():
        yield from [str(value)] if key == "rope_type" else _rope_types(value)


def _plain(value: object) -> object:
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)
