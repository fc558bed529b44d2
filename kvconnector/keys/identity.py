"""Identifies a model by its weights and configuration, and never by its name or path."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, SupportsIndex

from kvconnector.base.pending import Pending
from kvconnector.base.text_files import MAX_DEPTH, check_depth
from kvconnector.keys import digest_pairs
from kvconnector.keys.encoding import canonical_json
from kvconnector.keys.weights import checkpoint, fingerprint
from kvconnector.keys.weights.weight_digest import WeightDigest, of_digests
from kvconnector.settings import Settings

# Only what is known to leave KV alone is dropped: an unknown key may cost a miss, but never a wrong hit.
_IRRELEVANT = frozenset(
    {
        "_attn_implementation_autoset",
        "_commit_hash",
        "_name_or_path",
        "base_model_name_or_path",
        "id2label",
        "initializer_range",
        "label2id",
        "name_or_path",
        "output_attentions",
        "output_hidden_states",
        "peft_version",
        "return_dict",
        "task_specific_params",
        "transformers.js_config",
        "transformers_version",
        "use_cache",
    }
)
_AWAITED_BYTES = 1 << 30  # this takes about a second to read; waiting for it lets a short program hit
_LONGEST_WAIT = 5.0


@dataclass(frozen=True)
class ModelIdentity:
    """Identifies a model in keys. `weights` and `config` are any texts that change whenever those parts do.

    `name` is only shown by the commands, and is not part of any key.

    The identity of a large checkpoint is computed in the background. A connector accepts it without waiting, and misses
    until it is known. Reading `weights` or `config` waits for it, and so do comparing and pickling.
    """

    weights: str
    config: str = field(default="", repr=False)
    name: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.weights, str) or not self.weights.strip():
            raise ValueError(f"weights must be a digest or a version, as a non-empty string, not {self.weights!r}")
        if not isinstance(self.config, str) or not isinstance(self.name, str):
            raise ValueError("config and name must be strings")

    @classmethod
    def from_pretrained(
        cls,
        path_or_hub_id: str | os.PathLike[str],
        *,
        revision: str | None = None,
        files: Iterable[str | os.PathLike[str]] | None = None,
        **settings: Any,
    ) -> ModelIdentity:
        """Identify the model or LoRA adapter in a folder, or on the Hugging Face Hub, which may download it.

        `files` are the weight files that the engine loads, in any format, as absolute paths or relative to the folder.
        Without it, all the folder's safetensors and PyTorch weights count. `settings` override the environment as in
        `connect`. Raises `ConfigError` for a file that cannot be read.
        """
        chosen = Settings.load(**settings)
        if not isinstance(path_or_hub_id, str | os.PathLike):
            raise ValueError(f"a model is named by a path or a Hub id, not by {path_or_hub_id!r}")
        name = os.fspath(path_or_hub_id)
        folder = checkpoint.locate(name, revision).absolute()
        digest = WeightDigest(folder, None if files is None else _paths(folder, files), chosen)
        config = _relevant(checkpoint.configuration(folder))
        if not digest.unread_bytes:
            return cls(digest.result(), config, name)
        identity = cls._later(lambda: cls(digest.result(), config, name), name)
        identity.wait(_LONGEST_WAIT if digest.unread_bytes <= _AWAITED_BYTES else 0)
        return identity

    @classmethod
    def from_tensors(
        cls, tensors: Mapping[str, Any], *, config: Mapping[str, Any] | None = None, name: str = "", **settings: Any
    ) -> ModelIdentity:
        """Identify a model by its weights in memory, given by name in `tensors`, and by `config`, which is JSON data.

        The weights are read before this returns, since they may change afterwards. `settings` override the environment
        as in `connect`. Raises `ConfigError` for a weight that cannot be read.
        """
        chosen = Settings.load(**settings)

        def digest(full: bool) -> str:
            return of_digests(fingerprint.of_tensors(tensors, full), chosen.weights_version, "the given tensors")

        if chosen.fingerprint == "auto":
            weights = digest_pairs.join(digest(True), digest(False))
        else:
            weights = digest(chosen.fingerprint == "full")
        return cls(weights, _relevant(config or {}), name)

    @classmethod
    def derived(cls, build: Callable[..., ModelIdentity], *parts: ModelIdentity) -> ModelIdentity:
        """Return `build(*parts)` without waiting for the parts, such as to join a model and its draft.

        If a part is not known yet, `build` runs later on another thread, and the result has the first part's name.
        """
        if all(part._is_settled for part in parts):
            return build(*parts)
        return cls._later(lambda: build(*parts), parts[0].name)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait up to `timeout` seconds for the identity, and say whether it is known.

        Raises `ConfigError` if it never will be, because a file changed or could not be read.
        """
        if pending := self._pending:
            if not wait([pending.future], timeout).done:
                return False
            known = pending.future.result()
            vars(self).update(weights=known.weights, config=known.config)
            vars(self).pop("_digesting", None)
        return True

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        self.wait()
        return super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(weights={vars(self).get('weights', 'not known yet')!r}, name={self.name!r})"

    @classmethod
    def _later(cls, compute: Callable[[], ModelIdentity], name: str) -> ModelIdentity:
        identity = object.__new__(cls)
        vars(identity).update(name=name, _digesting=Pending(compute))
        return identity

    @property
    def _pending(self) -> Pending[ModelIdentity] | None:
        return vars(self).get("_digesting")

    @property
    def _is_settled(self) -> bool:
        """Whether reading the fields would return or raise at once."""
        pending = self._pending
        return pending is None or pending.future.done()

    @property
    def _pairs(self) -> tuple[digest_pairs.Pair, ...]:
        return digest_pairs.pairs_in(self.weights) + digest_pairs.pairs_in(self.config)

    def _read_as(self, reading: Callable[[str], str]) -> ModelIdentity:
        return ModelIdentity(reading(self.weights), reading(self.config), self.name) if self._pairs else self


class _Awaited:
    """Makes reading a field wait for the digest. Once the instance has the value, that takes precedence."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, identity: ModelIdentity | None, owner: type) -> Any:
        if identity is None:
            return self
        identity.wait()
        return vars(identity)[self._name]


for _field in ("weights", "config"):
    setattr(ModelIdentity, _field, _Awaited(_field))


def _paths(folder: Path, files: Iterable[str | os.PathLike[str]]) -> set[Path]:
    listed = list(files) if isinstance(files, Iterable) and not isinstance(files, str) else []
    if not listed or not all(isinstance(file, str | os.PathLike) for file in listed):
        raise ValueError(f"files must be a list with at least one path, not {files!r}")
    paths = (folder / file for file in listed)
    # An engine may spell the folder in another way.
    return {folder / path.name if path.parent.resolve() == folder.resolve() else path for path in paths}


def _relevant(config: Mapping[str, Any]) -> str:
    try:
        plain = dict(config)
        check_depth(plain, 2 * MAX_DEPTH)  # a plugin wraps the model's files in levels of its own
        text = json.dumps(plain)
    except (TypeError, ValueError) as error:
        raise ValueError(f"config must be plain JSON data: {error}") from None
    return canonical_json(json.loads(text, object_hook=lambda given: {k: given[k] for k in given.keys() - _IRRELEVANT}))
