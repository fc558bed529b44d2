"""Combines a namespace, a model and a layout, and turns a prefix's keys into the keys that a backend stores."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kvconnector.base.lazy import cached_property
from kvconnector.keys import encoding
from kvconnector.keys.identity import ModelIdentity
from kvconnector.keys.layout import Layout

_MOST_KEPT = 1 << 16


@dataclass(frozen=True)
class Scope:
    """A namespace, a model and a layout. Blocks are shared only within a scope. The commands call it an identity."""

    namespace: str
    model: ModelIdentity
    weights_version: str | None
    layout: Layout

    @classmethod
    def from_description(cls, description: str) -> "Scope":
        """Return the scope that has this `description`. Raises `ValueError` for any other text."""
        try:
            fields = json.loads(description)
            model = ModelIdentity(fields["weights"], fields["config"], fields["name"])
            if not isinstance(fields["namespace"], str) or not isinstance(fields["version"], str | None):
                raise TypeError("the namespace and the version must be text")
            return cls(fields["namespace"], model, fields["version"], Layout.from_json(fields["layout"]))
        except (KeyError, RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"this is not the description of a scope ({error})") from None

    @cached_property
    def digest(self) -> bytes:
        """A 32-byte digest of the namespace, the model and the layout."""
        return encoding.digest(
            "scope",
            namespace=self.namespace,
            weights=self.model.weights,
            config=self.model.config,
            version=self.weights_version,
            layout=self.layout.to_json(),
        )

    @cached_property
    def description(self) -> str:
        """The scope as JSON, for a store to keep beside its blocks."""
        model = {"name": self.model.name, "weights": self.model.weights, "config": self.model.config}
        return encoding.canonical_json(
            {"namespace": self.namespace, **model, "version": self.weights_version, "layout": self.layout.to_json()}
        )

    def stored_keys(self, prefix_keys: Sequence[bytes]) -> Sequence[bytes]:
        """Return the key under which each of `Prefix.keys` is stored in this scope."""
        before = encoding.field("scope", self.digest) + encoding.header("block", b"b", 32)
        if len(prefix_keys) > _MOST_KEPT:
            return _Derived(before, prefix_keys)
        return [hashlib.sha256(before + key).digest() for key in prefix_keys]


@dataclass(frozen=True)
class _Derived(Sequence[bytes]):
    """Derives each key when it is asked for, so that a very long chain takes no memory."""

    before: bytes
    prefix_keys: Sequence[bytes] = field(repr=False)

    def __len__(self) -> int:
        return len(self.prefix_keys)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return _Derived(self.before, self.prefix_keys[place])
        return hashlib.sha256(self.before + self.prefix_keys[place]).digest()
