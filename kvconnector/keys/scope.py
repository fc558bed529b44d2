"""Combines a namespace, a model and a layout, and turns a prefix's keys into the keys that a backend stores."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import chain
from typing import Any

from kvconnector.base.lazy import cached_property
from kvconnector.keys import encoding
from kvconnector.keys.identity import ModelIdentity
from kvconnector.keys.layout import Layout

_MOST_KEPT = 1 << 16
_AT_ONCE = 2048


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
        """Return the key under which each of `Prefix.keys` is stored in this scope. Each is derived when it is read."""
        return _StoredKeys(self._key_header, prefix_keys)

    @property
    def _short_id(self) -> str:
        """What logs and the commands call the scope."""
        return self.digest[:6].hex()

    @cached_property
    def _family(self) -> bytes:
        """A digest that the shards of one model share, and its cache groups if they keep the same blocks."""
        model, layout = self.model, self.layout
        facts = {"weights": model.weights, "config": model.config, "version": self.weights_version}
        return encoding.digest(
            "family", namespace=self.namespace, **facts, size=layout.block_size, window=layout.window
        )

    @cached_property
    def _key_header(self) -> bytes:
        return encoding.field("scope", self.digest) + encoding.header("block", b"b", 32)


class _StoredKeys(Sequence[bytes]):
    """Derives keys on demand, since most calls read only a few. A slice is a list.

    The keys of slices are remembered, unless the chain is so long that they would take much memory.
    """

    def __init__(self, header: bytes, prefix_keys: Sequence[bytes]) -> None:
        self._header, self._prefix_keys = header, prefix_keys
        self._known: list[Any] | None = None

    def __len__(self) -> int:
        return len(self._prefix_keys)

    def __getitem__(self, place: Any) -> Any:
        if not isinstance(place, slice):
            return (self._known and self._known[place]) or sha256(self._header + self._prefix_keys[place]).digest()
        if self._known and all(keys := self._known[place]):
            return keys
        header = self._header
        keys = [sha256(header + key).digest() for key in self._prefix_keys[place]]
        if len(self._prefix_keys) <= _MOST_KEPT:
            self._known = self._known or [None] * len(self._prefix_keys)
            self._known[place] = keys
        return keys

    def __iter__(self) -> Iterator[bytes]:
        return chain.from_iterable(self[first : first + _AT_ONCE] for first in range(0, len(self), _AT_ONCE))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | _StoredKeys) and list(self) == list(other)
