"""Has vLLM build each of its architectures without weights, and stores and loads a prompt in the cache of each.

Run it as a program, since it puts stand-ins in the place of GPU libraries for good. It writes the results to the
JSON file that its argument names. A model has the defaults of its configuration class, and `FIELDS` adds
what only published configurations have. An architecture that still cannot be built is left out.
"""

import importlib.machinery
import json
import math
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto
from vllm.config import (
    CacheConfig,
    DeviceConfig,
    KVTransferConfig,
    LoadConfig,
    ModelConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import Platform, current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.transformers_utils.config import _CONFIG_REGISTRY
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.engine import core
from vllm.v1.kv_cache_interface import CircularBufferSpec
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_spec
from vllm.v1.worker.worker_base import WorkerBase
from vllm.v1.worker.workspace import init_workspace_manager

import kvconnector as kvc
from tests.plugins.vllm.interface.rig import OURS, Rig, Workers, prompt
from tests.plugins.vllm.models import inspect_models_in_process
from tests.support import raise_time_floors

ARCHITECTURES = registry._TEXT_GENERATION_MODELS | registry._MULTIMODAL_MODELS
ABSENT = ("torchvision", "torchaudio", "cutlass", "quack", "flashinfer", "cuda")
TYPES = {
    "Llama4ForCausalLM": "llama4_text",
    "Glm5NextForCausalLM": "glm5_next_text",
    "Qwen4ExpForCausalLM": "qwen4_exp_text",
}
_V4 = transformers.DeepseekV4Config().to_dict()
_GLM5 = {"mhc": True, "mla_use_nope": True, "indexer_rope_interleave": True, "scoring_func": "sigmoid"}
_GLM5 |= {"topk_method": "noaux_tc", "num_nextn_predict_layers": 0}
_QWEN4 = {"output_gate_type": "sigmoid", "indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_QWEN4 |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
_LFM2 = {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2, "conv_dim": 2048}
_KDA = {"kda_layers": [1], "full_attn_layers": [2], "head_dim": 128, "num_heads": 32, "short_conv_kernel_size": 4}
FIELDS = {
    "DeepseekV32ForCausalLM": {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128},
    "DeepseekV41ForCausalLM": {
        "text_config": {key: value for key, value in _V4.items() if not key.endswith("layer_types")}
        | {"num_hidden_layers": 6, "compress_ratios": [0, 0, 2, 2, 1, 1]}
        | dict.fromkeys(("kv_source_layer_ids", "index_source_layer_ids"), (2, 4))
    },
    "Glm5NextForCausalLM": _GLM5,
    "Glm5NextForConditionalGeneration": {"text_config": _GLM5},
    "KimiLinearForCausalLM": {
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "kv_lora_rank": 512,
        "mla_use_nope": True,
        "num_hidden_layers": 2,
        "linear_attn_config": _KDA,
    },
    "NemotronHForCausalLM": {"layers_block_type": ["mamba", "attention", "mlp"]},
    "Qwen4ExpForCausalLM": _QWEN4,
    "Qwen4ExpForConditionalGeneration": {"text_config": _QWEN4},
    "Glm4MoeForCausalLM": {"head_dim": 128},
    "HYV3ForCausalLM": {"first_k_dense_replace": 1, "expert_hidden_dim": 1536, "route_norm": True},
    "AfmoeForCausalLM": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "Lfm2ForCausalLM": _LFM2 | {"block_dim": 2560, "block_ff_dim": 12288},
    "Lfm2MoeForCausalLM": _LFM2 | {"num_dense_layers": 1},
    "NemotronForCausalLM": {"num_key_value_heads": 8},
    "Qwen3VLMoeForConditionalGeneration": {"text_config": {"norm_topk_prob": True}},
    "Glm4MoeLiteForCausalLM": {"first_k_dense_replace": 1},
    "MiniMaxM2ForCausalLM": {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
}


class StandIns:
    """Imports a mock for each module of the packages that are not installed without a GPU."""

    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.split(".")[0] in ABSENT else None

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __spec__=spec, __name__=spec.name)

    def exec_module(self, module):
        pass


def model_types():
    """The configuration class of each architecture, by transformers' tables or else by its name."""
    tables = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    listed = {name: kind for table in tables for kind, name in reversed(table.items())} | TYPES
    named = {_plain(kind): kind for kind in [*transformers.CONFIG_MAPPING.keys(), *_CONFIG_REGISTRY]}
    kinds = {name: listed.get(name) or named.get(_plain(name.split("For")[0])) for name in ARCHITECTURES}
    return {name: kind for name, kind in kinds.items() if kind}


def _plain(name):
    return name.replace("_", "").replace("-", "").lower()


def backend_on_a_gpu(selected, attn_selector_config, **_):
    wanted = attn_selector_config
    name = "FLASHMLA_SPARSE" if wanted.use_sparse else "TRITON_MLA" if wanted.use_mla else "TRITON_ATTN"
    return AttentionBackendEnum[name].get_path()


def build(name, kind, folder):
    """Return the architecture's configuration, the specs of two layers of each kind, and the layouts they allow."""
    described = (_CONFIG_REGISTRY if kind in _CONFIG_REGISTRY else transformers.CONFIG_MAPPING)[kind]
    described(**FIELDS.get(name, {}), architectures=[name]).save_pretrained(folder)
    options = {"skip_tokenizer_init": True, "dtype": "bfloat16", "enforce_eager": True, "language_model_only": True}
    config = VllmConfig(
        ModelConfig(folder, max_model_len=256, **options),
        CacheConfig(enable_prefix_caching=True),
        device_config=DeviceConfig("cpu"),
        load_config=LoadConfig(load_format="dummy"),
        kv_transfer_config=KVTransferConfig(**OURS, kv_connector_extra_config={"weights_version": name}),
    )
    with set_current_vllm_config(config):
        with set_default_torch_dtype(torch.bfloat16), torch.device("meta"):
            initialize_model(config)
        Platform.update_block_size_for_backend(config)
        specs, seen = {}, Counter()
        for layer, spec in get_kv_cache_spec(config).items():
            seen[repr(spec)] += 1
            specs |= {layer: spec} if seen[repr(spec)] <= 2 else {}
        return config, specs, WorkerBase.get_supported_kv_cache_layouts(SimpleNamespace(vllm_config=config))


def try_prompt(config, specs, layouts):
    """Return "served" if a prompt is computed once and then loaded, or else the error with which the engine stops."""
    stride = math.lcm(*(spec.block_size for spec in specs.values()))
    hit = stride * max(2, 160 // stride)
    config.model_config.max_model_len, config.scheduler_config.async_scheduling = hit + 16, False
    kinds = [spec for spec in specs.values() if not isinstance(spec, CircularBufferSpec)]
    tokens = hit + config.model_config.is_encoder_decoder * config.scheduler_config.max_num_encoder_input_tokens
    config.cache_config.num_gpu_blocks_override = 8 + sum(tokens // spec.block_size + 3 for spec in kinds)
    try:
        with mock.patch.object(Workers, "get_supported_kv_cache_layouts", lambda _: [layouts]):
            rig = Rig(config, specs)
    except kvc.ConfigError as error:
        return str(error)
    rig.run(prompt(hit + 3))
    assert rig.core.reset_prefix_cache()
    for words in rig.workers[0].words.values():
        words[:] = 0
    loaded = rig.run(prompt(hit + 3))
    rig.close()
    return "served" if loaded == hit else f"loaded {loaded} tokens of {hit}"


def stand_in_for_a_gpu(folder):
    sys.meta_path.append(StandIns())
    torch.cuda.Event = torch.cuda.Stream = mock.MagicMock
    torch.ops._C.gelu_new = torch.ops._C.gelu_quick = None
    VllmConfig.use_v2_model_runner = True
    # The CPU platform would refuse sparse attention, and choose block sizes by this machine's processor.
    current_platform.check_and_update_config = lambda config: None
    current_platform.get_attn_backend_cls = backend_on_a_gpu
    current_platform.get_device_capability = lambda device_id=0: DeviceCapability(9, 0)
    torch.accelerator.empty_cache = lambda: None
    importlib.import_module("vllm.models.qwen4_exp.nvidia.model")
    sys.modules["vllm.models.qwen4_exp.nvidia.qsa"].is_flash_attn_varlen_func_available = lambda: True
    init_workspace_manager(torch.device("meta"))
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
        init_distributed_environment(1, 0, f"file://{folder}/group", 0, "gloo")
        initialize_model_parallel(1, 1)


def main(output):
    inspect_models_in_process()
    load_general_plugins()
    raise_time_floors()
    core.freeze_gc_heap = core.enable_envs_cache = lambda: None
    results, by_cache = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        stand_in_for_a_gpu(folder)
        for name, kind in model_types().items():
            try:
                config, specs, layouts = build(name, kind, f"{folder}/{name}")
            except Exception as error:  # noqa: BLE001 - vLLM cannot build it here, for any of many reasons
                print(f"{name} is left out: {error!r:.200}")
                continue
            cache = repr([list(specs.values()), layouts, config.model_config.is_diffusion])
            results[name] = by_cache[cache] = by_cache.get(cache) or try_prompt(config, specs, layouts)
    Path(output).write_text(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1])
