"""Digests of cache salts, which tell a namespace's tenants apart. A salt may be a secret, so only these are kept."""

import hashlib

DIGEST_BYTES = 8
NONE = b""
UNKNOWN = b"?"
"""Stands for a salt that is hidden in an engine's own hashes, or that version 0.1 did not record."""


def digest(salt: str) -> bytes:
    """Return the start of the salt's SHA-256, or `NONE` for an empty one."""
    return hashlib.sha256(salt.encode("utf-8", "surrogatepass")).digest()[:DIGEST_BYTES] if salt else NONE


def shown(salt_digest: bytes) -> str:
    return {NONE: "none", UNKNOWN: "not recorded"}.get(salt_digest) or salt_digest.hex()
