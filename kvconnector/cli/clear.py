"""Implements `kvconnector clear`, which erases a namespace, or one model's or one salt's blocks in it."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from kvconnector.backend.erasure import Erasure
from kvconnector.base import units
from kvconnector.cli import terminal
from kvconnector.diagnose import prompts, scope_names
from kvconnector.diagnose.removal import Removal
from kvconnector.diagnose.stores import Store, open_stores
from kvconnector.keys import salts
from kvconnector.settings import Settings
from kvconnector.telemetry.logs import printable


def clear(
    namespace: Annotated[str | None, typer.Option(help="The namespace to clear, in place of KVC_NAMESPACE.")] = None,
    model: Annotated[str | None, typer.Option(help="Only this model or identity, as `stats` names it.")] = None,
    salt: Annotated[str | None, typer.Option(help="Only this cache salt, or - to read it from standard input.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
    as_json: terminal.AsJson = False,
) -> None:
    """Erase a namespace's blocks from every backend, or one model's or salt's. Safe beside running engines."""
    for flag, value in (("--namespace", namespace), ("--model", model)):
        if value is not None and not value.strip():  # an unset shell variable must not widen what is removed
            raise ValueError(f"{flag} is empty: use a name that `kvconnector stats` shows, or leave the flag out")
    if salt == "-":
        salt = prompts.from_file("-", "--salt", 1).rstrip("\r\n")
        if "\n" in salt:
            raise ValueError("standard input has more than one line: give one salt at a time")
    if salt == "":
        raise ValueError("--salt is empty: give the requests' cache salt, or leave the flag out")
    settings, digest = Settings.load(namespace=namespace), None if salt is None else salts.digest(salt)
    if not yes and not (sys.stdin and sys.stdin.isatty()):
        raise ValueError("there is no terminal on which to ask first: pass --yes to clear without the question")
    what = f"{f'{model!r} in ' if model else ''}the namespace {settings.namespace!r}"
    what = f"the salt with the digest {digest.hex()} of {what}" if digest else what
    is_model = (lambda scope: scope_names.is_called(scope, model)) if model else None
    with open_stores(settings) as stores:
        removal = Removal(stores, Erasure(settings.namespace, digest, is_model))
        if model and not digest and removal.whole:
            raise ValueError(
                f"the {removal.whole[0].name} backend cannot find one model's blocks: leave out --model to clear the "
                "whole namespace, or set KVC_BACKEND=local to clear the model from this machine alone"
            )
        if (model or namespace) and removal.finds_only_others:  # probably a typing error
            removal.scrub()  # but the blocks may have been evicted
            names = "a model or an identity" if model else "a namespace"
            raise ValueError(f"nothing is stored for {what}: use {names} that `kvconnector stats` shows")
        if salt in removal.salt_digests and not removal.blocks:
            raise ValueError("--salt has the digest that `kvconnector stats` shows: give the salt itself")
        if not yes and (removal.blocks or (removal.whole and not digest)):
            _ask(what, removal, () if digest else removal.whole)
        with terminal.progress("Clearing", removal.blocks or None) as advance:
            removed, failures = removal.run(advance)
    if as_json:
        chosen = {"namespace": settings.namespace, "model": model} | ({"salt_digest": digest.hex()} if digest else {})
        terminal.print_json({**chosen, "removed_blocks": removed})
    else:
        done = [f"{units.counted(count, 'block')} from {tier}" for tier, count in removed.items() if count]
        done += [f"everything from {name}" for name, count in removed.items() if count is None]
        terminal.say(f"Removed {' and '.join(done) or 'nothing'} for {what}.")
    if failures:
        raise OSError("; ".join(failures))


def _ask(what: str, removal: Removal, whole: Sequence[Store]) -> None:
    where = "on this machine" if all(tier.folder for tier in removal.tiers) else "in all"
    amounts = [f"{units.size(removal.bytes)} {where}"] if removal.blocks else []
    amounts += [f"everything in {store.name}, for all machines" for store in whole]
    print(printable(f"Clear {what} ({' and '.join(amounts)})? [y/N] "), end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise ValueError("nothing was removed: answer y, or pass --yes")
