"""Names a LoRA adapter that is loaded into a running server by its content.

SGLang puts a random id into the keys of such an adapter, so its pages would hit neither after a restart or a reload,
nor on another server.
"""

import functools
import hashlib
import json
import sys
from typing import Any

import kvconnector as kvc

MARK = "|kvconnector-adapter:"
# By SGLang's id. An entry outlives its adapter, and is a few hundred bytes.
_content_ids: dict[str, str] = {}


def install() -> None:
    """Wrap the loading of adapters from a path, if this process serves any.

    An adapter that is sent as tensors keeps its random id. Each rank gets a payload of its own, which may be only a
    part of the adapter, so ranks could disagree on whether two adapters are the same.
    """
    if module := sys.modules.get("sglang.srt.lora.lora_manager"):
        _watch_loads(module.LoRAManager)


def keyed_by_content(extra_key: str, lora_id: str) -> str:
    """Return a request's `extra_key`, with the adapter's content in place of `lora_id` where that is known."""
    if lora_id in _content_ids and extra_key.endswith(lora_id):
        return extra_key.removesuffix(lora_id) + _content_ids[lora_id]
    return extra_key


@functools.cache
def _watch_loads(manager_class: Any) -> None:
    load = manager_class.load_lora_weights

    @functools.wraps(load)
    def load_and_digest(manager: Any, lora_ref: Any) -> None:
        load(manager, lora_ref)
        _content_ids[lora_ref.lora_id] = MARK + _digest(manager, lora_ref)

    manager_class.load_lora_weights = load_and_digest


def _digest(manager: Any, lora_ref: Any) -> str:
    """Digest the copy that SGLang holds in memory, since the files may have been replaced since it read them."""
    adapter = manager.loras[lora_ref.lora_id]
    tensors = adapter.embedding_layers | adapter.added_tokens_embeddings
    for layer in adapter.layers:
        tensors |= layer.weights
    config = {
        "adapter": adapter.config.hf_config,
        "added_tokens": adapter.config.added_tokens_config,
        "applied_to": sorted(manager.target_modules),
    }
    # The version only lets an adapter without any tensor be named.
    identity = kvc.ModelIdentity.from_tensors(tensors, config=config, fingerprint="full", weights_version="adapter")
    # The name is included because SGLang's KV events report one name for each extra key.
    return hashlib.sha256(json.dumps([lora_ref.lora_name, identity.weights, identity.config]).encode()).hexdigest()
