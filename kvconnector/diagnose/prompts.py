"""Reads a prompt from the command line, and tokenizes it as an engine would."""

import json
import os
import re
import sys
from array import array
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvconnector.base.text_files import read_text
from kvconnector.keys.prefix import MAX_TOKENS

_TEXT_MIB = 4  # about a million tokens; a tokenizer can take 300 bytes of memory for each byte of text
_IDS_MIB = 128


@dataclass(frozen=True)
class Tokens:
    """A prompt's token ids, and the tokenizer that made them if the prompt was a text."""

    ids: list[int]
    tokenizer: Any = None

    def text(self, start: int, end: int) -> str | None:
        """Return the text of the tokens from `start` up to `end`, or None without a tokenizer."""
        return None if self.tokenizer is None else str(self.tokenizer.decode(self.ids[start:end]))


def read(prompt: str | None, prompt_file: str | None, token_ids: str | None, chat: bool) -> str | Tokens | None:
    """Return the text or the tokens that the flags of these names give, or None if they give no prompt.

    Raises `ValueError` for flags that conflict, a file that cannot be read, or a token id that is not a number.
    """
    if [prompt, prompt_file, token_ids].count(None) < 2:
        raise ValueError("two prompts were given: use one of --prompt, --prompt-file and --token-ids")
    if chat and prompt is None and prompt_file is None:
        raise ValueError("--chat needs a text: use it with --prompt or --prompt-file")
    if token_ids is not None:
        return Tokens(_ids(from_file("-", "--token-ids", _IDS_MIB) if token_ids == "-" else token_ids))
    return prompt if prompt_file is None else from_file(prompt_file, "--prompt-file", _TEXT_MIB)


def tokenize(text: str, model: str, chat: bool) -> Tokens:
    """Tokenize `text` with the tokenizer of `model`, which is a folder or a Hub id.

    With `chat`, the chat template is applied first. Code that comes with a model is never run. Raises `ValueError` if
    there is no tokenizer, or if it fails.
    """
    tokenizer = load_tokenizer(model, "use --token-ids")
    try:
        if chat:
            text = tokenizer.apply_chat_template(_messages(text), add_generation_prompt=True, tokenize=False)
        return Tokens(list(tokenizer.encode(text, add_special_tokens=not chat, verbose=False)), tokenizer)
    except Exception as error:  # foreign code, including the model's chat template
        remedy = "leave out --chat, or use --token-ids" if chat else "use --token-ids"
        raise ValueError(f"{model!r} could not tokenize the prompt ({first_line(error)}): {remedy}") from error


def load_tokenizer(model: str, remedy: str) -> Any:
    """Return the tokenizer of `model`, or raise a `ValueError` that ends with `remedy`."""
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise ValueError(f"a text needs the model's tokenizer: pip install transformers, or {remedy}") from None
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(os.path.expanduser(model), trust_remote_code=False)
    except Exception as error:  # foreign code
        raise ValueError(f"{model!r} gave no tokenizer ({first_line(error)}): {remedy}") from error
    # Transformers builds an empty tokenizer for a folder that has no tokenizer files.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(f"{model!r} has no tokenizer's files: {remedy}")
    return tokenizer


def _messages(text: str) -> list[Any]:
    with suppress(RecursionError, ValueError):
        listed = json.loads(text)
        if isinstance(listed, list) and listed and all(isinstance(item, dict) and "role" in item for item in listed):
            return listed
    return [{"role": "user", "content": text}]


def from_file(name: str, flag: str, most_mib: int) -> str:
    try:
        return read_text(sys.stdin.buffer if name == "-" else Path(os.path.expanduser(name)), most_mib)
    except ValueError as error:
        raise ValueError(f"{flag} {name!r} {error}") from None


def _ids(text: str) -> list[int]:
    ids = array("q")
    # In pieces, since a string for each number would take many times the memory of the text.
    for piece in re.finditer(r"(?s).{1,65536}[^\s,]*", text.strip().removeprefix("[").removesuffix("]")):
        words = piece[0].replace(",", " ").split()
        if len(ids) + len(words) > MAX_TOKENS:
            raise ValueError(f"--token-ids has over {MAX_TOKENS:,} tokens: use the start of the prompt")
        if re.search(r"[^0-9\s,]", piece[0]) or max(map(len, words), default=0) > 18:
            word = next(word for word in words if not re.fullmatch(r"[0-9]{1,18}", word))
            raise ValueError(f"--token-ids has {word[:20]!r}: use whole numbers with commas or spaces between them")
        ids.extend(map(int, words))
    return ids.tolist()


def first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200].rstrip(".")
