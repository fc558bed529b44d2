"""Reads a trace of requests in Mooncake's JSON Lines format, plain or gzipped."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvconnector.keys.prefix import MAX_TOKENS

Chain = list[bytes]
"""The keys of a request's full blocks. Each key identifies the whole prefix up to its block."""

_MAX_LINE_BYTES = 16 << 20
_WHOLE_NUMBER = re.compile(r"\s*([+-]?[0-9]{1,100})(?:\.0*)?\s*")


def read(path: Path, block_tokens: int) -> list[Chain]:
    """Return the chain of each request in `path` that has a full block of `block_tokens` tokens, in file order.

    Raises `ValueError` if the file cannot be read or has no such request, or for a bad line, with its number.
    """
    names: dict[tuple[bytes, int | str], bytes] = {}
    chains = []
    for number, line in _lines(path):
        try:
            ids = _block_ids(line, block_tokens)
        except ValueError as error:
            raise ValueError(f"line {number} of {str(path)!r} {error}") from None
        chain, name = [], b""
        for block in ids:  # each key depends on the one before, so ids that identify only one block's tokens work too
            name = names.setdefault((name, block), len(names).to_bytes(8, "little"))
            chain.append(name)
        if chain:
            chains.append(chain)
    if not chains:
        raise ValueError(f"{str(path)!r} has no request with a full block of {block_tokens} tokens: see --block-tokens")
    return chains


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    number = 0
    try:
        with path.open("rb") as file:
            stream: io.BufferedIOBase = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            while line := stream.readline(_MAX_LINE_BYTES + 3):
                number += 1
                if len(line.removesuffix(b"\n").removesuffix(b"\r")) > _MAX_LINE_BYTES:
                    raise ValueError(f"line {number} of {str(path)!r} is over the 16 MiB limit for one request")
                if line := line.removeprefix(b"\xef\xbb\xbf").strip():
                    yield number, line
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise ValueError(f"{str(path)!r} is cut short or damaged after line {number}: copy it again") from None
    except OSError as error:
        raise ValueError(f"the trace {str(path)!r} cannot be read: {error.strerror}") from None


def _block_ids(line: bytes, block_tokens: int) -> list[int | str]:
    try:
        request = json.loads(line.decode())
    except UnicodeDecodeError:
        raise ValueError("is not UTF-8 text: save the trace as UTF-8") from None
    except (RecursionError, ValueError):
        request = None
    if not isinstance(request, dict):
        raise ValueError(
            'is not a JSON object: write one request a line, as {"input_length": 1030, "hash_ids": [7, 8, 9]}'
        )
    tokens, ids = _number(request.get("input_length")), request.get("hash_ids")
    if tokens is None or not 0 <= tokens <= MAX_TOKENS:
        raise ValueError(f"needs an input_length, which is a whole number of tokens from 0 to {MAX_TOKENS:,}")
    if not isinstance(ids, list):
        raise ValueError("needs hash_ids, which is a list with one id for each block")
    generated = max(0, _number(request.get("output_length")) or 0)
    if not tokens // block_tokens <= len(ids) <= (tokens + generated) // block_tokens + 1:
        raise ValueError(
            f"has {len(ids)} hash_ids for {tokens} tokens, which does not fit blocks of {block_tokens}: "
            "set --block-tokens to the tokens that one id stands for"
        )
    return [block if type(block) is int else _block_id(block) for block in ids[: tokens // block_tokens]]


def _block_id(value: Any) -> int | str:
    if (number := _number(value)) is not None:
        return number
    if not isinstance(value, str) or not value.strip():
        raise ValueError("has one of its hash_ids that is neither a whole number nor a text")
    return value


def _number(value: Any) -> int | None:
    if isinstance(value, str):
        return int(match[1]) if (match := _WHOLE_NUMBER.fullmatch(value)) else None
    # Larger floats cannot tell two ids apart.
    if isinstance(value, float) and value.is_integer() and abs(value) < 1 << 53:
        return int(value)
    return value if type(value) is int else None
