"""Splits a request into full blocks, and gives each a key that digests every token up to the block's end."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, Sized
from dataclasses import dataclass, field, replace
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from kvconnector.base.errors import whole_number
from kvconnector.base.tensors import is_tensor
from kvconnector.keys import digest_pairs, encoding
from kvconnector.keys.media import Media

MAX_TOKENS = 1 << 24
_TOKENS_AT_ONCE = 1 << 16


@dataclass(frozen=True, repr=False)
class Prefix:
    """An immutable chain of blocks. Make one with `from_tokens` or `from_hashes`.

    `keys` has one entry per full block. `token_ids` holds just the tokens of those blocks, and is empty for a prefix
    made from hashes.
    """

    block_size: int
    keys: tuple[bytes, ...]
    token_ids: tuple[int, ...] = field(compare=False)
    _media: tuple[Media, ...] = field(compare=False)
    _token_count: int = field(compare=False)
    _prompt_length: int | None = field(compare=False)
    _plain: bool = field(compare=False)  # no salt, adapter or media: the tokens alone identify it
    _first_block: int = field(default=0, compare=False)
    _parent: bytes | None = field(default=None, compare=False)
    _prompt_key: bytes = field(default=b"", compare=False)  # of the prompt's last full block, which `head` may cut off
    _pairs: tuple[digest_pairs.Pair, ...] = field(default=(), compare=False)  # found in `adapter`
    _sampled: Prefix | None = field(default=None, compare=False)  # the same chain under their sampled digests
    _is_hashed: bool = field(default=False, compare=False)  # made by `from_hashes`

    def __post_init__(self) -> None:
        blocks = min(len(self.keys), self._prompt_tokens // self.block_size - self._first_block)
        if not self._prompt_key and blocks > 0:
            object.__setattr__(self, "_prompt_key", self.keys[blocks - 1])

    @property
    def _prompt_tokens(self) -> int:
        return self._token_count if self._prompt_length is None else self._prompt_length

    @classmethod
    def from_tokens(
        cls,
        token_ids: Iterable[int] | None,
        block_size: int,
        *,
        salt: str | None = None,
        adapter: str | None = None,
        media: Iterable[Media] | None = None,
        prompt_length: int | None = None,
    ) -> Prefix:
        """Return the prefix made of the full blocks of `token_ids`, each of `block_size` tokens.

        For a save, pass only tokens whose KV has been computed. Requests share blocks only if they have the same
        `salt`, `adapter` and `media`. `adapter` identifies a LoRA adapter by its content. Tokens from `prompt_length`
        on are generated output, which is saved only if KVC_CACHE_OUTPUT is on.

        Raises `ValueError` for a wrong argument, or for more than 16,777,216 tokens.
        """
        block_size = whole_number("block_size", block_size, 1)
        items = _ordered(media)
        tokens = _token_array(token_ids, items)
        if _is_paired(adapter):
            options: dict[str, Any] = {"salt": salt, "media": items, "prompt_length": prompt_length}
            return _under_both(adapter, lambda name: cls.from_tokens(tokens, block_size, adapter=name, **options))
        count = len(tokens) // block_size
        overlapping = _media_by_block(items, block_size, count)
        raw, step = tokens.tobytes(), 8 * block_size
        before_parent, before_tokens = encoding.header("parent", b"b", 32), encoding.header("tokens", b"b", step)
        key, keys = _root("tokens", block_size, salt, adapter), []
        for block in range(count):
            content = before_tokens + raw[block * step : (block + 1) * step] + overlapping.get(block, b"")
            key = hashlib.sha256(before_parent + key + content).digest()
            keys.append(key)
        kept = tuple(tokens[: count * block_size].tolist())
        plain = salt is None and adapter is None and not items
        return cls(block_size, tuple(keys), kept, items, len(tokens), _optional("prompt_length", prompt_length), plain)

    @classmethod
    def from_hashes(
        cls,
        hashes: Sequence[bytes | str],
        block_size: int,
        *,
        salt: str | None = None,
        adapter: str | None = None,
        media: Iterable[Media] | None = None,
        prompt_length: int | None = None,
        token_count: int | None = None,
        first_block: int = 0,
        parent: bytes | str | None = None,
    ) -> Prefix:
        """Return a prefix from an engine's own block hashes, each of which must cover all tokens up to its block's end.

        To start in the middle of a chain, give the index of `hashes[0]` as `first_block`, and the hash before it as
        `parent`. Keys, block ids and results then count from `hashes[0]`. Media offsets, `prompt_length` and
        `token_count` (the request's length, by default the end of the last block) still count from the request's first
        token.

        The other arguments and the errors are those of `from_tokens`.
        """
        block_size = whole_number("block_size", block_size, 1)
        first_block = whole_number("first_block", first_block)
        if isinstance(hashes, str | bytes | Set | Mapping) or not isinstance(hashes, Sized):
            raise ValueError("hashes must be a sequence with one hash for each full block")
        end = first_block + _length(hashes)
        _check_length(end * block_size)
        items = _ordered(media)
        if _is_paired(adapter):
            options: dict[str, Any] = {"salt": salt, "media": items, "prompt_length": prompt_length}
            options.update(token_count=token_count, first_block=first_block, parent=parent)
            return _under_both(adapter, lambda name: cls.from_hashes(hashes, block_size, adapter=name, **options))
        overlapping = _media_by_block(items, block_size, end)
        context = _root("hashes", block_size, salt, adapter)
        # The engine's hashes may not cover media, so an item also enters the keys of all the blocks after it.
        contexts: dict[int, bytes] = {}
        for block, encoded in overlapping.items():
            contexts[block] = encoding.digest("media", context=next(reversed(contexts.values()), context), of=encoded)
        context = next((contexts[block] for block in reversed(contexts) if block < first_block), context)
        parent_key = None if parent is None else _hashed_key(context, parent)
        keys = []
        for block, value in enumerate(hashes, first_block):
            context = contexts.get(block, context)
            keys.append(_hashed_key(context, value))
        if len(set(keys)) < len(keys):
            raise ValueError("hashes must be chained, but the same hash stands for two blocks")
        tokens = end * block_size if token_count is None else whole_number("token_count", token_count, end * block_size)
        prompt_length = _optional("prompt_length", prompt_length)
        return cls(
            block_size, tuple(keys), (), items, tokens, prompt_length, False, first_block, parent_key, _is_hashed=True
        )

    def head(self, blocks: int) -> Prefix:
        """Return the first `blocks` blocks. They still belong to the same request, so `reusable` answers as before."""
        blocks = whole_number("blocks", blocks)
        keys, tokens = self.keys[:blocks], self.token_ids[: blocks * self.block_size]
        return replace(self, keys=keys, token_ids=tokens, _sampled=self._sampled and self._sampled.head(blocks))

    def reusable(self, matched: int) -> int:
        """Return how many of the `matched` leading blocks an engine may skip.

        This leaves at least one token of the request to compute, and never resumes in the middle of a media item.
        """
        size = self.block_size
        blocks = self._first_block + min(whole_number("matched", matched), len(self.keys))
        cut = min(blocks, (self._token_count - 1) // size) * size
        for item in reversed(self._media):
            if item.offset < cut < item.offset + item.length:
                cut = item.offset // size * size
        return max(0, cut // size - self._first_block)

    def _without_output(self) -> Prefix:
        if self._prompt_length is None:
            return self
        return self.head(max(0, self._prompt_length // self.block_size - self._first_block))

    def __repr__(self) -> str:
        # Tokens give away the prompt, so they stay out of logs and tracebacks.
        return f"Prefix({len(self.keys)} blocks of {self.block_size} tokens)"


def _is_paired(adapter: object) -> TypeGuard[str]:
    return isinstance(adapter, str) and bool(digest_pairs.pairs_in(adapter))


def _under_both(adapter: str, chain: Callable[[str], Prefix]) -> Prefix:
    sampled = replace(chain(digest_pairs.as_sampled(adapter)), token_ids=())
    return replace(chain(digest_pairs.as_full(adapter)), _pairs=digest_pairs.pairs_in(adapter), _sampled=sampled)


def _optional(name: str, value: int | None) -> int | None:
    return None if value is None else whole_number(name, value)


def _length(items: Sized) -> int:
    try:
        return len(items)
    except OverflowError:  # a range can be too long for `len`
        return MAX_TOKENS + 1


def _check_length(tokens: int) -> None:
    if tokens > MAX_TOKENS:
        raise ValueError(f"a prefix holds at most {MAX_TOKENS:,} tokens, and this one is longer")


def _root(source: str, block_size: int, salt: str | None, adapter: str | None) -> bytes:
    for name, value in (("salt", salt), ("adapter", adapter)):
        if value is not None and not isinstance(value, str):
            raise ValueError(f"{name} must be a string or None, not {type(value).__name__}")
    _check_length(block_size)
    return encoding.digest(source, block_size=block_size, salt=salt, adapter=adapter)


def _hashed_key(context: bytes, value: bytes | str) -> bytes:
    if not isinstance(value, bytes | str) or not value:
        raise ValueError(f"a block hash must be non-empty bytes or a non-empty string, not {value!r}")
    return hashlib.sha256(encoding.field("context", context) + encoding.field("hash", value)).digest()


def _ordered(media: Iterable[Media] | None) -> tuple[Media, ...]:
    if media is not None and not isinstance(media, Iterable):
        raise ValueError(f"media must be a list of Media items, not {type(media).__name__}")
    items = list(media or ())
    for item in items:
        if not isinstance(item, Media):
            raise ValueError(f"media must hold Media items, not {type(item).__name__}")
        _check_length(item.offset + item.length)
    items.sort(key=lambda item: item.offset)
    for earlier, later in itertools.pairwise(items):
        if earlier.offset + earlier.length > later.offset:
            raise ValueError(f"the media items at offsets {earlier.offset} and {later.offset} overlap")
    return tuple(items)


def _media_by_block(items: Sequence[Media], block_size: int, end: int) -> dict[int, bytes]:
    """Encode the items that overlap each block, blocks in rising order."""
    overlapping: dict[int, bytes] = {}
    for item in items:
        encoded = encoding.field(
            "media", encoding.digest("item", offset=item.offset, length=item.length, digest=item.digest)
        )
        last = (item.offset + item.length - 1) // block_size
        for block in range(item.offset // block_size, min(end, last + 1)):
            overlapping[block] = overlapping.get(block, b"") + encoded
    return overlapping


def _integers(token_ids: Any) -> NDArray[np.int64]:
    given = np.asarray(token_ids)
    if given.ndim != 1 or (given.size and (given.dtype.kind not in "iu" or given.max() >= 1 << 63)):
        raise ValueError("token_ids must be one flat sequence of integers below 2**63")
    return given.astype("<i8", copy=False)


def _drain(token_ids: Iterator[Any]) -> NDArray[np.int64]:
    """Read an iterator in pieces: as Python's integers, an endless one would take five times the memory to refuse."""
    pieces, count = [_integers([])], 0
    while piece := list(itertools.islice(token_ids, _TOKENS_AT_ONCE)):
        _check_length(count := count + len(piece))
        pieces.append(_integers(piece))
    return np.concatenate(pieces)


def _token_array(token_ids: Any, items: Sequence[Media]) -> NDArray[np.int64]:
    if token_ids is None:
        token_ids = ()
    if isinstance(token_ids, str | bytes | set | dict) or not isinstance(token_ids, Iterable):
        raise ValueError(f"token_ids must be a sequence of integers, not {type(token_ids).__name__}")
    if not isinstance(token_ids, Sized):
        token_ids = _drain(iter(token_ids))
    if getattr(token_ids, "ndim", 1) != 1:
        raise ValueError(f"token_ids must be one flat sequence, not of shape {tuple(token_ids.shape)}")
    _check_length(_length(token_ids))
    tokens = _integers(token_ids.cpu() if is_tensor(token_ids) else token_ids)
    # Engines write a negative id where a token is not known yet; only a media digest can say what it stands for.
    unknown = tokens < 0
    for item in items:
        unknown[item.offset : item.offset + item.length] = False
    if unknown.any():
        raise ValueError(f"token {int(unknown.argmax())} has a negative id, and no media item covers it")
    return tokens
