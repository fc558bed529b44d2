"""Reads the requests of a trace: chats, or ids in the spellings of Mooncake, AIPerf, Dynamo and Qwen-Bailian."""

import math
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from kvconnector.base import units
from kvconnector.cli.replay import chats, json_items
from kvconnector.cli.replay.tokens import Tokenizer
from kvconnector.keys.prefix import MAX_TOKENS

_CHAT_BLOCK_TOKENS = 16
_MOONCAKE_BLOCK_TOKENS = 512
_BAILIAN_BLOCK_TOKENS = 16
_WHOLE_NUMBER = re.compile(r"\s*([+-]?[0-9]{1,100})(?:\.0*)?\s*")
_DYNAMO_EVENTS = re.compile(r"dynamo\.\w+\.trace\.v1")


@dataclass(frozen=True, slots=True)
class Record:
    """One request as its line gives it. `ids` has one entry for each `block_tokens` of its `tokens`.

    `time` is its arrival, and `delay` how long after its session's previous request it comes. `is_from_aiperf`
    says that the line has a field which AIPerf's generator of sessions writes. `output_ids` are those of the
    blocks that its answer fills, where they are known. `is_turn` says that its line is a whole conversation.
    """

    line: int
    tokens: int
    generated: int
    ids: "array[int]"
    block_tokens: int
    session: int | None
    time: float | None
    delay: float | None
    is_from_aiperf: bool
    output_ids: Sequence[int] = ()
    is_turn: bool = False


class Reader:
    """Iterates over the requests in `path`, in file order. `advance` is told how many bytes have been read.

    `block_tokens` is None to go by the trace's format, and chats need a `model`. Raises `ValueError` if the file cannot
    be read or is beyond a limit, or for a bad line, with its number.
    """

    def __init__(
        self, path: Path, block_tokens: int | None, model: str | None, advance: Callable[[float], None]
    ) -> None:
        self._items, self._block_tokens, self._tokenizer = (
            json_items.Items(path, advance),
            block_tokens,
            Tokenizer(model),
        )
        self._torn = self._with_media = self._unanswered = 0

    def __iter__(self) -> Iterator[Record]:
        for fields in self._items:
            try:
                yield from self._records(fields, self._items.number)
            except ValueError as error:
                raise ValueError(f"{self._items.place} {error}") from None

    def notes(self) -> Iterator[str]:
        """Yield sentences on what the result leaves out."""
        if self._torn:
            yield f"Left out: {units.counted(self._torn, 'line')} that an engine had not finished writing."
        if self._unanswered:
            yield "Chat requests hold no answer, so an answer counts as a miss in the next turn, which can hit it."
        if self._with_media:
            yield f"In {units.counted(self._with_media, 'request')}, each image or other media counts as a few tokens."

    def _records(self, fields: Any, line: int) -> Iterator[Record]:
        if fields is json_items.TORN:
            self._torn += 1
        elif not isinstance(fields, dict):
            raise ValueError(
                'is not a JSON object: write one request a line, as {"input_length": 1030, "hash_ids": [7, 8, 9]}'
            )
        elif chat := chats.of(fields):
            size, is_turn = self._block_tokens or _CHAT_BLOCK_TOKENS, chat.is_conversation
            self._with_media, self._unanswered = self._with_media + chat.has_media, self._unanswered + (not is_turn)
            time = None if is_turn else _time(fields, "timestamp")
            for prompt, answer in self._tokenizer.requests(chat, size):
                yield Record(line, len(prompt) * size, 0, prompt, size, None, time, None, False, answer, is_turn)
        elif (request := _request(fields, self._block_tokens)) is not None:
            yield _record(line, request, self._block_tokens)


def _request(fields: dict[str, Any], block_tokens: int | None) -> dict[str, Any] | None:
    """Return the line's request under Mooncake's field names, or None if the line is about something else."""
    event = _object(fields, "event") or fields
    if isinstance(schema := event.get("schema"), str) and _DYNAMO_EVENTS.fullmatch(schema):
        return _dynamo_request(event, block_tokens) if event.get("event_type") == "request_end" else None
    if schema == "dynamo.agentic_mooncake" or (fields.get("wait_for") and _time(fields, "timestamp") is None):
        raise ValueError(
            "is of Dynamo's agentic format, in which the order of requests depends on an engine's speed: "
            "replay the request trace that it was made from"
        )
    if "hash_ids" not in fields:
        if "requests" in fields and "block_size" in fields:
            raise ValueError("is a whole conversation in Weka's format: write one request a line, with global hash_ids")
        if name := next((name for name in ("text_input", "payload", "prompt") if name in fields), None):
            raise ValueError(f"gives its prompt as {name}, which replay cannot tokenize: use messages, or hash_ids")
    return fields


def _dynamo_request(event: dict[str, Any], block_tokens: int | None) -> dict[str, Any]:
    request = _object(event, "request")
    replay = _object(request, "replay")
    if not 0 < (size := _number(replay.get("trace_block_size")) or 0) <= MAX_TOKENS:
        raise ValueError("is a request that Dynamo recorded without the hashes for a replay (request.replay)")
    if block_tokens not in (None, size):
        raise ValueError(f"has blocks of {size} tokens: leave out --block-tokens")
    return {
        "input_length": replay.get("input_length"),
        "hash_ids": replay.get("input_sequence_hashes"),
        "timestamp": request.get("request_received_ms"),
        "trace_block_size": size,
    }


def _record(line: int, fields: dict[str, Any], block_tokens: int | None) -> Record:
    tokens, ids = _number(fields.get("input_length", fields.get("input_tokens"))), fields.get("hash_ids")
    if tokens is None or not 0 <= tokens <= MAX_TOKENS:
        raise ValueError(f"needs an input_length, which is a whole number of tokens from 0 to {MAX_TOKENS:,}")
    if not isinstance(ids, list):
        raise ValueError("needs hash_ids, which is a list with one id for each block")
    generated = max(0, _number(fields.get("output_length", fields.get("output_tokens"))) or 0)
    usual = _BAILIAN_BLOCK_TOKENS if "chat_id" in fields and "parent_chat_id" in fields else _MOONCAKE_BLOCK_TOKENS
    size = block_tokens or max(0, _number(fields.get("trace_block_size")) or 0) or usual
    if not tokens // size <= len(ids) <= (tokens + generated) // size + 1:
        raise ValueError(
            f"has {len(ids)} hash_ids for {tokens} tokens, which does not fit blocks of {size}: "
            "give every block an id, or set --block-tokens to the tokens that one id stands for"
        )
    session = None if fields.get("session_id") in (None, "") else _hashed(fields["session_id"])
    time, delay = _time(fields, "timestamp", "created_time"), _time(fields, "delay", "delay_ms")
    numbers = _ids(ids[: tokens // size])
    if tokens % size and len(ids) > len(numbers) and session is not None:  # only a later turn can complete this block
        numbers += _ids([ids[len(numbers)]])
    output = _ids(listed) if isinstance(listed := fields.get("output_hash_ids"), list) and listed else ()
    return Record(line, tokens, generated, numbers, size, session, time, delay, "group_id" in fields, output)


def _ids(values: list[Any]) -> "array[int]":
    """Return each id as 64 bits, which takes a fifth of the memory. An id that does not fit is hashed."""
    if set(map(type, values)) == {int} and min(values) >= 0 and max(values) < 1 << 64:
        return array("Q", values)
    return array("Q", map(_id, values))


def _id(value: Any) -> int:
    if (number := _number(value)) is not None:
        return number if 0 <= number < 1 << 64 else _hashed(number)
    if not isinstance(value, str) or not value.strip():
        raise ValueError("has one of its hash_ids that is neither a whole number nor a text")
    return _hashed(value)


def _hashed(value: Any) -> int:
    return xxhash.xxh3_64_intdigest(str(value).encode(errors="surrogatepass"))


def _object(fields: dict[str, Any], name: str) -> dict[str, Any]:
    return value if isinstance(value := fields.get(name), dict) else {}


def _time(fields: dict[str, Any], *names: str) -> float | None:
    value = next((fields[name] for name in names if fields.get(name) is not None), None)
    try:
        return time if value is not None and math.isfinite(time := float(value)) else None
    except (OverflowError, TypeError, ValueError):
        return None


def _number(value: Any) -> int | None:
    if isinstance(value, str):
        return int(match[1]) if (match := _WHOLE_NUMBER.fullmatch(value)) else None
    # Larger floats cannot tell two ids apart.
    if isinstance(value, float) and value.is_integer() and abs(value) < 1 << 53:
        return int(value)
    return value if type(value) is int else None
