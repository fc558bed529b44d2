"""`kvconnector explain`: why a prompt hits as far as it does, and why two identities share nothing."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from kvconnector.base import units
from kvconnector.cli import terminal
from kvconnector.diagnose import differences, engines, prompts, reach, scope_names
from kvconnector.diagnose.models import Model
from kvconnector.diagnose.stores import Coverage, Store, open_stores
from kvconnector.keys.scope import Scope
from kvconnector.settings import Settings

_MOST_NAMES = 10


def explain(
    model: Annotated[str, typer.Argument(help="A model's folder or Hub id, or a model or identity in `stats`.")],
    other: Annotated[str | None, typer.Argument(help="Another, to compare it with.")] = None,
    prompt: Annotated[str | None, typer.Option(help="The prompt's text.")] = None,
    prompt_file: Annotated[str | None, typer.Option(help="A file with the text, or - for standard input.")] = None,
    token_ids: Annotated[str | None, typer.Option(help="The prompt as 1,2,3, or - for standard input.")] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Apply the chat template to the text, or to a JSON list of messages.")
    ] = False,
    salt: Annotated[str | None, typer.Option(help="The request's cache salt.")] = None,
    as_json: terminal.AsJson = False,
) -> None:
    """Say how far a prompt's stored prefix reaches and why it stops, and how stored identities differ."""
    settings = Settings.load()
    given = prompts.read(prompt, prompt_file, token_ids, chat)
    models = [Model(name, settings) for name in (model, other) if name is not None]
    coverage = Coverage()
    with open_stores(settings) as stores, terminal.progress("Searching"):
        stored = _stored_scopes(stores, coverage)
        found = [each.among(stored) for each in models]
        for each, scopes in zip(models, found, strict=True) if other else ():
            if not scopes:
                raise ValueError(f"nothing is stored for {each.name!r}: use what `kvconnector stats` shows")
        owners = {scope: each for each, scopes in zip(models, found, strict=True) for scope in scopes}
        if isinstance(given, str):
            given = (
                _tokens(given, models[0], found[0], chat)
                if not all(map(reach.underivable, owners))
                else prompts.Tokens([])
            )
        search = given and reach.Search(given, salt or None, stores, settings, coverage)
        reaches = {scope: reach.underivable(scope) or search.reach(scope) for scope in owners} if search else {}
    # The best candidate comes first, and is what the others are compared with.
    ranked = sorted(owners, key=lambda scope: (len(owners[scope].differences(scope)), -_tokens_in(reaches, scope)))
    report: dict[str, Any] = {
        "prompt_tokens": len(given.ids)
        if given and any(each.reason != "unknown" for each in reaches.values())
        else None,
        "identities": [_describe(scope, owners[scope], reaches.get(scope)) for scope in ranked],
        "comparisons": [_compare(*pair) for pair in _pairs(ranked, found)],
        **coverage.as_json(),
    }
    if as_json:
        terminal.print_json(report)
    elif ranked:
        _show(report, ranked, owners)
    else:
        _show_absence(model, stored)
    for sentence in () if as_json else coverage.sentences():
        terminal.say(sentence)


def _tokens(text: str, model: Model, scopes: list[Scope], chat: bool) -> prompts.Tokens:
    by_id = [scope for scope in scopes if scope_names.id_of(scope) == model.name]
    if by_id and not by_id[0].model.name:
        raise ValueError(f"the identity {model.name} names no model whose tokenizer could be used: use --token-ids")
    # A copy that is at hand is the one that the engine used, and needs no network.
    source = Model(by_id[0].model.name, model.settings) if by_id else model
    at_hand = source.folder and (source.folder / "tokenizer_config.json").exists()
    return prompts.tokenize(text, str(source.folder) if at_hand else source.name, chat)


def _stored_scopes(stores: Sequence[Store], coverage: Coverage) -> list[Scope]:
    scopes: set[Scope] = set()
    for store in stores:
        with coverage.asking(store):
            scopes |= store.scopes()
    coverage.require_any(stores)
    return sorted(scopes, key=scope_names.order)


def _tokens_in(reaches: dict[Scope, reach.Reach], scope: Scope) -> int:
    return (reaches[scope].stored_tokens or 0) if scope in reaches else 0


def _describe(scope: Scope, model: Model, found: reach.Reach | None) -> dict[str, Any]:
    obstacles = [dataclasses.asdict(difference) for difference in model.differences(scope)]
    return scope_names.identity(scope) | {"differences": obstacles, "prefix": found and dataclasses.asdict(found)}


def _pairs(ranked: list[Scope], found: Sequence[list[Scope]]) -> list[tuple[Scope, Scope]]:
    """Pair the best identity of the last model named with one shard and group of each other setup of the first."""
    here = next((scope for scope in ranked if scope in found[-1]), None)
    if here is None:
        return []
    chosen = [here] if len(found) == 1 else []
    candidates = [scope for scope in ranked if scope in found[0]]
    candidates.sort(
        key=lambda scope: (scope.layout.group != here.layout.group, scope.layout.shard != here.layout.shard)
    )
    for scope in candidates:
        if not any(_are_siblings(scope, earlier) for earlier in chosen):
            chosen.append(scope)
    return [(there, here) for there in (chosen[1:] if len(found) == 1 else chosen)]


def _are_siblings(one: Scope, other: Scope) -> bool:
    """Say whether two scopes look like parts of one engine's cache."""
    if (one.namespace, one.model, one.weights_version) != (other.namespace, other.model, other.weights_version):
        return False
    fields = {difference.field for difference in differences.between(one, other)}
    return "group" in fields or fields <= {"shard"}


def _compare(there: Scope, here: Scope) -> dict[str, Any]:
    found = differences.between(there, here)
    return {
        "there": scope_names.id_of(there),
        "here": scope_names.id_of(here),
        "differences": [dataclasses.asdict(difference) for difference in found],
        "explanation": differences.sentence(found),
    }


def _show(report: dict[str, Any], ranked: list[Scope], owners: dict[Scope, Model]) -> None:
    for scope, row in zip(ranked, report["identities"], strict=True):
        terminal.say(f"{row['id']}  {row['model']} in {row['namespace']!r} ({scope_names.form_of(scope)})")
        if found := row["prefix"]:
            tiers = ", ".join(f"{tokens:,} in {tier}" for tier, tokens in found["by_tier"].items())
            tiers = f"of which its window needs {tiers}" if tiers and scope.layout.window else tiers
            amount = "Unknown"
            if found["stored_tokens"] is not None:
                amount = f"{found['stored_tokens']:,} of {units.counted(report['prompt_tokens'], 'token')} stored"
            terminal.say(f"  {amount}{f' ({tiers})' if tiers else ''}: {found['explanation']}.")
        if obstacles := owners[scope].differences(scope):
            terminal.say(f"  An engine started here would miss it: {differences.phrases(obstacles)}.")
        if engines.engine_of(scope) == "transformers":
            terminal.say(
                "  Found by name: transformers identifies the weights in memory, so the files were not compared."
            )
        terminal.say()
    for comparison in report["comparisons"]:
        terminal.say(f"{comparison['there']} (there) and {comparison['here']} (here): {comparison['explanation']}.")
    if report["prompt_tokens"] and any(_are_siblings(ranked[0], scope) for scope in ranked[1:]):
        terminal.say("An engine needs all of its shards and cache groups, so it hits no further than the shortest.")


def _show_absence(model: str, stored: list[Scope]) -> None:
    terminal.say(f"Nothing is stored for {model!r}, by name or by weights.")
    if names := sorted({scope_names.model_of(scope) for scope in stored}):
        more = f" and {len(names) - _MOST_NAMES} more" if names[_MOST_NAMES:] else ""
        terminal.say(f"The store holds {', '.join(map(repr, names[:_MOST_NAMES]))}{more}.")
