"""`kvconnector explain` prints how far a prompt is stored, and why two identities share no blocks."""

from typing import Annotated

import typer

from kvconnector.base import units
from kvconnector.cli import prompt_flags as flags
from kvconnector.cli import terminal
from kvconnector.diagnose import differences, explanation, prompts, scope_names
from kvconnector.keys.scope import Scope
from kvconnector.settings import Settings

_MOST_NAMES = 10


def explain(
    model: flags.Model,
    other: Annotated[str | None, typer.Argument(help="A second model or identity, to compare with the first.")] = None,
    prompt: flags.Prompt = None,
    prompt_file: flags.PromptFile = None,
    token_ids: flags.TokenIds = None,
    chat: flags.Chat = False,
    salt: flags.Salt = None,
    extra_key: flags.ExtraKey = None,
    lora: flags.Lora = None,
    as_json: terminal.AsJson = False,
) -> None:
    """Say how far a prompt's stored prefix reaches and why it stops, and how stored identities differ."""
    settings = Settings.load()
    given = prompts.read(prompt, prompt_file, token_ids, chat)
    request = explanation.request_options(salt, extra_key, lora)
    with terminal.progress("Searching"):
        answer = explanation.explain([model] if other is None else [model, other], given, chat, request, settings)
    if as_json:
        terminal.print_json(answer.as_json())
        return
    if answer.findings:
        _show(answer)
    else:
        _show_absence(model, answer.stored, answer.from_catalog)
    for sentence in answer.coverage.sentences():
        terminal.say(sentence)


def _show(answer: explanation.Explanation) -> None:
    for finding in answer.findings:
        _show_finding(finding, answer.prompt_tokens or 0)
    for comparison in answer.comparisons:
        terminal.say(f"{comparison['there']} (there) and {comparison['here']} (here): {comparison['explanation']}.")
    if answer.prompt_tokens and answer.spans_several_scopes:
        terminal.say("An engine needs all of its shards and cache groups, so it hits no further than the shortest.")


def _show_finding(finding: explanation.Finding, prompt_tokens: int) -> None:
    scope = finding.scope
    model = f"{scope_names.model_of(scope)} in {scope.namespace!r}"
    terminal.say(f"{scope_names.id_of(scope)}  {model} ({scope_names.form_of(scope)})")
    if reach := finding.reach:
        tiers = ", ".join(f"{tokens:,} in {tier}" for tier, tokens in reach.by_tier.items())
        tiers = f"of which its window needs {tiers}" if tiers and scope.layout.window else tiers
        amount = "Unknown"
        if reach.stored_tokens is not None:
            amount = f"{reach.stored_tokens:,} of {units.counted(prompt_tokens, 'token')} stored"
        terminal.say(f"  {amount}{f' ({tiers})' if tiers else ''}: {reach.explanation}.")
    if finding.obstacles:
        terminal.say(f"  An engine started here would miss it: {differences.phrases(finding.obstacles)}.")
    for note in finding.notes:
        terminal.say(f"  {note}")
    terminal.say()


def _show_absence(model: str, stored: list[Scope], from_catalog: list[str]) -> None:
    terminal.say(f"Nothing is {'listed' if from_catalog else 'stored'} for {model!r}, by name or by weights.")
    if from_catalog:
        terminal.say(
            f"There may still be blocks in {' or '.join(from_catalog)}: a model is listed there only once an engine of "
            "version 0.2 or later has used it, and again within a minute of use after a `clear`."
        )
    if names := sorted({scope_names.model_of(scope) for scope in stored}):
        more = f" and {len(names) - _MOST_NAMES} more" if names[_MOST_NAMES:] else ""
        terminal.say(f"The store holds {', '.join(map(repr, names[:_MOST_NAMES]))}{more}.")
