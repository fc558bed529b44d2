"""Names the model that this SGLang process serves, by content."""

import hashlib
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from sglang.srt.runtime_context import get_exec, get_lora, get_model, get_spec

import kvconnector as kvc
from kvconnector.settings import Settings

# With any other --load-format, the files under --model-path need not be the weights in use.
_FROM_FILES = frozenset(
    {
        "auto",
        "bitsandbytes",
        "fastsafetensors",
        "instanttensor",
        "layered",
        "mistral",
        "npcache",
        "pt",
        "runai_streamer",
        "safetensors",
        "sharded_state",
    }
)
# Options that change what is computed from the same files, or how it is encoded in a page.
_MODEL_OPTIONS = (
    "context_length",
    "dtype",
    "indexer_kv_cache_dtype",
    "inkling2_loop_num_passes",
    "inkling2_loop_share_cache",
    "is_embedding",
    "json_model_override_args",
    "kv_cache_dtype",
    "model_config_parser",
    "model_impl",
    "modelopt_quant",
    "qsa_indexer_dtype",
    "quantization",
    "training_free_loop",
)
_KERNEL_OPTIONS = (
    "attention_backend",
    "decode_attention_backend",
    "enable_deepseek_v4_fp4_indexer",
    "enable_dsa_fp4_indexer",
    "enable_fp4_indexer",
    "enable_precise_embedding_interpolation",
    "prefill_attention_backend",
    "prefill_kv_cache_dequant_dtype",
)
_STATE_OPTIONS = ("enable_int8_mamba_checkpoint", "linear_attn_backend", "mamba_backend", "mamba_ssm_dtype")
_DRAFT_OPTIONS = ("speculative_algorithm", "speculative_draft_kv_cache_dtype", "speculative_draft_model_quantization")
_FEATURE_OPTIONS = ("enable_decoder_swa_bounded_replay", "enable_encoder_swa_bounded_replay")


def served_model(update: str | None = None) -> kvc.ModelIdentity:
    """Identify the weights, and all else in the server's options that decides the KV of a page key.

    `update` is the name of a change made to the weights in memory.
    """
    model, draft = get_model(), get_spec()
    target = _checkpoint(model.model_path, model.revision, model.load_format)
    facts: dict[str, Any] = {"config": target.config, "update": update, **_other_sources()}
    for options, names in (
        (model, _MODEL_OPTIONS),
        (get_exec().kernel, _KERNEL_OPTIONS),
        (get_exec().mamba, _STATE_OPTIONS),
        (draft, _DRAFT_OPTIONS),
        (get_exec().features, _FEATURE_OPTIONS),
        (get_exec().comm, ("enable_quant_communications",)),
        (get_exec().dllm, ("dllm_algorithm",)),
        (get_exec().moe, ("kt_method", "kt_num_gpu_experts")),
    ):
        facts.update((name, getattr(options, name, None)) for name in names)
    if model.quantization_param_path:
        facts["scales"] = hashlib.sha256(Path(model.quantization_param_path).read_bytes()).hexdigest()
    if path := draft.speculative_draft_model_path:
        load_format = draft.speculative_draft_load_format or model.load_format
        facts["draft"] = _content(_checkpoint(path, draft.speculative_draft_model_revision, load_format))
    # Page keys know an adapter given at launch only by its name and path. One loaded later gets a random id.
    facts["adapters"] = {
        adapter.lora_name: _content(_checkpoint(adapter.lora_path, None, "auto"))
        for adapter in get_lora().lora_paths or ()
    }
    return replace(target, config=json.dumps(facts, sort_keys=True, default=str))


def updated_model(earlier: kvc.ModelIdentity, update: str | None, reloaded: bool) -> kvc.ModelIdentity:
    """Identify new weights. SGLang reads nothing else again, whatever the files now say."""
    model = get_model()
    target = _checkpoint(model.model_path, model.revision, model.load_format)
    facts = json.loads(earlier.config) | {"update": update}
    if reloaded and "draft" in facts:  # an update from disk fills the draft model from the target's files
        facts["draft"][0] = target.weights
    return replace(target, config=json.dumps(facts, sort_keys=True))


def _other_sources() -> dict[str, str]:
    """Name the places besides the model path that weights or configuration come from."""
    model = get_model()
    sources = {
        "--decrypted-config-file": model.decrypted_config_file,
        "--decrypted-draft-config-file": model.decrypted_draft_config_file,
        "--kt-weight-path": get_exec().moe.kt_weight_path,
        "--modelopt-checkpoint-restore-path": model.modelopt_checkpoint_restore_path,
    }
    given = {flag: path for flag, path in sources.items() if path}
    if given and Settings.load().weights_version is None:
        raise kvc.ConfigError(
            f"what {' and '.join(given)} loads cannot be fingerprinted: "
            "set KVC_WEIGHTS_VERSION to a value that changes whenever it does"
        )
    return given


def _content(model: kvc.ModelIdentity) -> list[str]:
    return [model.weights, hashlib.sha256(model.config.encode()).hexdigest()]


def _checkpoint(path: str, revision: str | None, load_format: Any) -> kvc.ModelIdentity:
    load_format = getattr(load_format, "value", load_format)
    if load_format in _FROM_FILES and "://" not in path and not os.path.isfile(path):
        return kvc.ModelIdentity.from_pretrained(_downloaded(path, revision), revision=revision)
    if (version := Settings.load().weights_version) is None:
        raise kvc.ConfigError(
            f"the weights that --load-format {load_format} takes from this model path cannot be fingerprinted: "
            "set KVC_WEIGHTS_VERSION to a value that changes whenever the weights do"
        )
    config = kvc.ModelIdentity.from_pretrained(path).config if os.path.isdir(path) else ""
    # The path counts here, since one version may well be set for several models.
    source = hashlib.sha256(os.fsencode(path)).hexdigest()
    return kvc.ModelIdentity(f"{load_format} from {source}, version:{version}", config)


def _downloaded(path: str, revision: str | None) -> str:
    """Find the copy in --download-dir, rather than fetch a second one."""
    if os.path.isdir(path) or not (folder := get_model().download_dir):
        return path
    from huggingface_hub import snapshot_download

    return str(snapshot_download(path, revision=revision, cache_dir=folder, local_files_only=True))
