"""Implements `kvconnector stats`, which shows what is stored by tier, namespace, tenant and model."""

from typing import Annotated, Any

import typer

from kvconnector.base import units
from kvconnector.cli import terminal, watch
from kvconnector.cli.estimate import report as estimate
from kvconnector.diagnose import scope_names
from kvconnector.diagnose.stores import open_stores
from kvconnector.diagnose.usage import Usage
from kvconnector.keys.scope import Scope
from kvconnector.settings import Settings

_INTERVALS = (0.1, 3600.0)
_MOST_TENANTS = 20


def stats(
    as_json: terminal.AsJson = False,
    watches: Annotated[
        bool, typer.Option("--watch", help="Show each tier's use and eviction rate until Ctrl-C.")
    ] = False,
    interval: Annotated[
        float | None, typer.Option(help="Seconds between the reports of --watch.", show_default="2")
    ] = None,
) -> None:
    """Show what the configured backends hold, by tier, namespace, tenant and model."""
    if interval is not None and not (watches and _INTERVALS[0] <= interval <= _INTERVALS[1]):
        raise typer.BadParameter("give {:g} to {:g} seconds, with --watch".format(*_INTERVALS), param_hint="--interval")
    settings = Settings.load()
    if watches:
        watch.watch(settings, interval or 2.0, as_json)
        return
    with open_stores(settings) as stores, terminal.progress("Counting"):
        usage = Usage.of(stores, settings.namespace)
        usage.read_samples()
    estimates = estimate.of(usage)
    if as_json:
        terminal.print_json(usage.as_json() | {"estimates": estimates})
        return
    _show(usage.as_json(), usage.scopes)
    estimate.show(estimates)
    for sentence in usage.coverage.sentences():
        terminal.say(sentence)


def _show(report: dict[str, Any], scopes: list[Scope]) -> None:
    tiers = [row["tier"] for row in report["tiers"]]

    def sizes(row: dict[str, Any]) -> list[str]:
        return [units.size(row["bytes"][tier]) if tier in row["bytes"] else "unknown" for tier in tiers]

    if tiers:
        terminal.table(["Tier", "Blocks", "Used", "Capacity", "Folder"], map(_tier_row, report["tiers"]))
    if not report["namespaces"]:
        terminal.say("Nothing is stored.")
        return
    if tiers:
        terminal.table(["Namespace", *tiers], ([row["namespace"], *sizes(row)] for row in report["namespaces"]))
    tenants = report["tenants"]
    if any(row["salt_digest"] not in ("none", "not recorded") or any(row["pinned_bytes"].values()) for row in tenants):
        terminal.table(
            ["Namespace", "Salt's digest", *tiers, "Pinned"],
            (
                [row["namespace"], row["salt_digest"], *sizes(row), units.size(max(row["pinned_bytes"].values()))]
                for row in tenants[:_MOST_TENANTS]
            ),
        )
        if more := len(tenants[_MOST_TENANTS:]):
            terminal.say(f"--json also lists the {units.counted(more, 'smaller tenant')}.")
            terminal.say()
    if scopes:
        terminal.table(
            ["Namespace", "Model", *tiers], ([row["namespace"], row["model"], *sizes(row)] for row in report["models"])
        )
        terminal.table(
            ["Identity", "Model", "Layout", "Backends", *tiers],
            (
                [row["id"], row["model"], scope_names.form_of(scope), ", ".join(row["backends"]), *sizes(row)]
                for scope, row in zip(scopes, report["identities"], strict=True)
            ),
        )


def _tier_row(row: dict[str, Any]) -> list[object]:
    no_capacity = "no store yet" if row["folder"] else "unknown"
    capacity = no_capacity if row["capacity_bytes"] is None else units.size(row["capacity_bytes"])
    return [row["tier"], row["blocks"], units.size(row["bytes"]), capacity, row["folder"] or ""]
