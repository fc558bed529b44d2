"""Reads OpenAI chat requests and ShareGPT conversations as messages for a chat template.

The message of each `ValueError` continues a sentence about the line.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any

import xxhash

from kvconnector.base.text_files import check_depth

MAX_TURNS = 1024

_ROLES = {"human": "user", "user": "user", "system": "system", "observation": "tool", "tool": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "assistant", "function_call"), "assistant")
_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_TEMPLATE_FIELDS = ("tools", "documents", "reasoning_effort", "add_generation_prompt", "continue_final_message")


@dataclass(frozen=True)
class Chat:
    """`options` are for the chat template. Only chats with the same `owner` share blocks.

    In a conversation, each answer ends one request. Otherwise the chat is one request.
    """

    messages: list[dict[str, Any]]
    options: dict[str, Any] = field(default_factory=dict)
    owner: str = ""
    is_conversation: bool = False
    has_media: bool = False


def of(fields: dict[str, Any]) -> Chat | None:
    """Return the chat in a line's `fields`, or None if the line is of another kind."""
    if "hash_ids" in fields:
        return None
    if isinstance(body := fields.get("body"), dict):
        if "messages" not in body:
            raise ValueError("is a Batch API request without messages: keep only those to /v1/chat/completions")
        return _request(body)
    if "messages" in fields:
        return _request(fields)
    name = next((name for name in ("conversations", "conversation") if name in fields), None)
    return _conversation(fields[name], fields.get("system")) if name else None


def _request(body: dict[str, Any]) -> Chat:
    check_depth(body)
    listed = body["messages"]
    if not (isinstance(listed, list) and listed and all(isinstance(each, dict) and "role" in each for each in listed)):
        raise ValueError('needs messages, which is a list such as [{"role": "user", "content": "Hello"}]')
    options = {name: body[name] for name in _TEMPLATE_FIELDS if body.get(name) not in (None, [])}
    if isinstance(more := body.get("chat_template_kwargs"), dict):
        options |= more
    parts = [part for each in listed if isinstance(each.get("content"), list) for part in each["content"]]
    owner = json.dumps([body.get("model") or None, body.get("cache_salt") or None])
    return Chat(list(map(_message, listed)), options, owner, has_media=any(_text(part) is None for part in parts))


def _message(message: dict[str, Any]) -> dict[str, Any]:
    """Return the message as vLLM gives it to a template that takes text."""
    content = message.get("content")
    if isinstance(content, list):
        content = "\n".join(_stand_in(part) if (text := _text(part)) is None else text for part in content)
    elif not isinstance(content, str | None):
        raise ValueError("has a message whose content is neither a text nor a list of parts")
    message = {name: value for name, value in message.items() if value not in (None, [])} | {"content": content or ""}
    for call in calls if isinstance(calls := message.get("tool_calls"), list) else ():
        with suppress(KeyError, RecursionError, TypeError, ValueError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
    return message


def _text(part: Any) -> str | None:
    if isinstance(part, dict):
        part = part.get(_TEXT_FIELDS.get(str(part.get("type", "text")), ""))
    return part if isinstance(part, str) else None


def _stand_in(part: Any) -> str:
    """Return a short text that differs for each image or other part that is not text."""
    return f"[{xxhash.xxh3_64_hexdigest(json.dumps(part, sort_keys=True).encode())}]"


def _conversation(turns: Any, system: Any) -> Chat:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError('needs conversations, which is a list such as [{"from": "human", "value": "Hello"}]')
    if len(turns) > 2 * MAX_TURNS + 1:
        raise ValueError(f"is over the limit of {MAX_TURNS:,} turns in one conversation: shorten it")
    said = [("system", system)] if system and isinstance(system, str) else []
    for turn in turns:
        speaker, text = turn.get("from", turn.get("role")), turn.get("value", turn.get("content"))
        if not (role := _ROLES.get(str(speaker).strip().lower())):
            raise ValueError(f"has a turn from {str(speaker)[:40]!r}: use one of {', '.join(_ROLES)}")
        if not isinstance(text, str | None):
            raise ValueError("has a turn whose value is not a text")
        # Many templates refuse a conversation that begins with an answer, or in which one side speaks twice.
        if role != "assistant" or (said and said[-1][0] != "system"):
            said.append((role, text or ""))
    joined = ((role, "\n".join(text for _, text in alike)) for role, alike in groupby(said, itemgetter(0)))
    return Chat([{"role": role, "content": text} for role, text in joined], is_conversation=True)
