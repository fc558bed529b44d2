"""Splits a request into full blocks, and gives each a key that digests every token up to the block's end."""

from __future__ import annotations

import hashlib
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, Sized
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from kvconnector.base.errors import whole_number
from kvconnector.base.tensors import is_tensor
from kvconnector.keys import digest_pairs, encoding, salts
from kvconnector.keys.limits import Limits
from kvconnector.keys.media import Media

MAX_TOKENS = 1 << 24
_TOKENS_AT_ONCE = 1 << 16
_KEY_BYTES = 32
_BEFORE_PARENT = encoding.header("parent", b"b", _KEY_BYTES)
_NO_TOKENS = np.empty(0, "<i4")


@dataclass(frozen=True, repr=False)
class Prefix:
    """An immutable chain of blocks. Make one with `from_tokens` or `from_hashes`.

    `keys` has one entry per full block.
    """

    block_size: int
    keys: tuple[bytes, ...]
    _tokens: NDArray[Any] = field(compare=False)  # may go on into a partial block; 32 bits wide where they all fit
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
    _root: bytes = field(default=b"", compare=False)  # what stands for the parent of block 0 in a chain of tokens
    _salt_digest: bytes = field(default=salts.NONE, compare=False)
    _limits: Limits | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        blocks = min(len(self.keys), self._prompt_tokens // self.block_size - self._first_block)
        if not self._prompt_key and blocks > 0:
            object.__setattr__(self, "_prompt_key", self.keys[blocks - 1])

    @cached_property
    def token_ids(self) -> tuple[int, ...]:
        """The tokens of the full blocks. Empty for a prefix made from hashes."""
        return tuple(self._tokens[: len(self.keys) * self.block_size].tolist())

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
        tenant: str | None = None,
    ) -> Prefix:
        """Return the prefix made of the full blocks of `token_ids`, each of `block_size` tokens.

        For a save, pass only tokens whose KV has been computed. Requests share blocks only if they have the same
        `salt`, `adapter` and `media`. `adapter` identifies a LoRA adapter by its content. Tokens from `prompt_length`
        on are generated output, which is saved only if KVC_CACHE_OUTPUT is on.

        Quotas and erasure go by `salt`. If that is not the request's own cache salt, give this as `tenant`, or an empty
        string if the request has none. `tenant` does not enter the keys.

        Raises `ValueError` for a wrong argument, or for more than 16,777,216 tokens.
        """
        block_size = within_a_prefix("block_size", block_size, 1)
        items = _ordered(media)
        tokens = _token_array(token_ids, items)
        if _is_paired(adapter):
            options: dict[str, Any] = {"salt": salt, "media": items, "prompt_length": prompt_length}
            options.update(tenant=tenant)
            return _under_both(adapter, lambda name: cls.from_tokens(tokens, block_size, adapter=name, **options))
        root = _root("tokens", block_size, salt, adapter)
        keys = _chain(root, tokens, block_size, items, 0)
        plain = salt is None and adapter is None and not items
        prompt_length = _optional("prompt_length", prompt_length)
        origin: dict[str, Any] = {"_root": root, "_salt_digest": _salt_digest(salt or "", tenant)}
        return cls(block_size, keys, _compact(tokens), items, len(tokens), prompt_length, plain, **origin)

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
        tenant: str | None = None,
    ) -> Prefix:
        """Return a prefix from an engine's own block hashes, each of which must cover all tokens up to its block's end.

        To start in the middle of a chain, give the index of `hashes[0]` as `first_block`, and the hash before it as
        `parent`. Keys, block ids and results then count from `hashes[0]`. Media offsets, `prompt_length` and
        `token_count` (the request's length, by default the end of the last block) still count from the request's first
        token.

        The other arguments and the errors are those of `from_tokens`. The hashes may cover a cache salt, so without
        `salt` or `tenant` the blocks count as those of an unknown one.
        """
        block_size = within_a_prefix("block_size", block_size, 1)
        first_block = within_a_prefix("first_block", first_block)
        if isinstance(hashes, str | bytes | Set | Mapping) or not isinstance(hashes, Sized):
            raise ValueError("hashes must be a sequence with one hash for each full block")
        end = first_block + _length(hashes)
        _check_length(end * block_size)
        items = _ordered(media)
        if _is_paired(adapter):
            options: dict[str, Any] = {"salt": salt, "media": items, "prompt_length": prompt_length}
            options.update(token_count=token_count, first_block=first_block, parent=parent, tenant=tenant)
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
        place: dict[str, Any] = {"_first_block": first_block, "_parent": parent_key, "_is_hashed": True}
        place["_salt_digest"] = _salt_digest(salt, tenant)
        return cls(block_size, tuple(keys), _NO_TOKENS, items, tokens, prompt_length, False, **place)

    def limited(
        self,
        *,
        max_offload_tokens: int | None = None,
        max_load_tokens: int | None = None,
        load_tiers: Iterable[str] | None = None,
    ) -> Prefix:
        """Return this prefix with limits for one request, in place of any that it has. None stands for no limit.

        A save stores only the blocks within the request's first `max_offload_tokens` tokens. A lookup, a prefetch and a
        load cover at most `max_load_tokens` tokens from their `start` on, and read only DRAM and the `load_tiers`,
        which are named as in `Transfer.by_tier`. Raises `ValueError` for a wrong argument.
        """
        limits = Limits.checked(max_offload_tokens, max_load_tokens, load_tiers)
        return self._with_limits(None if limits == Limits() else limits)

    def _with_limits(self, limits: Limits | None) -> Prefix:
        if limits == self._limits:
            return self
        return replace(self, _limits=limits, _sampled=self._sampled and self._sampled._with_limits(limits))

    def extended(self, token_ids: Iterable[int]) -> Prefix:
        """Return what `from_tokens` would give with `token_ids` after the request's tokens. Only new blocks are hashed.

        Raises `ValueError` for wrong tokens, and for a prefix that was made from hashes or cut by `head` or `tail`.
        """
        if self._is_hashed or len(self._tokens) < self._token_count:
            raise ValueError("only a whole prefix from Prefix.from_tokens can be extended")
        more = _token_array(token_ids, self._media, self._token_count)
        return self._grown(np.concatenate([self._tokens, _compact(more)]))

    def _grown(self, tokens: NDArray[Any]) -> Prefix:
        size, known = self.block_size, len(self.keys)
        keys = self.keys + _chain(self.keys[-1] if known else self._root, tokens, size, self._media, known)
        sampled = self._sampled and replace(self._sampled._grown(tokens), _tokens=_NO_TOKENS)
        return replace(self, keys=keys, _tokens=tokens, _token_count=len(tokens), _prompt_key=b"", _sampled=sampled)

    def head(self, blocks: int) -> Prefix:
        """Return the first `blocks` blocks. They still belong to the same request, so `reusable` answers as before."""
        if (blocks := whole_number("blocks", blocks)) >= len(self.keys):
            return self
        keys, tokens = self.keys[:blocks], self._tokens[: blocks * self.block_size]
        return replace(self, keys=keys, _tokens=tokens, _sampled=self._sampled and self._sampled.head(blocks))

    def tail(self, start: int) -> Prefix:
        """Return the blocks from `start` on, to send to a process that has the earlier ones and joins them with `+`."""
        if not (start := min(whole_number("start", start), len(self.keys))):
            return self
        return replace(
            self,
            keys=self.keys[start:],
            _tokens=self._tokens[start * self.block_size :],
            _plain=False,
            _first_block=self._first_block + start,
            _parent=self.keys[start - 1],
            _sampled=self._sampled and self._sampled.tail(start),
        )

    def __add__(self, later: Prefix) -> Prefix:
        """Join the `tail` that begins where this prefix ends. Raises `ValueError` for any other prefix."""
        if not isinstance(later, Prefix):
            return NotImplemented
        end, last = self._first_block + len(self.keys), self.keys[-1] if self.keys else self._parent
        if (later._first_block, later._parent) != (end, last):
            raise ValueError("the second prefix does not begin where the first ends")
        if not self.keys:
            return later
        return replace(
            later,
            keys=self.keys + later.keys,
            _tokens=np.concatenate([self._tokens[: len(self.keys) * self.block_size], later._tokens]),
            _plain=self._plain,
            _first_block=self._first_block,
            _parent=self._parent,
            _sampled=self._sampled and later._sampled and self._sampled + later._sampled,
        )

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

    def _within(self, tokens: int | None) -> Prefix:
        """Return the blocks that lie within the request's first `tokens` tokens, or all for None."""
        return self if tokens is None else self.head(max(0, tokens // self.block_size - self._first_block))

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"keys": b"".join(self.keys), "_tokens": (self._tokens.tobytes(), self._tokens.dtype.str)}
        state.pop("token_ids", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        keys = tuple(np.frombuffer(state["keys"], f"V{_KEY_BYTES}").tolist())
        vars(self).update(state, keys=keys, _tokens=np.frombuffer(*state["_tokens"]))

    def __repr__(self) -> str:
        # Tokens give away the prompt, so they stay out of logs and tracebacks.
        return f"Prefix({len(self.keys)} blocks of {self.block_size} tokens)"


def within_a_prefix(name: str, value: Any, minimum: int = 0) -> int:
    """Return the argument `name` as an int. Raises `ValueError` unless it is at most the length of a prefix."""
    if (number := whole_number(name, value, minimum)) > MAX_TOKENS:
        raise ValueError(f"{name} is too large: a prefix holds at most {MAX_TOKENS:,} tokens")
    return number


def _chain(key: bytes, tokens: NDArray[Any], block_size: int, items: Sequence[Media], first: int) -> tuple[bytes, ...]:
    """Return the keys of the full blocks of `tokens` from block `first` on, given the `key` before them."""
    end = len(tokens) // block_size
    if first >= end:
        return ()
    header = encoding.header("tokens", b"b", 8 * block_size)
    rows = np.empty(end - first, [("header", f"V{len(header)}"), ("tokens", "<i8", (block_size,))])
    rows["header"], rows["tokens"] = header, tokens[first * block_size : end * block_size].reshape(-1, block_size)
    contents = rows.view(f"V{rows.itemsize}").tolist()
    later = [item for item in items if item.offset + item.length > first * block_size]
    for block, encoded in _media_by_block(later, block_size, end).items():
        if block >= first:
            contents[block - first] += encoded
    sha256, before = hashlib.sha256, _BEFORE_PARENT
    return tuple([key := sha256(before + key + content).digest() for content in contents])


def _compact(tokens: NDArray[np.int64]) -> NDArray[Any]:
    """Return a copy that the caller cannot change, at half the size if every token fits."""
    narrow = tokens.astype("<i4")
    return narrow if (narrow == tokens).all() else tokens.copy()


def _is_paired(adapter: object) -> TypeGuard[str]:
    return isinstance(adapter, str) and bool(digest_pairs.pairs_in(adapter))


def _under_both(adapter: str, chain: Callable[[str], Prefix]) -> Prefix:
    sampled = replace(chain(digest_pairs.as_sampled(adapter)), _tokens=_NO_TOKENS)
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
    return encoding.digest(source, block_size=block_size, salt=salt, adapter=adapter)


def _salt_digest(salt: str | None, tenant: str | None) -> bytes:
    if tenant is not None and not isinstance(tenant, str):
        raise ValueError(f"tenant must be a string or None, not {type(tenant).__name__}")
    name = salt if tenant is None else tenant
    return salts.UNKNOWN if name is None else salts.digest(name)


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
        within_a_prefix("the end of a media item", item.offset + item.length)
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
    if type(token_ids) in (list, tuple) and 0 < len(token_ids) <= MAX_TOKENS // 16 and type(token_ids[0]) is int:
        with suppress(struct.error, TypeError):  # several times faster than NumPy, but it copies the list
            return np.frombuffer(struct.Struct(f"<{len(token_ids)}q").pack(*token_ids), "<i8")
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


def _token_array(token_ids: Any, items: Sequence[Media], before: int = 0) -> NDArray[np.int64]:
    """Check the tokens that follow the request's first `before`, and return them as an array."""
    if token_ids is None:
        token_ids = ()
    if isinstance(token_ids, str | bytes | set | dict) or not isinstance(token_ids, Iterable):
        raise ValueError(f"token_ids must be a sequence of integers, not {type(token_ids).__name__}")
    if not isinstance(token_ids, Sized):
        token_ids = _drain(iter(token_ids))
    if getattr(token_ids, "ndim", 1) != 1:
        raise ValueError(f"token_ids must be one flat sequence, not of shape {tuple(token_ids.shape)}")
    _check_length(before + _length(token_ids))
    tokens = _integers(token_ids.cpu() if is_tensor(token_ids) else token_ids)
    # Engines write a negative id where a token is not known yet; only a media digest can say what it stands for.
    unknown = tokens < 0
    for item in items:
        unknown[max(0, item.offset - before) : max(0, item.offset + item.length - before)] = False
    if unknown.any():
        raise ValueError(f"token {before + int(unknown.argmax())} has a negative id, and no media item covers it")
    return tokens
