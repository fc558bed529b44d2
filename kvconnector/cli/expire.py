"""Implements `kvconnector expire`, which removes the blocks that are older than KVC_MAX_AGE."""

from collections import Counter
from typing import Annotated

import typer

from kvconnector.base import units
from kvconnector.base.errors import ConfigError
from kvconnector.cli import terminal
from kvconnector.diagnose.stores import Coverage, open_stores
from kvconnector.settings import Settings


def expire(
    max_age: Annotated[str | None, typer.Option(help="Such as 12h or 7d, in place of KVC_MAX_AGE.")] = None,
    namespace: Annotated[str | None, typer.Option(help="The namespace, in place of KVC_NAMESPACE.")] = None,
    as_json: terminal.AsJson = False,
) -> None:
    """Remove a namespace's expired blocks from every backend, as from a cron job. Safe beside running engines."""
    for flag, value in (("--max-age", max_age), ("--namespace", namespace)):
        if value is not None and not value.strip():
            raise ValueError(f"{flag} is empty: give it a value, or leave the flag out")
    settings = Settings.load(max_age=max_age, namespace=namespace)
    if not settings.max_age:
        raise ConfigError("no age limit is set: set KVC_MAX_AGE or pass --max-age, such as 7d")
    removed, coverage = Counter[str](), Coverage()
    with open_stores(settings) as stores, terminal.progress("Expiring"):
        for store in stores:
            with coverage.asking(store):
                for tier in store.countable_tiers():
                    removed[tier.tier] += sum(count.blocks for count in tier.expire())
                    if tier.folder:
                        tier._scrub()
    if as_json:
        terminal.print_json({"namespace": settings.namespace, "removed_blocks": removed, **coverage.as_json()})
    else:
        done = [f"{units.counted(count, 'block')} from {tier}" for tier, count in removed.items() if count]
        terminal.say(f"Removed {' and '.join(done) or 'nothing'} for the namespace {settings.namespace!r}.")
    if coverage.reasons:
        raise OSError("; ".join(f"{name} was left as it is: {reason}" for name, reason in coverage.reasons.items()))
