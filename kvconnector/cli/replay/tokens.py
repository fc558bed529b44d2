"""Turns a chat into the ids of its blocks, with a model's chat template and tokenizer."""

import inspect
from array import array
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash

from kvconnector.cli.replay.chats import Chat
from kvconnector.diagnose import prompts

MAX_TEXT = 4 << 20  # characters; a tokenizer can take 300 bytes of memory for each
_TEMPLATE_TEXT = 4096  # the most that a template is expected to put between two messages


class Blocks(NamedTuple):
    """The ids of a request's full blocks: those of its prompt, and those that its answer fills."""

    prompt: "array[int]"
    answer: "array[int]"


class Tokenizer:
    """Loads the tokenizer of `model` when it is first needed.

    The message of each `ValueError` continues a sentence about the line.
    """

    def __init__(self, model: str | None) -> None:
        self._model = model

    def requests(self, chat: Chat, block_tokens: int) -> Iterator[Blocks]:
        """Yield the blocks of each request of `chat`. A conversation is rendered and tokenized only once."""
        if all(message["role"] == "system" for message in chat.messages) and chat.is_conversation:
            return
        is_answered = chat.is_conversation and chat.messages[-1]["role"] == "assistant"
        text = self._render(chat, is_answered)
        encoded = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=chat.is_conversation, verbose=False
        )
        tokens, seed = np.array(encoded["input_ids"], "<u4").tobytes(), xxhash.xxh3_64_intdigest(chat.owner.encode())
        size = 4 * block_tokens
        starts = range(0, len(tokens) - size + 1, size)
        ids = array("Q", (xxhash.xxh3_64_intdigest(tokens[start : start + size], seed) for start in starts))
        if chat.is_conversation:
            if "offset_mapping" not in encoded:
                raise ValueError(
                    f"is a conversation, and the tokenizer of {self._model!r} cannot say where its turns end"
                )
            ends = np.array([end for _, end in encoded["offset_mapping"][block_tokens - 1 :: block_tokens]])
            for span in _answers(chat, text):
                first, end = ends.searchsorted(span, "right").tolist()
                yield Blocks(ids[:first], ids[first:end])
        if not is_answered:
            yield Blocks(ids, array("Q"))

    def _render(self, chat: Chat, is_answered: bool) -> str:
        tokenizer, reserved = self._tokenizer, self._reserved
        options = {"add_generation_prompt": not (is_answered or chat.options.get("continue_final_message"))}
        options |= {name: value for name, value in chat.options.items() if name not in reserved}
        try:
            text = str(tokenizer.apply_chat_template(chat.messages, tokenize=False, **options))
        except Exception as error:  # the model's chat template is foreign code
            raise ValueError(
                f"is refused by the chat template of {self._model!r}: {prompts.first_line(error)}"
            ) from error
        if len(text) > MAX_TEXT:
            raise ValueError(f"is over the limit of {MAX_TEXT:,} characters in one prompt")
        return text.encode(errors="replace").decode()  # JSON can spell half of a surrogate pair

    @cached_property
    def _reserved(self) -> set[str]:
        """The arguments that a request may not set. One of them would replace the template."""
        allowed = {"tools", "documents", "add_generation_prompt", "continue_final_message"}
        return set(inspect.signature(self._tokenizer.apply_chat_template).parameters) - allowed

    @cached_property
    def _tokenizer(self) -> Any:
        remedy = "give --model the folder or Hub id of the model that serves it"
        if self._model is None:
            raise ValueError(f"gives its prompt as messages, which need a tokenizer: {remedy}")
        try:
            tokenizer = prompts.load_tokenizer(self._model, remedy)
        except ValueError as error:
            raise ValueError(f"gives its prompt as messages, but {error}") from None
        if not tokenizer.chat_template:
            raise ValueError(f"gives its prompt as messages, but {self._model!r} has no chat template: {remedy}")
        return tokenizer


def _answers(chat: Chat, text: str) -> Iterator[tuple[int, int]]:
    """Yield where each answer begins and ends in `text`. One that the template has dropped is taken to be empty."""
    position, slack = 0, len(text)
    for message in chat.messages:
        slack += len(message["content"])
        content = message["content"].encode(errors="replace").decode()
        if message["role"] == "assistant":  # templates leave out the reasoning of earlier answers
            content = content.rpartition("</think>")[2]
        content = content.strip()
        # The search is bounded, so that a message which the template has changed is not found in a later one.
        if (start := text.find(content, position, position + slack)) < 0:
            start, slack = position, slack + _TEMPLATE_TEXT
        else:
            position, slack = start + len(content), _TEMPLATE_TEXT
        if message["role"] == "assistant":
            yield start, position
