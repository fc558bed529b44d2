"""Compares two scopes, and puts the result in words such as "same weights, but float16 there and bfloat16 here"."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kvconnector.backend.encryption import scope_under
from kvconnector.keys.layout import ENCRYPTED, NO_KEY, Layout
from kvconnector.keys.scope import Scope
from kvconnector.telemetry.logs import printable

_MOST_PHRASES = 3  # in one sentence
_LONGEST_VALUE = 60
_DEEPEST = 16
_DIGEST = re.compile(r"[0-9a-f]{32,}")
_WORD = re.compile(r"[\w.+-]+")

_Path = tuple[str | int, ...]


@dataclass(frozen=True)
class Difference:
    """One way in which two scopes differ, with the value in each. None stands for unset.

    `field` names a part of the scope, or is `config.` followed by the name of a configuration entry.
    """

    field: str
    there: Any
    here: Any


def between(there: Scope, here: Scope) -> list[Difference]:
    """List what keeps two scopes from sharing blocks. The list is empty only if they do share them.

    A likely cause, such as the dtype, comes before its effects, such as the tensors' shapes.
    """
    key_ids = there.layout._key_id, here.layout._key_id
    there, here = scope_under(there, None), scope_under(here, None)
    pairs = {
        "encryption_key": key_ids,
        "namespace": (there.namespace, here.namespace),
        "weights_version": (there.weights_version, here.weights_version),
        "dtype": (dtype_of(there.layout), dtype_of(here.layout)),
        "weights": (there.model.weights, here.model.weights),
        **{
            name: (getattr(there.layout, name), getattr(here.layout, name))
            for name in ("block_size", "shard", "window", "chunked", "variant")
        },
    }
    found = [Difference(field, *pair) for field, pair in pairs.items() if pair[0] != pair[1]]
    found += in_config(there.model.config, here.model.config)
    if there.layout.group != here.layout.group:
        found.append(Difference("group", there.layout.group, here.layout.group))
    return found + _in_tensors(there.layout, here.layout)


def are_near(there: Scope, here: Scope) -> bool:
    """Return whether two scopes seem to be of the same model, so that their difference is worth a warning."""
    if there.model.weights == here.model.weights or there.model.name == here.model.name != "":
        return True
    # KVC_WEIGHTS_VERSION is mixed into the weights' digest, so across versions only the configuration can match.
    return there.weights_version != here.weights_version and there.model.config == here.model.config != ""


def sentence(differences: Sequence[Difference]) -> str:
    """Return a sentence on how two scopes differ, given the whole result of `between`."""
    if not differences:
        return "no difference"
    same_weights = all(difference.field != "weights" for difference in differences)
    return f"same weights, but {phrases(differences)}" if same_weights else phrases(differences)


def phrases(differences: Sequence[Difference]) -> str:
    """Return the first few `differences` in words, leaving out those that are the effect of another."""
    fields = {difference.field: difference for difference in differences}
    told = list(dict.fromkeys(_phrase(each, fields) for each in differences if not _follows(each, fields)))
    if len(told) > _MOST_PHRASES:
        told[_MOST_PHRASES:] = [f"and {len(told) - _MOST_PHRASES} more"]
    return "; ".join(told)


def dtype_of(layout: Layout) -> str:
    """Return the dtype of the layout's tensors, or their several dtypes joined by `+`."""
    return "+".join(dict.fromkeys(piece.dtype for piece in layout._pieces if not piece.dtype.startswith(ENCRYPTED)))


def _follows(difference: Difference, fields: dict[str, Difference]) -> bool:
    """Return whether `difference` is probably just the effect of another one in `fields`."""
    if difference.field == "weights":
        return "weights_version" in fields  # the version is mixed into the weights' digest
    if difference.field in ("shape", "order"):
        return bool(fields.keys() & {"block_size", "shard", "dtype"})
    if difference.field == "variant":
        # The variants may differ only in a digest, which can also cover the block size and the heads.
        words = [word for side in _unshared_words(difference) for word in side if not _DIGEST.fullmatch(word)]
        if not words:
            return bool(fields.keys() & {"block_size", "shard", "dtype", "window"})
        return "dtype" in fields and all(_is_dtype(word, fields["dtype"]) for word in words)
    if difference.field.startswith("config") and "dtype" in fields:
        return all(_is_dtype(value, fields["dtype"]) for value in (difference.there, difference.here))
    return False


def _is_dtype(value: object, dtypes: Difference) -> bool:
    return str(value).removeprefix("torch.") in (dtypes.there, dtypes.here)


def _phrase(difference: Difference, fields: dict[str, Difference]) -> str:
    field, sides = difference.field, [_shown(difference.there), _shown(difference.here)]
    if field == "weights":
        return f"other weights (or {'the same ones, cast' if 'dtype' in fields else 'another KVC_FINGERPRINT'})"
    if field == "encryption_key":
        key_id = difference.there or difference.here
        if key_id == NO_KEY:
            return "not encrypted, though KVC_ENCRYPTION_KEY_FILE is set"
        return printable(f"encrypted with key {key_id}, which is not in KVC_ENCRYPTION_KEY_FILE")
    if field == "dtype":
        return printable(f"{difference.there} there and {difference.here} here")
    if field == "variant":
        words = [[word for word in side if not _DIGEST.fullmatch(word)] for side in _unshared_words(difference)]
        if all(words):
            sides = [_shown(" ".join(side)) for side in words]
        elif not any(words):
            return "another attention kernel or cache option"
    names = {"variant": "engine or kernel", "weights_version": "KVC_WEIGHTS_VERSION", "block_size": "block size"}
    name = names.get(field, field.removeprefix("config."))
    return printable(f"{name} {sides[0]} there and {sides[1]} here")


def _unshared_words(difference: Difference) -> tuple[list[str], list[str]]:
    there, here = _WORD.findall(difference.there), _WORD.findall(difference.here)
    return [word for word in there if word not in here], [word for word in here if word not in there]


def _shown(value: object) -> str:
    text = "unset" if value is None or value == "" else printable(repr(value))
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."


def in_config(there: str, here: str) -> list[Difference]:
    """List the entries in which two configurations differ."""
    if there == here:
        return []
    left, right = dict(_entries(there or {}, ())), dict(_entries(here or {}, ()))
    found = []
    for path in left | right:
        # Leave the enclosing keys, such as the file's name, out of the entry's name: they only make it longer.
        names = [step for step in path if isinstance(step, str) and step not in ("config", "config.json", "hf_config")]
        if (pair := (left.get(path), right.get(path)))[0] != pair[1]:
            found.append(Difference(".".join(["config", *names]), *pair))
    unique = {repr(difference): difference for difference in found}
    return list(unique.values()) or [Difference("config", there, here)]


def _entries(value: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    """Yield the path and value of each entry. Strings that hold JSON are parsed, since plugins nest JSON in JSON."""
    if len(path) >= _DEEPEST:
        yield path, value
        return
    if isinstance(value, str) and value[:1] in ("{", "["):
        try:
            value = json.loads(value, parse_constant=str)
        except (RecursionError, ValueError):
            yield path, value
            return
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _entries(inner, (*path, name))
    elif isinstance(value, list) and any(isinstance(item, dict) or str(item)[:1] == "{" for item in value):
        for place, inner in enumerate(value):
            yield from _entries(inner, (*path, place))
    else:
        yield path, value


def _in_tensors(there: Layout, here: Layout) -> list[Difference]:
    if len(there._pieces) != len(here._pieces):
        return [Difference("tensors", len(there._pieces), len(here._pieces))]
    for left, right in zip(there._pieces, here._pieces, strict=True):
        if left.shape != right.shape:
            return [Difference("shape", list(left.shape), list(right.shape))]
        if left.order != right.order:
            return [Difference("order", list(left.order), list(right.order))]
        if left != right and dtype_of(there) == dtype_of(here):
            return [Difference("tensors", f"{left.dtype} of {left.item_bytes}", f"{right.dtype} of {right.item_bytes}")]
    return []
