"""`kvconnector verify`: reads every stored block and checks its checksum."""

from typing import Annotated, Any

import typer

from kvconnector.cli import terminal
from kvconnector.diagnose import stores
from kvconnector.local import inventory
from kvconnector.local.maintenance import Upkeep
from kvconnector.settings import Settings


def verify(
    drop: Annotated[bool, typer.Option("--drop", help="Remove the bad blocks.")] = False,
    as_json: terminal.AsJson = False,
) -> None:
    """Check every block in this machine's store, in all namespaces. Safe beside running engines."""
    settings = Settings.load()
    held = [(tier, tier.counts()) for tier in stores.local_tiers(settings, "rely on the check in every load")]
    total = sum(count * inventory.slot_bytes(scope) for _, counts in held for scope, count in counts.items())
    tiers: list[dict[str, Any]] = []
    damaged = []
    with terminal.progress("Verifying", total) as advance:
        for tier, counts in held:
            upkeep, row = Upkeep(tier), {"blocks": 0, "bytes": 0, "bad_blocks": 0}
            for scope in sorted(counts, key=stores.order):
                bad = 0
                for checked in upkeep.check(scope):
                    if drop and checked.bad:
                        upkeep.drop(list(checked.bad.values()))
                    bad += len(checked.bad)
                    row["blocks"] += (blocks := len(checked.good) + len(checked.bad))
                    row["bytes"] += (size := blocks * inventory.slot_bytes(scope))
                    advance(size)
                if bad:
                    row["bad_blocks"] += bad
                    damaged.append(stores.identity(scope) | {"tier": tier.tier, "bad_blocks": bad})
            tiers.append({"tier": tier.tier, **row})
    bad = sum(row["bad_blocks"] for row in tiers)
    if as_json:
        report = {"tiers": tiers, "damaged": damaged, "dropped_blocks": bad if drop else 0}
        terminal.print_json(report | {"not_covered": stores.remote_names(settings)})
    else:
        _show(tiers, damaged)
        if drop and bad:
            terminal.say(f"Dropped {terminal.counted(bad, 'bad block')}.")
        stores.say_not_covered(settings)
    if bad and not drop:
        raise OSError(f"found {terminal.counted(bad, 'bad block')}, which no load would accept: use --drop to remove")


def _show(tiers: list[dict[str, Any]], damaged: list[dict[str, Any]]) -> None:
    if not tiers:
        terminal.say("Nothing is stored.")
        return
    terminal.table(
        ["Tier", "Blocks checked", "Size", "Bad"],
        ([row["tier"], row["blocks"], terminal.size(row["bytes"]), row["bad_blocks"]] for row in tiers),
    )
    if damaged:
        fields = ("tier", "namespace", "model", "id", "bad_blocks")
        terminal.table(
            ["Tier", "Namespace", "Model", "Identity", "Bad"], ([row[at] for at in fields] for row in damaged)
        )
    else:
        terminal.say("Every block is intact.")
