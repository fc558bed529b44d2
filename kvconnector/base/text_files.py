"""Reads a text file that a user supplied, up to a size limit, and the JSON in it, up to a depth limit."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any, BinaryIO

MAX_DEPTH = 100


def read_text(source: Path | BinaryIO, most_mib: int) -> str:
    """Return the UTF-8 text of a file or stream, without its byte order mark.

    The message of the `ValueError` continues a sentence about the file, as in "is not UTF-8 text".
    """
    try:
        with source.open("rb") if isinstance(source, Path) else nullcontext(source) as file:
            content = bytearray()  # in pieces, since one large read takes its memory even for a small file
            while len(content) <= most_mib << 20 and (piece := file.read(1 << 16)):
                content += piece
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    if len(content) > most_mib << 20:
        raise ValueError(f"is over the {most_mib} MiB limit")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("is not UTF-8 text: save it as UTF-8") from None


def parse_json(text: str) -> Any:
    """Return the value in `text`. The message of the `ValueError` continues a sentence, as that of `read_text` does."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise _too_deep() from None
    except json.JSONDecodeError as error:
        raise ValueError(f"is not JSON: {error}") from None
    except ValueError:  # Python's limit on the digits of an integer
        raise ValueError("has a number with thousands of digits") from None
    check_depth(value)
    return value


def check_depth(value: Any, most: int = MAX_DEPTH) -> None:
    """Raise `ValueError` if JSON data has over `most` levels, so that no code that walks it runs out of stack."""
    level = [value]
    for _ in range(most + 1):
        containers = {id(item): item for item in level if isinstance(item, dict | list | tuple)}.values()
        if not containers:
            return
        level = [inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)]
    raise _too_deep()


def _too_deep() -> ValueError:
    return ValueError(f"is nested over the limit of {MAX_DEPTH} levels")
