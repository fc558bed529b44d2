"""`kvconnector clear`: removes a namespace, or one model from it."""

import sys
from collections.abc import Callable
from typing import Annotated

import typer

from kvconnector.base.errors import BackendUnavailable, ConfigError
from kvconnector.cli import terminal
from kvconnector.diagnose import stores
from kvconnector.keys.scope import Scope
from kvconnector.local import inventory
from kvconnector.local.inventory import Inventory
from kvconnector.local.maintenance import Upkeep
from kvconnector.settings import Settings
from kvconnector.telemetry.logs import printable

_PASSES = 2  # a load may promote a block from the disk after DRAM has had its turn


def clear(
    namespace: Annotated[str | None, typer.Option(help="The namespace to clear, in place of KVC_NAMESPACE.")] = None,
    model: Annotated[str | None, typer.Option(help="Only this model or identity, as `stats` names it.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
    as_json: terminal.AsJson = False,
) -> None:
    """Remove a namespace's blocks from every backend, or one model's. Safe beside running engines."""
    for flag, value in (("--namespace", namespace), ("--model", model)):
        if value is not None and not value.strip():  # an unset shell variable must not widen what is removed
            raise ValueError(f"{flag} is empty: use a name that `kvconnector stats` shows, or leave the flag out")
    settings = Settings.load(namespace=namespace)
    remote = stores.remote_names(settings)
    if model and remote:
        raise ValueError(
            f"the {remote[0]} backend cannot find one model's blocks: leave out --model to clear the whole namespace, "
            "or set KVC_BACKEND=local to clear the model from this machine alone"
        )
    if not yes and not (sys.stdin and sys.stdin.isatty()):
        raise ValueError("there is no terminal on which to ask first: pass --yes to clear without the question")

    def is_chosen(scope: Scope) -> bool:
        return scope.namespace == settings.namespace and (not model or stores.is_called(scope, model))

    tiers = inventory.existing(settings) if stores.has_local(settings) else []
    counts = [(scope, count) for tier in tiers for scope, count in tier.counts().items() if is_chosen(scope)]
    what = f"{f'{model!r} in ' if model else ''}the namespace {settings.namespace!r}"
    if model and not counts:
        raise ValueError(f"nothing is stored for {what}: use a model or an identity that `kvconnector stats` shows")
    if not yes and (counts or remote):
        _ask(what, counts, remote)
    with terminal.progress("Clearing", sum(count for _, count in counts) or None) as advance:
        # The far tiers go first, or an engine would fill the near ones from them again.
        failures = {name: _clear_remote(name, settings) for name in reversed(remote)}
        removed = _clear_local(tiers, is_chosen, advance)
    cleared = [name for name in remote if not failures[name]]
    if as_json:
        report = {"namespace": settings.namespace, "model": model, "removed_blocks": removed | dict.fromkeys(cleared)}
        terminal.print_json(report)
    else:
        done = [f"{terminal.counted(count, 'block')} from {tier}" for tier, count in removed.items() if count]
        done += [f"everything from {name}" for name in cleared]
        terminal.say(f"Removed {' and '.join(done) or 'nothing'} for {what}.")
    if any(failures.values()):
        raise OSError("; ".join(filter(None, failures.values())))


def _ask(what: str, counts: list[tuple[Scope, int]], remote: list[str]) -> None:
    size = terminal.size(sum(count * inventory.slot_bytes(scope) for scope, count in counts))
    amounts = [f"{size} on this machine"] if counts else []
    amounts += [f"everything in {name}, for all machines" for name in remote]
    print(printable(f"Clear {what} ({' and '.join(amounts)})? [y/N] "), end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise ValueError("nothing was removed: answer y, or pass --yes")


def _clear_remote(name: str, settings: Settings) -> str | None:
    """Return what went wrong, if anything did."""
    try:
        with stores.opened(name, stores.as_stored(settings)) as tier:
            if tier.clear():
                return None
    except (BackendUnavailable, ConfigError) as error:
        return f"{name} was not cleared, so run this again once it works ({error})"
    return f"the {name} backend did not clear the namespace: use that store's own tools, or move to a new KVC_NAMESPACE"


def _clear_local(
    tiers: list[Inventory], is_chosen: Callable[[Scope], bool], advance: terminal.Advance
) -> dict[str, int]:
    removed = {tier.tier: 0 for tier in tiers}
    for tier in tiers * _PASSES:
        upkeep = Upkeep(tier)
        upkeep.void_copies()
        for scope in filter(is_chosen, tier.scopes()):
            for count in upkeep.remove(scope):
                removed[tier.tier] += count
                advance(count)
    return removed
