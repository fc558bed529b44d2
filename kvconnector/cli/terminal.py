"""What the commands print. Users' text stays text: it is never markup, and its control characters are escaped."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, Protocol

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from kvconnector.telemetry.logs import printable

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_PIPE_WIDTH = 1 << 16  # so that `grep` finds a row on one line


class Advance(Protocol):
    def __call__(self, amount: float, /) -> None: ...


def print_json(report: dict[str, Any]) -> None:
    print(json.dumps(report, indent=1))


def say(text: str = "") -> None:
    print(_encodable(text))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table and an empty line."""
    columns = (Column(header, overflow="fold") for header in headers)
    made = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        made.add_row(*(Text(_encodable(f"{cell:,}" if type(cell) is int else cell)) for cell in row))
    console = Console() if sys.stdout.isatty() else Console(width=_PIPE_WIDTH, force_terminal=False)
    with console.capture() as captured:
        console.print(made)
    print(*map(str.rstrip, captured.get().splitlines()), "", sep="\n")


@contextmanager
def progress(doing: str, total: float | None = None) -> Iterator[Advance]:
    """Show a bar on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(printable(doing), total=total)
        yield lambda amount: bar.advance(task, amount)


def _encodable(text: object) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)
