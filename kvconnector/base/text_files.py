"""Reads a text file that a user supplied, up to a size limit."""

from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO


def read_text(source: Path | BinaryIO, most_mib: int) -> str:
    """Return the UTF-8 text of a file or stream, without its byte order mark.

    The message of the `ValueError` continues a sentence about the file, as in "is not UTF-8 text".
    """
    try:
        with source.open("rb") if isinstance(source, Path) else nullcontext(source) as file:
            content = file.read((most_mib << 20) + 1)
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    if len(content) > most_mib << 20:
        raise ValueError(f"is over the {most_mib} MiB limit")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("is not UTF-8 text: save it as UTF-8") from None
