"""Keeps requests out of the store if their KV depends on something that SGLang's page keys leave out.

A storage backend sees only keys and pages, so this wraps the classes in which SGLang still knows the request.
"""

import functools
import sys
from typing import Any

from sglang.srt.runtime_context import get_disagg, get_lora

from kvconnector_sglang import adapters, updates

# These request fields change a prompt's embeddings, positions or attention mask, and no page key covers them.
_UNKEYED = ("decision_layout", "input_embeds", "multi_item_delimiter_indices", "positional_embed_overrides")


def install() -> None:
    """Wrap the request class and the decode offload, if this process has imported them.

    A scheduler imports those that it uses before it attaches a storage backend.
    """
    if requests := sys.modules.get("sglang.srt.managers.req"):
        _guard_requests(requests.Req)
    if offload := sys.modules.get("sglang.srt.disaggregation.decode_kvcache_offload_manager"):
        _guard_offload(offload.DecodeKVCacheOffloadManager)


@functools.cache
def _guard_requests(request_class: Any) -> None:
    construct = request_class.__init__

    @functools.wraps(construct)
    def construct_and_mark(request: Any, *arguments: Any, **named: Any) -> None:
        # SGLang appends an adapter's id to the extra key. A base-model request whose extra key ends with such an id
        # would get the adapter's keys, so it is given a suffix.
        if (key := named.get("extra_key")) and named.get("lora_id") is None:
            ids = tuple(adapter.lora_id for adapter in get_lora().lora_paths or ())
            named["extra_key"] = f"{key}|base" if key.endswith(ids) or adapters.MARK in key else key
        construct(request, *arguments, **named)
        if request.lora_id is not None:
            request.extra_key = adapters.keyed_by_content(request.extra_key, request.lora_id)
        if get_disagg().disaggregation_mode == "decode":  # its KV arrives without a forward pass
            updates.note_kv(updates.current_state())
        if any(getattr(request, name, None) is not None for name in _UNKEYED):
            request.skip_radix_cache_insert = True

    request_class.__init__ = construct_and_mark


@functools.cache
def _guard_offload(manager_class: Any) -> None:
    """Stop a decode instance's offload from saving requests that SGLang's cache skips, which it otherwise does."""
    offload = manager_class.offload_kv_cache

    @functools.wraps(offload)
    def offload_if_cacheable(manager: Any, req: Any) -> Any:
        return not req.skip_radix_cache_insert and offload(manager, req)

    manager_class.offload_kv_cache = offload_if_cacheable
