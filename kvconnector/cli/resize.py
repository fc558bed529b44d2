"""Implements `kvconnector resize`, which changes the capacity of the `local` store while engines use it."""

from typing import Annotated

import typer

from kvconnector.base import units
from kvconnector.cli import terminal
from kvconnector.diagnose.stores import open_stores
from kvconnector.settings import Settings, parse_size

_LEAST = 1 << 20


def resize(
    dram: Annotated[str | None, typer.Option(help="The DRAM tier's new capacity, such as 64g.")] = None,
    disk: Annotated[str | None, typer.Option(help="The disk tier's new capacity, such as 2t.")] = None,
    as_json: terminal.AsJson = False,
) -> None:
    """Change the capacity of this machine's tiers. Shrinking evicts, and gives the room back. Safe beside engines."""
    sizes = {tier: _size(tier, text) for tier, text in (("dram", dram), ("disk", disk)) if text is not None}
    if not sizes:
        raise ValueError("no size is given: pass --dram, --disk or both")
    settings, rows = Settings.load(backend="local"), []
    # With a size of 0, the tier would not be listed.
    with open_stores(settings.model_copy(update={f"{tier}_size": None for tier in sizes})) as (store,):
        for inventory in store.inventories:
            if size := sizes.get(tier := inventory.tier.partition("-")[0]):  # root also sees dram-1000 and the like
                before = inventory.capacity()
                with terminal.progress("Resizing"):
                    inventory._resize(size)
                rows.append({"tier": inventory.tier, "previous_bytes": before, "capacity_bytes": size})
                if not as_json:
                    terminal.say(f"{inventory.tier}: {units.size(before or 0)} is now {units.size(size)}.")
                    if getattr(settings, f"{tier}_size") not in (None, size):
                        terminal.say(f"Change KVC_{tier.upper()}_SIZE too, or the next engine to start will undo this.")
    if as_json:
        terminal.print_json({"tiers": rows})


def _size(tier: str, text: str) -> int:
    try:
        size = parse_size(text)
    except ValueError as error:
        raise ValueError(f"--{tier} {text!r} is not valid: {error}") from None
    if size < _LEAST:
        raise ValueError(f"--{tier} {text!r} is below 1 MiB: to turn the tier off, set KVC_{tier.upper()}_SIZE=0")
    return size
