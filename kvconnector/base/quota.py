"""A cap on the bytes in a tier, as a size or as a share of the tier's capacity."""

from fractions import Fraction

_PARTS = 1_000_000
NONE = 1 << 60


def packed(setting: str | None) -> int:
    """Return a valid setting as one number: its bytes, or minus its millionths of the capacity."""
    if setting is None:
        return NONE
    return -int(Fraction(setting[:-1]) * _PARTS / 100) if setting.endswith("%") else int(setting)


def in_bytes(quota: int, capacity: int) -> int:
    """Return what a result of `packed` allows in a tier of `capacity` bytes."""
    return quota if quota >= 0 else capacity * -quota // _PARTS
