"""Finds a model's scopes among the stored ones, by its name and, if its files are on this machine, by its weights."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from kvconnector.diagnose import engines, scope_names
from kvconnector.diagnose.differences import Difference, in_config
from kvconnector.keys.digest_pairs import as_full, as_sampled
from kvconnector.keys.identity import ModelIdentity
from kvconnector.keys.scope import Scope
from kvconnector.keys.weights import checkpoint
from kvconnector.keys.weights.weight_digest import WeightDigest
from kvconnector.settings import Settings


class Model:
    """A model as a user named it: by a folder, a Hub id, a stored name or a scope's id. No weights are downloaded."""

    def __init__(self, name: str, settings: Settings) -> None:
        if not name.strip():
            raise ValueError("the model's name is empty: use a folder, a Hub id, or what `kvconnector stats` shows")
        self.name, self.settings = name, settings
        self._weights, self._reader = cache(self._digest), cache(self._read)

    def among(self, scopes: Iterable[Scope]) -> list[Scope]:
        """Return those of `scopes` that have this model's name or weights."""
        return [scope for scope in scopes if scope_names.is_called(scope, self.name) or self.has_weights_of(scope)]

    def has_weights_of(self, scope: Scope) -> bool:
        """Return whether the digest of this model's files occurs in the scope's `weights`.

        It need not be all of that text: a plugin may join it with a draft model's digest, or with an update's version.
        """
        digests = (self._weights(files, scope.weights_version) for files in self._file_sets)
        return any(read(digest) in scope.model.weights for digest in digests for read in (as_full, as_sampled))

    def differences(self, scope: Scope) -> list[Difference]:
        """List what would keep an engine with the present settings and model files from using the blocks of `scope`."""
        pairs = {
            "encryption_key": (scope.layout._key_id, None),
            "namespace": (scope.namespace, self.settings.namespace),
            "weights_version": (scope.weights_version, self.settings.weights_version),
        }
        found = [Difference(field, *pair) for field, pair in pairs.items() if pair[0] != pair[1]]
        if self._file_sets and (config := engines.checkpoint_config(scope)):
            if not self.has_weights_of(scope):
                here = as_full(self._weights(self._file_sets[0], scope.weights_version))
                found.append(Difference("weights", scope.model.weights, here))
            found += in_config(config, self._config)
        return found

    def _digest(self, files: frozenset[Path] | None, version: str | None) -> str:
        return self._reader(files).under(version)

    def _read(self, files: frozenset[Path] | None) -> WeightDigest:
        assert self.folder is not None
        return WeightDigest(self.folder, files, self.settings)

    @cached_property
    def _file_sets(self) -> list[frozenset[Path] | None]:
        """The sets of files that an engine may have loaded from the folder. None stands for all of them."""
        if not self.folder or not (usual := frozenset(checkpoint.weight_files(self.folder))):
            return []
        mistral = frozenset(path for path in usual if path.name.startswith("consolidated"))
        indexed = frozenset(checkpoint.indexed_files(self.folder))
        return [*filter(None, dict.fromkeys([indexed, usual - mistral, mistral])), None]

    @cached_property
    def _config(self) -> str:
        files = checkpoint.configuration(self.folder) if self.folder else {}
        return ModelIdentity.from_tensors({}, config=files, weights_version="none").config

    @cached_property
    def folder(self) -> Path | None:
        """The folder with the model's files, which for a Hub id is the cached copy, or None if there is none."""
        if os.path.isdir(path := os.path.expanduser(self.name)):
            return Path(path)
        with suppress(ImportError, OSError, ValueError):
            from huggingface_hub import try_to_load_from_cache

            if isinstance(found := try_to_load_from_cache(self.name, "config.json"), str):
                return Path(found).parent
        return None
