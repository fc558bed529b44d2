"""Identifies the model that this SGLang process serves, by its weights and by the options that change its KV."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sglang.srt.runtime_context import get_exec, get_lora, get_model, get_spec

import kvconnector as kvc
from kvconnector.settings import Settings
from kvconnector_sglang.checkpoints import Checkpoint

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


@dataclass(frozen=True)
class Served:
    """The checkpoints that the server has loaded, and in `facts` the options that also decide a page's KV."""

    target: Checkpoint
    draft: Checkpoint | None
    adapters: dict[str, Checkpoint]
    facts: dict[str, Any]

    @classmethod
    def at_launch(cls) -> "Served":
        """Read the options of the running server. Raises `ConfigError` if the weights cannot be identified."""
        model, spec = get_model(), get_spec()
        facts: dict[str, Any] = dict(_other_sources())
        for options, names in (
            (model, _MODEL_OPTIONS),
            (get_exec().kernel, _KERNEL_OPTIONS),
            (get_exec().mamba, _STATE_OPTIONS),
            (spec, _DRAFT_OPTIONS),
            (get_exec().features, _FEATURE_OPTIONS),
            (get_exec().comm, ("enable_quant_communications",)),
            (get_exec().dllm, ("dllm_algorithm",)),
            (get_exec().moe, ("kt_method", "kt_num_gpu_experts")),
        ):
            facts.update((name, getattr(options, name, None)) for name in names)
        if model.quantization_param_path:
            facts["scales"] = hashlib.sha256(Path(model.quantization_param_path).read_bytes()).hexdigest()
        target, draft = Checkpoint.loaded_from(model.model_path, model.revision, model.load_format), None
        if path := spec.speculative_draft_model_path:
            load_format = spec.speculative_draft_load_format or model.load_format
            draft = Checkpoint.loaded_from(path, spec.speculative_draft_model_revision, load_format)
        # The adapters in --lora-paths are part of the identity, because page keys cover only their names and paths. An
        # adapter that is loaded later has its content in the page keys.
        adapters = {each.lora_name: Checkpoint.of_adapter(each.lora_path) for each in get_lora().lora_paths or ()}
        if (modules := get_lora().lora_target_modules) and any(map(_leaves_modules_open, adapters.values())):
            facts["lora_target_modules"] = sorted(modules)
        return cls(target, draft, adapters, facts)

    def reloaded(self, content: kvc.ModelIdentity) -> "Served":
        """Return a copy with the weights `content`, which an update from disk has loaded.

        SGLang fills the draft model from the same files, and does not read the configuration again.
        """
        draft = self.draft and self.draft._replace(content=content)
        return replace(self, target=self.target._replace(content=content), draft=draft)

    def identity(self, update: str | None) -> kvc.ModelIdentity:
        """Return the model identity, without waiting for any digest. `update` names the latest weight update."""

        def joined(target: kvc.ModelIdentity, *_: kvc.ModelIdentity) -> kvc.ModelIdentity:
            facts = self.facts | {"config": self.target.config, "update": update}
            facts["adapters"] = {name: _content(adapter) for name, adapter in self.adapters.items()}
            if self.draft:
                facts["draft"] = _content(self.draft)
            return replace(target, config=json.dumps(facts, sort_keys=True, default=str))

        parts = filter(None, (self.target, self.draft, *self.adapters.values()))
        return kvc.ModelIdentity.derived(joined, *(part.content for part in parts))


def _other_sources() -> dict[str, str]:
    """Return the flags besides --model-path that load weights or configuration, with their values.

    Their files cannot be digested, so this raises `ConfigError` if there are any and KVC_WEIGHTS_VERSION is unset.
    """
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


def _leaves_modules_open(adapter: Checkpoint) -> bool:
    """Return whether the adapter has a shorthand such as "all-linear". The server then chooses which parts apply."""
    return isinstance(json.loads(adapter.config or "{}").get("adapter_config.json", {}).get("target_modules"), str)


def _content(checkpoint: Checkpoint) -> list[str]:
    return [checkpoint.content.weights, hashlib.sha256(checkpoint.config.encode()).hexdigest()]
