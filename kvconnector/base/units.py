"""Formats sizes and counts for messages."""


def size(count: int) -> str:
    """Return a number of bytes with a binary unit, such as `1.5 GiB`."""
    power = min(4, max(0, count.bit_length() - 1) // 10)
    return f"{count / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{count} B"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as `1 block` or `2,048 blocks`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
