"""Tells the commands how SGLang and this plugin turn a prompt into keys.

SGLang gives a storage backend page hashes and never tokens. The commands must work where SGLang is not installed, so
its hash is written out again here, and a test compares it with SGLang's own.
"""

import hashlib
import json
import struct
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import kvconnector as kvc
from kvconnector.backend import Scope
from kvconnector.engine import KeyRule, KeyScheme, RequestOptions

_TESTED_VERSION = "1.0.1"
# With these algorithms a page's hash covers each token together with the next one, which SGLang calls a bigram.
_BIGRAM_ALGORITHMS = ("EAGLE", "EAGLE3", "FROZEN_KV_MTP", "NEXTN")
_FIRST_MEDIA_ID = 1_000_000
_MEDIA_SALTS = ("sglang-mm-page-v1:", "sglang-mm-v1:")


def pool_variant(version: str, pool_class: str, form: Mapping[str, str]) -> str:
    """Return a layout's `variant`, from SGLang's version, the host pool's class and the pool's shape."""
    return json.dumps({"sglang": version, "pool": pool_class, **form})


def page_prefix(hashes: Sequence[str], page_size: int, earlier: Sequence[str] | None = None) -> kvc.Prefix:
    """Return the prefix of the pages with these `hashes`. `earlier` has the hashes of all the pages before them."""
    parent = earlier[-1] if earlier else None
    return kvc.Prefix.from_hashes(
        hashes, page_size, first_block=len(earlier) if earlier and parent else 0, parent=parent
    )


def text_config(checkpoint_config: str, overrides: str | None) -> dict[str, Any]:
    """Return the language model's entries of config.json, after `overrides` from --json-model-override-args."""
    found = json.loads(checkpoint_config or "{}").get("config.json", {})
    found |= json.loads(overrides or "{}")
    return dict(found | (found.get("text_config") or {}))


class SglangKeyScheme(KeyScheme):
    """Derives the keys of a text request, with or without a cache salt, an extra key, an adapter and EAGLE."""

    distributions = ("sglang",)

    def wrote(self, scope: Scope) -> bool:
        return scope.layout.variant.startswith('{"sglang"')

    def rules(self, scope: Scope, request: RequestOptions) -> list[KeyRule]:
        facts = json.loads(scope.model.config)
        is_eagle = str(facts.get("speculative_algorithm")).upper() in _BIGRAM_ALGORITHMS
        # SGLang uses no bigrams for a model with recurrent state, and one pool's scope does not show the other pools.
        bigrams = (True, False) if is_eagle else (False,)
        seeds = [_seed(extra_key, request.salt) for extra_key in _extra_keys(request, facts)]
        window = (_window(scope) or 1) if scope.layout.window else None
        return [_rule(seed, is_bigram, window) for is_bigram in bigrams for seed in seeds]

    def checkpoint_config(self, scope: Scope) -> str:
        return str(json.loads(scope.model.config)["config"])

    def notes(self, scope: Scope, request: RequestOptions) -> list[str]:
        notes = []
        if (version := json.loads(scope.layout.variant)["sglang"]) != _TESTED_VERSION:
            notes.append(f"Pages are hashed here as in SGLang {_TESTED_VERSION}, and {version} may differ.")
        if scope.layout.window and _window(scope) is None:
            notes.append("This pool's window is not known, so its last stored page counts as the end of the hit.")
        if request.lora_path is not None:
            notes.append("SGLang keys an adapter by its name and path exactly as in --lora-paths, so no file was read.")
        return notes


def _rule(seed: bytes, is_bigram: bool, window: int | None) -> KeyRule:
    def prefix(token_ids: Sequence[int], page_size: int) -> kvc.Prefix:
        return page_prefix(list(_page_hashes(token_ids, page_size, seed, is_bigram)), page_size)

    return KeyRule(prefix, int(is_bigram), window)


def _page_hashes(token_ids: Sequence[int], page_size: int, seed: bytes, is_bigram: bool) -> Iterator[str]:
    """Yield the hash of each full page, as SGLang's `get_storage_hash_str` does."""
    if max(token_ids, default=0) >= _FIRST_MEDIA_ID:
        raise NotImplementedError(f"SGLang takes token ids from {_FIRST_MEDIA_ID:,} on for media, which it hashes too")
    digest = seed
    for start in range(0, len(token_ids) - is_bigram - page_size + 1, page_size):
        words = token_ids[start : start + page_size + is_bigram]
        if is_bigram:
            words = [token for place in range(page_size) for token in words[place : place + 2]]
        digest = hashlib.sha256(digest + struct.pack(f"<{len(words)}I", *words)).digest()
        yield digest.hex()


def _seed(extra_key: str | None, salt: str | None) -> bytes:
    """Return what the first page's hash is chained to, as SGLang's `storage_namespace_seed` does."""
    if extra_key is None and salt is None:
        return b""
    if salt and salt.startswith(_MEDIA_SALTS):  # SGLang keeps a user's salt apart from those that it makes for media
        salt = f"{_MEDIA_SALTS[0]}user:{salt}"
    parts = (None if part is None else part.encode() for part in (extra_key, salt))
    encoded = (b"\0" if part is None else b"\1" + len(part).to_bytes(8, "little") + part for part in parts)
    return hashlib.sha256(b"sglang-cache-namespace-v1" + b"".join(encoded)).digest()


def _extra_keys(request: RequestOptions, facts: Mapping[str, Any]) -> list[str | None]:
    """Return the request's extra key, to which SGLang appends the adapter's id, for each name the adapter may have."""
    if request.lora_path is None:
        return [request.extra_key]
    launched = list(facts.get("adapters") or ())
    if not (names := [name for name in launched if request.lora_name in (None, name)]):
        listed = ", ".join(map(repr, launched)) or "no adapter"
        raise NotImplementedError(
            f"this server's --lora-paths had {listed}, and only the server knows the id of an adapter loaded later"
        )
    ids = (uuid.uuid5(uuid.NAMESPACE_URL, f"{name}\0{request.lora_path}").hex for name in names)
    return [(request.extra_key or "") + adapter_id for adapter_id in ids]


def _window(scope: Scope) -> int | None:
    """Return how many tokens before the end of a hit a side pool needs, or None if that is not known."""
    if scope.layout.group == "mamba":
        return 1
    if scope.layout.group == "swa":
        facts = json.loads(scope.model.config)
        config = text_config(facts["config"], facts.get("json_model_override_args"))
        for name in ("sliding_window_size", "sliding_window", "window_size"):
            if isinstance(config.get(name), int):
                return max(1, int(config[name]) - 1)  # the configured window includes the token being computed
    return None
