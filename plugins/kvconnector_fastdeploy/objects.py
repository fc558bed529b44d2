"""Groups the separate K, V and scale objects of FastDeploy's batches into blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

KINDS = ("key", "value", "key_scale", "value_scale")


def split_key(key: str) -> tuple[str, str]:
    """Split `key` into its block's name (weights version, hash and rank) and one of `KINDS`, or return "" twice."""
    for kind in KINDS:
        if key.endswith(f"_{kind}"):
            return key[: -len(kind) - 1], kind
    return "", ""


@dataclass(frozen=True)
class Block:
    """One block's name, and the index in the batch and the address of each of its objects."""

    name: str
    places: tuple[int, ...]
    addresses: tuple[int, ...]


def leading_blocks(
    keys: Sequence[str],
    addresses: Sequence[int],
    sizes: Sequence[int],
    expected: Sequence[int],
    buffers: Sequence[range],
) -> Iterator[Block]:
    """Yield the blocks of a batch in order, up to the first invalid one.

    A block is invalid if it lacks an object, or has one that is not of the `expected` size or is outside `buffers`.
    """
    by_name: dict[str, dict[str, int]] = {}
    for place, key in enumerate(keys):
        name, kind = split_key(key)
        by_name.setdefault(name, {}).setdefault(kind, place)
    for name, found in by_name.items():
        if found.keys() != set(KINDS[: len(expected)]):
            return
        places = tuple(found[kind] for kind in KINDS[: len(expected)])
        for place, size in zip(places, expected, strict=True):
            first, last = int(addresses[place]), int(addresses[place]) + size - 1
            if sizes[place] != size or not any(first in buffer and last in buffer for buffer in buffers):
                return
        yield Block(name, places, tuple(int(addresses[place]) for place in places))


def runs(blocks: Sequence[Block], sizes: Sequence[int]) -> Iterator[range]:
    """Split `blocks` into ranges that lie in consecutive slots. FastDeploy's own batches are a single range."""
    start = 0
    for end, block in enumerate(blocks, 1):
        following = tuple(address + size for address, size in zip(block.addresses, sizes, strict=True))
        if end == len(blocks) or blocks[end].addresses != following:
            yield range(start, end)
            start = end
