"""What the tests of tenants and retention share."""

import hashlib
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tests.local import files
from tests.support import Engine

HOUR = 3600
KEYS = [hashlib.sha256(name).hexdigest() for name in (b"first", b"second", b"third")]


def content_of(*folders):
    """The names and bytes of the files under `folders`, which may be deleted meanwhile."""
    parts = []
    for path in (Path(here, name) for folder in folders for here, _, names in os.walk(folder) for name in names):
        with suppress(FileNotFoundError):
            parts += [bytes(path), path.read_bytes()]
    return b"".join(parts)


def traces(content, prefix, engine=None):
    """How many blocks of `prefix` have their first or their last bytes in `content`."""
    blocks = ((engine or _ENGINE).kv(prefix, place).tobytes() for place in range(len(prefix.keys)))
    return sum(block[:32] in content or block[-32:] in content for block in blocks)


def allocated(folder, pattern):
    """The bytes that the file system has given to the files."""
    return sum(path.stat().st_blocks * 512 for path in files(folder, pattern))


def by_tenant(cli, tier, amount="blocks"):
    """What `stats` shows in `tier` by namespace and salt's digest."""
    rows = cli("stats", "--json").json["tenants"]
    return +Counter({(row["namespace"], row["salt_digest"]): row[amount][tier] for row in rows})


def digest(salt):
    return hashlib.sha256(salt.encode()).hexdigest()[:16]


_ENGINE = Engine(blocks=1)
