"""Finds a model's scopes among the stored ones: by its name, and by its weights where its files are at hand."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from kvconnector import checkpoint
from kvconnector.cli import engines, stores
from kvconnector.differences import Difference, in_config
from kvconnector.identity import ModelIdentity
from kvconnector.paired import as_full, as_sampled
from kvconnector.scope import Scope
from kvconnector.settings import Settings
from kvconnector.weight_digest import WeightDigest


class Model:
    """What a person typed: a folder, a Hub id, a stored name or an identity's id. No weights are downloaded."""

    def __init__(self, name: str, settings: Settings) -> None:
        if not name.strip():
            raise ValueError("the model's name is empty: use a folder, a Hub id, or what `kvconnector stats` shows")
        self.name, self.settings = name, settings
        self._weights = cache(self._digest)

    def among(self, scopes: Iterable[Scope]) -> list[Scope]:
        return [scope for scope in scopes if stores.is_called(scope, self.name) or self.has_weights_of(scope)]

    def has_weights_of(self, scope: Scope) -> bool:
        """vLLM lists the digest beside a draft's, or beside the version of an update."""
        weights = self._weights(scope.weights_version)
        return bool(weights) and any(read(weights) in scope.model.weights for read in (as_full, as_sampled))

    def differences(self, scope: Scope) -> list[Difference]:
        """List what would keep an engine with these settings, and the files as they are now, from a scope."""
        pairs = {
            "namespace": (scope.namespace, self.settings.namespace),
            "weights_version": (scope.weights_version, self.settings.weights_version),
        }
        found = [Difference(field, *pair) for field, pair in pairs.items() if pair[0] != pair[1]]
        if (config := engines.config_from_files(scope)) and (weights := self._weights(scope.weights_version)):
            if not self.has_weights_of(scope):
                found.append(Difference("weights", scope.model.weights, as_full(weights)))
            found += in_config(config, self._config)
        return found

    def _digest(self, version: str | None) -> str:
        """Return the digest of the folder's weights under `version`, or nothing where there are none."""
        if not self.folder or not checkpoint.weight_files(self.folder):
            return ""
        return WeightDigest(self.folder, None, self.settings.model_copy(update={"weights_version": version})).result()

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
