"""Implements `kvconnector pin` and `unpin`, which keep a prompt against eviction on this machine, and let it go."""

from collections.abc import Sequence
from typing import Annotated

import typer

from kvconnector.backend.inventory import Pinned
from kvconnector.base import units
from kvconnector.cli import prompt_flags as flags
from kvconnector.cli import terminal
from kvconnector.diagnose import explanation, pinning, prompts
from kvconnector.settings import Settings

_NO_PROMPT = "no prompt is given: use --prompt, --prompt-file or --token-ids"


def pin(
    model: flags.Model,
    prompt: flags.Prompt = None,
    prompt_file: flags.PromptFile = None,
    token_ids: flags.TokenIds = None,
    chat: flags.Chat = False,
    salt: flags.Salt = None,
    extra_key: flags.ExtraKey = None,
    lora: flags.Lora = None,
    as_json: terminal.AsJson = False,
) -> None:
    """Keep a stored prompt in this machine's DRAM and on its disk. Pins may take a quarter of each tier."""
    if (given := prompts.read(prompt, prompt_file, token_ids, chat)) is None:
        raise ValueError(_NO_PROMPT)
    request = explanation.request_options(salt, extra_key, lora)
    with terminal.progress("Pinning"):
        tokens, stored, tiers = pinning.pin(model, given, chat, request, Settings.load(backend="local"), True)
    refusals = {tier.tier: tier.refusal for tier in tiers if tier.refusal}
    if as_json:
        pinned = {tier.tier: tier.blocks for tier in tiers}
        terminal.print_json(
            {"prompt_tokens": tokens, "stored_tokens": stored, "pinned_blocks": pinned, "refused": refusals}
        )
    elif any(tier.blocks for tier in tiers):
        terminal.say(f"Pinned {stored:,} of {units.counted(tokens, 'token')}: {_amounts(tiers)}.")
    if refusals or not any(tier.blocks for tier in tiers):
        reasons = [f"the prompt is not pinned in {tier}, as {reason}" for tier, reason in refusals.items()]
        raise ValueError(
            f"{'; '.join(reasons) or 'the prompt was evicted meanwhile'}: unpin another, or enlarge the tier"
        )


def unpin(
    model: flags.Model,
    prompt: flags.Prompt = None,
    prompt_file: flags.PromptFile = None,
    token_ids: flags.TokenIds = None,
    chat: flags.Chat = False,
    salt: flags.Salt = None,
    extra_key: flags.ExtraKey = None,
    lora: flags.Lora = None,
    every: Annotated[bool, typer.Option("--all", help="Unpin all of the model's prompts.")] = False,
    as_json: terminal.AsJson = False,
) -> None:
    """Let a pinned prompt be evicted again. Blocks that it shares with another pinned prompt stay pinned."""
    settings, given = Settings.load(backend="local"), prompts.read(prompt, prompt_file, token_ids, chat)
    if every == (given is not None):
        raise ValueError("--all takes no prompt: leave one of them out" if every else f"{_NO_PROMPT}, or --all")
    if given is None:
        tiers = pinning.unpin_all(model, settings)
    else:
        tiers = pinning.pin(model, given, chat, explanation.request_options(salt, extra_key, lora), settings, False)[2]
    if as_json:
        terminal.print_json({"unpinned_blocks": {tier.tier: tier.blocks for tier in tiers}})
    else:
        terminal.say(
            f"Unpinned {_amounts(tiers)}." if any(tier.blocks for tier in tiers) else "Nothing was pinned for that."
        )


def _amounts(tiers: Sequence[Pinned]) -> str:
    return " and ".join(f"{units.counted(tier.blocks, 'block')} in {tier.tier}" for tier in tiers if tier.blocks)
