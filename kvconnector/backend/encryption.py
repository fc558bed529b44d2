"""Encrypts blocks and their names with the keys in KVC_ENCRYPTION_KEY_FILE. docs/format.md gives the construction."""

from __future__ import annotations

import functools
import hmac
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kvconnector.base.errors import ConfigError
from kvconnector.keys.layout import ENCRYPTED, Piece
from kvconnector.keys.scope import Scope
from kvconnector.settings import Settings, read_config_file

_TAG, _CHECKSUM, _RANDOM = 16, 4, 16
OVERHEAD = _TAG + _CHECKSUM + _TAG + _RANDOM
"""The bytes that encryption adds to a block."""

_BLOCK_NONCE, _CHECKSUM_NONCE = bytes(12), b"\1" + bytes(11)
_MOST_KEYS = 16
_VARIABLE = "KVC_ENCRYPTION_KEY_FILE"


class Key:
    """One key of the file. `id` names it in identities and messages, and tells nothing about it."""

    def __init__(self, secret: bytes) -> None:
        try:
            from cryptography.exceptions import InvalidTag
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM

            AESGCM.decrypt_into  # noqa: B018 - versions before 47 lack it
        except (AttributeError, ImportError):
            raise ConfigError(
                f"{_VARIABLE} needs cryptography 47 or later: run pip install 'kvconnector[encryption]'"
            ) from None
        self._cipher, self._invalid = AESGCM, InvalidTag
        self._for_names, self._for_blocks = _mac(secret, b"kvconnector names"), _mac(secret, b"kvconnector blocks")
        self.id = _mac(secret, b"kvconnector id")[:4].hex()

    def name(self, stored_key: bytes) -> bytes:
        """Return what a block is called in a store, in place of its stored key."""
        return _mac(self._for_names, stored_key)

    def names(self, stored_keys: Sequence[bytes]) -> Sequence[bytes]:
        """Return the `name` of each key. Each is derived when it is read, and a slice is a list."""
        return _Names(self, stored_keys)

    def seal(self, name: bytes, block: memoryview, checksum: int, sealed: memoryview) -> None:
        """Fill `sealed`, which has `OVERHEAD` more bytes than `block`, and must not overlap it."""
        # Each write has an AES key of its own. With one key, random nonces would be safe for only 2**32 blocks.
        cipher, end = self._cipher_for(name, random := os.urandom(_RANDOM)), len(block) + _TAG
        cipher.encrypt_into(_BLOCK_NONCE, block, name, sealed[:end])
        # In the clear, the checksum would confirm a guess at the block.
        sealed[end:] = cipher.encrypt(_CHECKSUM_NONCE, checksum.to_bytes(_CHECKSUM, "little"), name) + random

    def open(self, name: bytes, sealed: memoryview, block: memoryview) -> int | None:
        """Fill `block` and return its checksum, or None unless this key sealed exactly these bytes under `name`."""
        cipher, end = self._cipher_for(name, bytes(sealed[-_RANDOM:])), len(block) + _TAG
        try:
            checksum = cipher.decrypt(_CHECKSUM_NONCE, sealed[end:-_RANDOM], name)
            cipher.decrypt_into(_BLOCK_NONCE, sealed[:end], name, block)
        except self._invalid:
            return None
        return int.from_bytes(checksum, "little")

    def _cipher_for(self, name: bytes, random: bytes) -> Any:
        return self._cipher(_mac(self._for_blocks, name + random))


def keys_of(settings: Settings) -> tuple[Key, ...]:
    """Return the keys in the file, beginning with the one that encrypts, or none. Raises `ConfigError`."""
    if (path := settings.encryption_key_file) is None:
        return ()
    where, secrets = f"{_VARIABLE} names {str(path)!r}", []
    for number, line in enumerate(read_config_file(path, _VARIABLE).splitlines(), 1):
        if text := line.partition("#")[0].strip():
            if not re.fullmatch("[0-9a-fA-F]{64}", text):  # the line may be most of a key, so it is not quoted
                raise ConfigError(f"{where}, whose line {number} is not a key of 64 hexadecimal digits")
            secrets.append(bytes.fromhex(text))
    if not 0 < len(secrets := list(dict.fromkeys(secrets))) <= _MOST_KEYS:
        raise ConfigError(
            f"{where}, which has {len(secrets)} keys: give it 1 to {_MOST_KEYS}, each from `openssl rand -hex 32`"
        )
    return tuple(map(Key, secrets))


@functools.lru_cache(maxsize=256)
def _under(scope: Scope, name: str, key_id: str | None) -> Scope:
    pieces = [piece for piece in scope.layout._pieces if not piece.dtype.startswith(ENCRYPTED)]
    pieces += [Piece(ENCRYPTED + key_id, 1, (OVERHEAD,), (0,))] if key_id else []
    return replace(scope, layout=replace(scope.layout, _pieces=tuple(pieces)))


def scope_under(scope: Scope, key_id: str | None) -> Scope:
    """Return the scope in which the key with this id stores the blocks of `scope`, or for None the plain one."""
    return _under(scope, scope.model.name, key_id)  # scopes are equal whatever their model's name


def _mac(key: bytes, message: bytes) -> bytes:
    return hmac.digest(key, message, "sha256")


class _Names(Sequence[bytes]):
    def __init__(self, key: Key, stored_keys: Sequence[bytes]) -> None:
        self._name, self._stored_keys = functools.cache(key.name), stored_keys

    def __len__(self) -> int:
        return len(self._stored_keys)

    def __getitem__(self, place: Any) -> Any:
        found: Any = self._stored_keys[place]
        return list(map(self._name, found)) if isinstance(place, slice) else self._name(found)
