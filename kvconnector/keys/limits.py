"""What one request has opted out of."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from kvconnector.base.errors import whole_number


@dataclass(frozen=True)
class Limits:
    """The arguments of `Prefix.limited`. None stands for no limit."""

    max_offload_tokens: int | None = None
    max_load_tokens: int | None = None
    load_tiers: frozenset[str] | None = None

    @classmethod
    def checked(cls, max_offload_tokens: Any, max_load_tokens: Any, load_tiers: Any) -> "Limits":
        """Raises `ValueError` for a wrong argument."""
        if load_tiers is not None:
            is_list = isinstance(load_tiers, Iterable) and not isinstance(load_tiers, str | bytes)
            load_tiers = list(load_tiers) if is_list else [None]
            if not all(isinstance(name, str) for name in load_tiers):
                raise ValueError("load_tiers must be a list of the names of tiers, such as ['disk', 'mooncake']")
        return cls(
            None if max_offload_tokens is None else whole_number("max_offload_tokens", max_offload_tokens),
            None if max_load_tokens is None else whole_number("max_load_tokens", max_load_tokens),
            None if load_tiers is None else frozenset(name.lower() for name in load_tiers),
        )

    def reads(self, name: str) -> bool:
        """Say whether a backend, or the `disk` of `local`, may be read. The DRAM of `local` always may."""
        tiers = self.load_tiers
        return tiers is None or name in tiers or name == "local" or (name == "disk" and "local" in tiers)
