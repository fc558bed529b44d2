"""Reads the JSON values of a file one at a time: JSON Lines or the items of one array, plain or gzipped."""

import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kvconnector.recording.trace_file import LINE_START

MAX_LINES = 1 << 21
MAX_BYTES = 1 << 30
_MAX_ITEM = 16 << 20
_PIECE = 1 << 16
_SPACE = re.compile(r"\s*")
_ARRAY = re.compile(rb"(?:\xef\xbb\xbf)?\s*\[\s*(?:[{\]]|\Z)")

TORN = object()
"""Stands for a line of KVC_TRACE_FILE whose writer was killed before it had finished."""


def over_limit(path: Path, limit: str) -> ValueError:
    return ValueError(f"{str(path)!r} is over the limit of {limit} for a trace: replay a part of it")


class Items:
    """Iterates over the values in `path`, with None for a line that is not JSON. `advance` is told of the bytes read.

    Raises `ValueError` if the file cannot be read or is beyond a limit.
    """

    def __init__(self, path: Path, advance: Callable[[float], None]) -> None:
        self._path, self._advance = path, advance
        self.number = self._size = 0
        self._unit = "line"

    @property
    def place(self) -> str:
        """Names the latest value in a message."""
        return f"{self._unit} {self.number} of {str(self._path)!r}"

    def __iter__(self) -> Iterator[Any]:
        try:
            with self._path.open("rb") as file:
                self._count(0, os.fstat(file.fileno()).st_size)
                stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
                told = 0
                for value in self._array(stream) if _ARRAY.match(stream.peek(_PIECE)) else self._lines(stream):
                    yield value
                    if file.seekable():
                        self._advance(file.tell() - told)
                        told = file.tell()
        except UnicodeDecodeError:
            raise ValueError(f"{self.place} is not UTF-8 text: save the trace as UTF-8") from None
        except (EOFError, gzip.BadGzipFile, zlib.error):
            cut = f"is cut short or damaged after {self._unit} {self.number}"
            raise ValueError(f"{str(self._path)!r} {cut}: copy it again") from None
        except OSError as error:
            raise ValueError(f"the trace {str(self._path)!r} cannot be read: {error.strerror}") from None

    def _count(self, items: int, size: int) -> None:
        self.number += items
        if self.number > MAX_LINES or size > MAX_BYTES:
            raise over_limit(self._path, f"{MAX_LINES:,} {self._unit}s" if size <= MAX_BYTES else "1 GiB of text")

    def _too_long(self) -> ValueError:
        return ValueError(f"{self.place} is over the 16 MiB limit for one request")

    def _lines(self, stream: io.BufferedIOBase) -> Iterator[Any]:
        is_recorded = False
        while line := stream.readline(_MAX_ITEM + 3):
            self._size += len(line)
            self._count(1, self._size)
            if len(line.removesuffix(b"\n").removesuffix(b"\r")) > _MAX_ITEM:
                raise self._too_long()
            if line := line.removeprefix(b"\xef\xbb\xbf").strip():
                text, is_recorded = line.decode(), is_recorded or line.startswith(LINE_START)
                try:
                    yield json.loads(text)
                except (RecursionError, ValueError):
                    yield TORN if is_recorded and LINE_START.startswith(line[: len(LINE_START)]) else None

    def _array(self, stream: Any) -> Iterator[Any]:
        self._unit, self.number = "item", 1
        self._reader, self._text, self._at = io.TextIOWrapper(stream, "utf-8-sig", newline=""), "", 0
        try:
            self._next_character()
            while self._peek() != "]":
                yield self._value()
                if self._peek() != "]" and self._next_character() != ",":
                    raise ValueError(f"{self.place} is followed by neither a comma nor the end of the array")
                self._count(self._peek() != "]", self._size)
            self._next_character()
            if self._peek():
                raise ValueError(f"{str(self._path)!r} goes on after the end of its JSON array: replay each apart")
        finally:
            if not stream.closed:
                self._reader.detach()

    def _value(self) -> Any:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._at)
            except (RecursionError, ValueError) as error:
                if (held := len(self._text) - self._at) > _MAX_ITEM:
                    raise ValueError(f"{self.place} is not JSON, or is over the 16 MiB limit for one request") from None
                if not self._read(max(held, _PIECE)):  # doubling keeps the attempts linear
                    cause = getattr(error, "msg", "it is nested too deeply, or has a huge number")
                    raise ValueError(f"{self.place} is cut short or is not JSON ({cause})") from None
            else:
                if end - self._at > _MAX_ITEM:
                    raise self._too_long()
                self._at = end
                return value

    def _peek(self) -> str:
        """Return the next character that is not white space, or nothing at the end."""
        while (space := _SPACE.match(self._text, self._at)) and space.end() == len(self._text):
            self._at = space.end()
            if not self._read(_PIECE):
                return ""
        self._at = space.end() if space else self._at
        return self._text[self._at]

    def _next_character(self) -> str:
        character = self._peek()
        self._at += len(character)
        return character

    def _read(self, characters: int) -> bool:
        more = self._reader.read(characters)
        self._text, self._at = self._text[self._at :] + more, 0
        self._size += len(more.encode())
        self._count(0, self._size)
        return bool(more)
