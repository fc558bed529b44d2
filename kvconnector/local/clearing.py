"""Erases a namespace from both tiers for `Connector.clear`, in the way that the command does."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from kvconnector.backend.erasure import Erasure
from kvconnector.local.blocks import within
from kvconnector.local.index.database import Damaged
from kvconnector.local.inventory import TierInventory
from kvconnector.local.recovery import RecoveringStore
from kvconnector.settings import Settings

_OPEN_SECONDS = 4.0

_Step = Callable[[TierInventory], object]


def erase_namespace(
    tiers: Sequence[RecoveringStore[Any]], settings: Settings, on_fault: Callable[[str, str], None]
) -> bool:
    """Say whether every tier is rid of the blocks. A store that turns out to be damaged is replaced by an empty one."""
    erasure, failed = Erasure(settings.namespace), False
    for tier in tiers:
        tier.attempt(id, within(_OPEN_SECONDS))  # which opens it, or replaces it if its files are gone
    left = {tier: TierInventory(tier.folder, settings) for tier in tiers}

    def on_each(step: _Step) -> None:
        nonlocal failed
        for tier, inventory in list(left.items()):
            try:
                step(inventory)
            except OSError as error:
                del left[tier]
                if not (isinstance(cause := error.__context__, Damaged) and tier.start_again(str(cause))):
                    on_fault("unavailable", f"the {inventory.tier} tier was not cleared: {error}")
                    failed = True

    fences = {inventory: ExitStack() for inventory in left.values()}
    try:
        on_each(lambda inventory: fences[inventory].enter_context(inventory._erasing(erasure)))
        on_each(lambda inventory: list(inventory._erase(erasure)))
        on_each(lambda inventory: fences[inventory].close())
    finally:
        for fence in fences.values():
            with suppress(OSError):  # its tier has failed already
                fence.close()
    on_each(TierInventory._scrub)
    return not failed
