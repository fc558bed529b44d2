"""Identifies the model that vLLM is serving, by its weights and by the options that change its KV."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vllm.logger import init_logger

import kvconnector as kvc
from kvconnector.settings import Settings
from kvconnector_vllm.key_scheme import config_with_draft, model_config
from kvconnector_vllm.worker import checkpoints

logger = init_logger("vllm.kvconnector")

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
    """Return the identity of the model, joined with that of a draft model whose layers share the cache.

    This does not wait for the weights' digest. Raises `ConfigError` if the weights cannot be identified.
    """
    target = _identity(config, config.model_config, config.load_config, checkpoints.running_model(), overrides)
    speculation = config.speculative_config
    if speculation is None or not (speculation.use_eagle() or speculation.uses_draft_model()):
        return target
    load_config = speculation.draft_load_config or config.load_config
    draft = _identity(config, speculation.draft_model_config, load_config, None, overrides)
    method, lookahead = speculation.method, config.num_prefill_lookahead_tokens

    def join(target: kvc.ModelIdentity, draft: kvc.ModelIdentity) -> kvc.ModelIdentity:
        weights = json.dumps([target.weights, draft.weights])
        return kvc.ModelIdentity(
            weights, config_with_draft(target.config, draft.config, method, lookahead), target.name
        )

    return kvc.ModelIdentity.derived(join, target, draft)


def _identity(
    config: Any, model: Any, load_config: Any, instance: Any, overrides: Mapping[str, Any]
) -> kvc.ModelIdentity:
    load_format = str(load_config.load_format).lower()
    options = {name: getattr(model, name) for name in _MODEL_OPTIONS}
    options["load_format"] = None if load_format in _SAFETENSORS_FORMATS else load_format
    options["hf_config"] = model.hf_config.to_dict()  # after --hf-overrides
    if not _FIXED_ROPES.issuperset(_rope_types(options["hf_config"])):
        options["max_model_len"] = model.max_model_len  # LongRoPE picks its factors by it
    if model.multimodal_config is not None:
        options.update((name, getattr(model.multimodal_config, name)) for name in _MEDIA_OPTIONS)
    if load_format in _FOLDER_FORMATS and not model.model_weights and not Path(model.model).is_file():
        sources = checkpoints.loaded_by(model, load_config, instance)
        stored = [_of_checkpoint(source, config.instance_id, overrides) for source in sources]
        if model.multimodal_config is not None:
            files = sources[0].folder.glob("*processor_config.json")
            options["processors"] = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
    elif version := Settings.load(**overrides).weights_version:
        stored = [kvc.ModelIdentity(f"version:{version}")]
    else:
        raise kvc.ConfigError(
            f"the weights of {model.model!r} (load format {load_format}) do not come from a model folder: "
            "set KVC_WEIGHTS_VERSION to a value that changes whenever they do"
        )
    plain = json.loads(json.dumps(options, default=_plain))
    # `from_tensors` drops the entries that do not affect KV, such as the model's path. Only the core lists them.
    relevant = kvc.ModelIdentity.from_tensors({}, config=plain, weights_version="none").config

    def join(first: kvc.ModelIdentity, *others: kvc.ModelIdentity) -> kvc.ModelIdentity:
        weights = json.dumps([part.weights for part in (first, *others)]) if others else first.weights
        return kvc.ModelIdentity(weights, model_config(first.config, relevant), model.model)

    return kvc.ModelIdentity.derived(join, *stored)


def _of_checkpoint(source: checkpoints.Checkpoint, instance_id: str, overrides: Mapping[str, Any]) -> kvc.ModelIdentity:
    identity = kvc.ModelIdentity.from_pretrained(source.folder, files=source.files, **overrides)
    # An instance id starts with the time at which vLLM was configured, which is before it loads any weights.
    if (started := re.match(r"[0-9]{19}", instance_id)) and source.changed_since(int(started[0])):
        logger.warning(
            "The files in %r changed while vLLM was starting, so this engine shares KV with no other: restart it.",
            str(source.folder),
        )
        return kvc.ModelIdentity(f"changed during the start of {instance_id}")
    return identity


def _rope_types(config: object) -> Iterator[str]:
    for key, value in config.items() if isinstance(config, dict) else ():
        yield from [str(value)] if key == "rope_type" else _rope_types(value)


def _plain(value: object) -> object:
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)
