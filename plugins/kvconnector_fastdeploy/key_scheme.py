"""Tells the commands how FastDeploy and this plugin turn a prompt into keys."""

import functools
import hashlib
import json
import os
import pickle
from collections.abc import Sequence

import kvconnector as kvc
from kvconnector.backend import Scope
from kvconnector.engine import KeyRule, KeyScheme, RequestOptions

_KEY_INTERFACE = "staged"  # the cache group of --kvcache-storage-backend mooncake, which passes hashes and no tokens
_PICKLE_PROTOCOLS = (4, 5)  # FastDeploy uses its Python's default, which is 5 from Python 3.14


class FastDeployKeyScheme(KeyScheme):
    """Derives the keys of a text request in either storage interface. FastDeploy's requests have no cache salt."""

    distributions = ("fastdeploy-gpu", "fastdeploy", "fastdeploy-xpu")

    def wrote(self, scope: Scope) -> bool:
        return scope.layout.variant.startswith('{"engine": "fastdeploy"')

    def rules(self, scope: Scope, request: RequestOptions) -> list[KeyRule]:
        if request.lora_path is not None:
            raise NotImplementedError("FastDeploy's keys have no place for an adapter")
        if scope.layout.group != _KEY_INTERFACE:
            return [KeyRule(kvc.Prefix.from_tokens)]
        if os.path.exists(os.path.join(scope.model.name, "version.yaml")):
            raise NotImplementedError("FastDeploy's keys hold the version that version.yaml gave when they were stored")
        _, rank, *_ = scope.layout.shard.split()
        return [KeyRule(functools.partial(_hashed_prefix, rank, protocol)) for protocol in _PICKLE_PROTOCOLS]

    def checkpoint_config(self, scope: Scope) -> str:
        return str(json.loads(scope.model.config)["config"])

    def notes(self, scope: Scope, request: RequestOptions) -> list[str]:
        if scope.layout.group == _KEY_INTERFACE and not os.path.isdir(scope.model.name):
            return ["The model's folder is not on this machine. If it has a version.yaml, no prompt is found."]
        return []


def _hashed_prefix(rank: str, protocol: int, token_ids: Sequence[int], block_size: int) -> kvc.Prefix:
    """Name each block as FastDeploy does, by its `get_hash_str` and the rank, and make a prefix of the names."""
    hashes: list[str] = []
    for start in range(0, len(token_ids) - block_size + 1, block_size):
        block = list(token_ids[start : start + block_size])
        hashes.append(hashlib.sha256(pickle.dumps((block, hashes[-1:]), protocol)).hexdigest())
    return kvc.Prefix.from_hashes([f"prefix_{value}_{rank}" for value in hashes], block_size)
