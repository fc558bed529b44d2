"""Implements `kvconnector verify`, which reads every stored block and checks its checksum."""

from typing import Annotated

import typer

from kvconnector.base import units
from kvconnector.cli import terminal
from kvconnector.diagnose.stores import open_stores
from kvconnector.diagnose.verification import Verification
from kvconnector.settings import Settings


def verify(
    drop: Annotated[bool, typer.Option("--drop", help="Remove the bad blocks.")] = False,
    as_json: terminal.AsJson = False,
) -> None:
    """Check the checksum of every block in the configured backends. Safe beside running engines."""
    settings = Settings.load()
    with open_stores(settings) as stores:
        result = Verification(stores, settings.namespace)
        with terminal.progress("Verifying", result.expected_bytes()) as advance:
            result.run(drop, advance)
    bad = result.bad_blocks
    if as_json:
        report = {"tiers": result.tiers, "damaged": result.damaged, "dropped_blocks": bad if drop else 0}
        terminal.print_json(report | result.coverage.as_json())
    else:
        _show(result)
        if drop and bad:
            terminal.say(f"Dropped {units.counted(bad, 'bad block')}.")
        for sentence in result.coverage.sentences():
            terminal.say(sentence)
    if bad and not drop:
        raise OSError(f"found {units.counted(bad, 'bad block')}, which no load would accept: use --drop to remove")


def _show(result: Verification) -> None:
    if not result.tiers:
        terminal.say("Nothing is stored.")
        return
    terminal.table(
        ["Tier", "Blocks checked", "Size", "Bad"],
        ([row["tier"], row["blocks"], units.size(row["bytes"]), row["bad_blocks"]] for row in result.tiers),
    )
    if result.damaged:
        fields = ("tier", "namespace", "model", "id", "bad_blocks")
        terminal.table(
            ["Tier", "Namespace", "Model", "Identity", "Bad"],
            ([row[at] or "unknown" for at in fields] for row in result.damaged),
        )
    else:
        terminal.say("Every block in these tiers is intact." if result.coverage.reasons else "Every block is intact.")
