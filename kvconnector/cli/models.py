"""Finds a model's scopes among the stored ones: by its name, and by its weights where its files are at hand."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from kvconnector import checkpoint, fingerprint
from kvconnector.cli import engines, stores
from kvconnector.differences import Difference, in_config
from kvconnector.identity import ModelIdentity
from kvconnector.scope import Scope
from kvconnector.settings import Settings


class Model:
    """What a person typed: a folder, a Hub id, a stored name or an identity's id. No weights are downloaded."""

    def __init__(self, name: str, settings: Settings) -> None:
        if not name.strip():
            raise ValueError("the model's name is empty: use a folder, a Hub id, or what `kvconnector stats` shows")
        self.name, self.settings = name, settings

    def among(self, scopes: Iterable[Scope]) -> list[Scope]:
        return [scope for scope in scopes if stores.is_called(scope, self.name) or self.has_weights_of(scope)]

    def has_weights_of(self, scope: Scope) -> bool:
        """vLLM lists the digest beside a draft's, or beside the version of an update."""
        return bool(self._digests) and self._weights(scope) in scope.model.weights

    def differences(self, scope: Scope) -> list[Difference]:
        """List what would keep an engine with these settings, and the files as they are now, from a scope."""
        pairs = {
            "namespace": (scope.namespace, self.settings.namespace),
            "weights_version": (scope.weights_version, self.settings.weights_version),
        }
        found = [Difference(field, *pair) for field, pair in pairs.items() if pair[0] != pair[1]]
        if self._digests and (config := engines.config_from_files(scope)):
            if not self.has_weights_of(scope):
                found.append(Difference("weights", scope.model.weights, self._weights(scope)))
            found += in_config(config, self._config)
        return found

    def _weights(self, scope: Scope) -> str:
        return fingerprint.combine(self._digests, scope.weights_version)

    @cached_property
    def _digests(self) -> list[bytes]:
        return checkpoint.tensor_digests(self.folder, self.settings.fingerprint == "full") if self.folder else []

    @cached_property
    def _config(self) -> str:
        files = checkpoint.configuration(self.folder) if self.folder else {}
        return ModelIdentity.from_tensors({}, config=files, weights_version="none").config

    @cached_property
    def folder(self) -> Path | None:
        if os.path.isdir(path := os.path.expanduser(self.name)):
            return Path(path)
        with suppress(ImportError, OSError, ValueError):
            from huggingface_hub import try_to_load_from_cache

            if isinstance(found := try_to_load_from_cache(self.name, "config.json"), str):
                return Path(found).parent
        return None
