"""Wraps FastDeploy's PrefixCacheManager, which starts the transfer processes and computes each block's key.

FastDeploy gives some blocks a wrong key. That must be prevented here, because a store sees only keys and bytes.
"""

import functools
import hashlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

import kvconnector as kvc
from kvconnector_fastdeploy import engines, startup, supervisor
from kvconnector_fastdeploy.preflight import check, warn_of_ignored_settings
from kvconnector_fastdeploy.server import Server

MODULE = "fastdeploy.cache_manager.prefix_cache_manager"
_Method = Callable[..., Any]


def guard(module: ModuleType) -> None:
    """Wrap the methods of the manager in `module`. They are unchanged in a server that does not use kvconnector.

    Raises `ConfigError` if the module has no such class.
    """
    if (manager := getattr(module, "PrefixCacheManager", None)) is None:
        raise kvc.ConfigError(f"kvconnector does not support this FastDeploy, in which {MODULE} has no manager")
    if hasattr(manager, "_kvconnector_server"):
        return
    manager._kvconnector_server = None
    construct = manager.__init__

    @functools.wraps(construct)
    def construct_and_check(self: Any, config: Any, *arguments: Any, **keywords: Any) -> None:
        self._kvconnector_server = Server.from_config(config)
        if self._kvconnector_server:
            with supervisor.reporting():
                check(self._kvconnector_server)
            warn_of_ignored_settings()
            engines.guard()
        construct(self, config, *arguments, **keywords)

    manager.__init__ = construct_and_check
    wrappers: dict[str, _Method] = {
        "launch_cache_manager": functools.partial(_launch, module),
        "get_block_hash_extra_keys": _keys_with_positions,
        "cache_output_blocks": _cache_output,
        "write_cache_to_storage_decode": _write_computed,
        "write_all_cache_to_storage": _write_computed,
    }
    for name, wrapper in wrappers.items():
        if hasattr(manager, name):  # the last two are not in every version
            setattr(manager, name, _with_storage(wrapper, getattr(manager, name)))


def _with_storage(wrapper: _Method, original: _Method) -> _Method:
    @functools.wraps(original)
    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        chosen = functools.partial(wrapper, original) if self._kvconnector_server else original
        return chosen(self, *arguments, **keywords)

    return method


def _launch(module: ModuleType, original: _Method, manager: Any, *arguments: Any, **keywords: Any) -> Any:
    manager._kvconnector_server.publish()
    with startup.watching(module):
        return original(manager, *arguments, **keywords)


def _keys_with_positions(
    original: _Method, manager: Any, request: Any, start_idx: int, end_idx: int, mm_idx: int
) -> tuple[int, list[str]]:
    """Add the positions of a block with media to its key. FastDeploy hashes pixels, but not the grid or frame rate."""
    mm_idx, keys = original(manager, request, start_idx, end_idx, mm_idx)
    if keys and (positions := request.multimodal_inputs.get("position_ids")) is not None:
        keys = [*keys, hashlib.sha256(np.asarray(positions[start_idx:end_idx], np.int64).tobytes()).hexdigest()]
    return mm_idx, keys


def _cache_output(original: _Method, manager: Any, task: Any, block_size: int) -> Any:
    """Cache a request's output, unless its first block also holds media: FastDeploy keys output by tokens alone."""
    end = len(task.prompt_token_ids)
    has_media = end % block_size and manager.get_block_hash_extra_keys(task, end - end % block_size, end, 0)[1]
    return original(manager, _Computed(task, [] if has_media else task.output_token_ids[:-1]), block_size)


def _write_computed(original: _Method, manager: Any, request: Any, *arguments: Any, **keywords: Any) -> Any:
    return original(manager, _Computed(request, request.output_token_ids[:-1]), *arguments, **keywords)


class _Computed:
    """A proxy for a finished `request`, with `output_token_ids` in place of its output.

    The last token was sampled but never fed to the model, so it has no KV. FastDeploy would still cache the block that
    it completes, and the next turn of the conversation would hit that block.
    """

    def __init__(self, request: Any, output_token_ids: list[int]) -> None:
        vars(self).update(_request=request, output_token_ids=output_token_ids)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._request, name, value)
