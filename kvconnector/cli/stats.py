"""`kvconnector stats`: what is stored, by tier, namespace and model."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from kvconnector.cli import terminal
from kvconnector.diagnose import stores
from kvconnector.keys.scope import Scope
from kvconnector.local import inventory
from kvconnector.settings import Settings

_Counts = dict[str, dict[Scope, int]]  # blocks, by tier and scope


def stats(as_json: terminal.AsJson = False) -> None:
    """Show what this machine's store holds, by tier, namespace and model."""
    settings = Settings.load()
    found = {tier.tier: tier for tier in stores.local_tiers(settings, "use that store's own tools")}
    folders = inventory.folders(settings)
    with terminal.progress("Counting"):
        counts = {folder.tier: found[folder.tier].counts() if folder.tier in found else {} for folder in folders}
    scopes = sorted({scope for held in counts.values() for scope in held}, key=stores.order)
    total = _sum(counts, scopes)
    report: dict[str, Any] = {
        "tiers": [
            {
                "tier": folder.tier,
                "folder": str(folder.root),
                "capacity_bytes": found[folder.tier].capacity() if folder.tier in found else None,
                **{unit: by_tier[folder.tier] for unit, by_tier in total.items()},
            }
            for folder in folders
        ],
        "namespaces": [
            {"namespace": namespace, **_sum(counts, list(some))}
            for namespace, some in groupby(scopes, lambda scope: scope.namespace)
        ],
        "models": [
            {"namespace": namespace, "model": model, **_sum(counts, list(some))}
            for (namespace, model), some in groupby(scopes, lambda scope: stores.order(scope)[:2])
        ],
        "identities": [stores.identity(scope) | _sum(counts, [scope]) for scope in scopes],
        "not_covered": stores.remote_names(settings),
    }
    if as_json:
        terminal.print_json(report)
        return
    _show(report, list(counts), scopes)
    stores.say_not_covered(settings)


def _sum(counts: _Counts, scopes: Sequence[Scope]) -> dict[str, dict[str, int]]:
    return {
        "blocks": {tier: sum(held.get(scope, 0) for scope in scopes) for tier, held in counts.items()},
        "bytes": {
            tier: sum(held.get(scope, 0) * inventory.slot_bytes(scope) for scope in scopes)
            for tier, held in counts.items()
        },
    }


def _show(report: dict[str, Any], tiers: list[str], scopes: list[Scope]) -> None:
    def sizes(row: dict[str, Any]) -> list[str]:
        return [terminal.size(row["bytes"][tier]) for tier in tiers]

    def tier_row(row: dict[str, Any]) -> list[object]:
        capacity = "no store yet" if row["capacity_bytes"] is None else terminal.size(row["capacity_bytes"])
        return [row["tier"], row["blocks"], terminal.size(row["bytes"]), capacity, row["folder"]]

    terminal.table(["Tier", "Blocks", "Used", "Capacity", "Folder"], map(tier_row, report["tiers"]))
    if not scopes:
        terminal.say("Nothing is stored.")
        return
    terminal.table(["Namespace", *tiers], ([row["namespace"], *sizes(row)] for row in report["namespaces"]))
    terminal.table(
        ["Namespace", "Model", *tiers], ([row["namespace"], row["model"], *sizes(row)] for row in report["models"])
    )
    terminal.table(
        ["Identity", "Model", "Layout", *tiers],
        (
            [row["id"], row["model"], stores.form_of(scope), *sizes(row)]
            for scope, row in zip(scopes, report["identities"], strict=True)
        ),
    )
