"""Implements `kvconnector replay`, which prints the hit rate that a trace would get with each amount of memory."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from kvconnector.base import units
from kvconnector.cli import terminal
from kvconnector.cli.replay import caches, chart, prompt_hits, runs, sizes
from kvconnector.cli.replay import trace as traces
from kvconnector.settings import parse_size
from kvconnector.telemetry.logs import printable

_MOST = 1 << 40


def replay(
    trace: Annotated[
        Path, typer.Argument(help="A KVC_TRACE_FILE, OpenAI chat requests, ShareGPT, or a Mooncake-like trace.")
    ],
    capacity_blocks: Annotated[
        list[int] | None, typer.Option(min=1, max=_MOST, help="A capacity to try, or several. By default, a range.")
    ] = None,
    capacity: Annotated[
        list[str] | None, typer.Option(help="The same as a size, such as 64GiB. Needs --model.")
    ] = None,
    policy: Annotated[list[str] | None, typer.Option(help=f"One or several of {', '.join(caches.POLICIES)}.")] = None,
    model: Annotated[
        str | None,
        typer.Option(help="A folder, a Hub id or a shape of `bench`, for sizes in GiB. Chats need its tokenizer."),
    ] = None,
    bytes_per_token: Annotated[str | None, typer.Option(help="In place of --model: a size, such as 128KiB.")] = None,
    block_tokens: Annotated[
        int | None,
        typer.Option(min=1, max=1 << 24, help="The tokens that one id stands for. Usually 512, and 16 for chats."),
    ] = None,
    trace_format: Annotated[
        traces.Format | None, typer.Option(help="Whether a session's turn holds its whole prompt, or what it adds.")
    ] = None,
    conversations: Annotated[
        int, typer.Option(min=1, max=_MOST, help="How many conversations of a ShareGPT file go on at once.")
    ] = traces.CONVERSATIONS,
    queue: Annotated[
        int | None, typer.Option(min=1, help="Also replay over a disk, with so many queued requests prefetched.")
    ] = None,
    disk_blocks: Annotated[
        int | None, typer.Option(min=1, max=_MOST, help="That disk's capacity. By default it holds everything.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw a chart in this .png, .svg or .pdf file.")] = None,
    as_json: terminal.AsJson = False,
) -> None:
    """Replay a trace of requests, and give the hit rate for each capacity."""
    policies = list(dict.fromkeys(name.strip().lower() for name in policy or ["default"]))
    for name in policies:
        if name not in caches.POLICIES:
            raise ValueError(f"--policy {name!r} is not known: use one of {', '.join(caches.POLICIES)}")
    if disk_blocks and not queue:
        raise ValueError("--disk-blocks is for the replay with a queue: add --queue")
    if plot:
        chart.check(plot)
    token = _token_size(model, bytes_per_token)
    token_bytes = token.bytes if token else None
    if capacity and not token:
        raise ValueError(
            "--capacity needs the size of a token: add --model or --bytes-per-token, or use --capacity-blocks"
        )
    capacity_bytes = {text: _size("--capacity", text) for text in capacity or ()}
    with terminal.progress("Reading", os.path.getsize(trace) if os.path.isfile(trace) else None) as advance:
        read = traces.read(trace, block_tokens, trace_format, model, conversations, advance)
    chains, block_tokens, distinct = read.chains, read.block_tokens, read.distinct_blocks
    block_bytes = token_bytes and token_bytes * block_tokens
    capacities = [*(capacity_blocks or ()), *(_in_blocks(*size, block_bytes or 1) for size in capacity_bytes.items())]
    blocks = sum(read.prompt_blocks)
    tried = [(name, size) for name in policies for size in dict.fromkeys(capacities or _range_up_to(distinct))]
    report: dict[str, Any] = {
        "requests": len(chains),
        "blocks": blocks,
        "block_tokens": block_tokens,
        "bytes_per_token": token_bytes,
        "ceiling": prompt_hits.ceiling(read),
        "results": [],
        "notes": [*read.notes, *(token.notes if token else ())],
    }
    passes = sum(3 if queue and name in caches.LOCAL_POLICIES else 1 for name, _ in tried)
    with terminal.progress("Replaying", passes * len(chains)) as advance:
        for name, size in tried:
            result: dict[str, Any] = {
                "policy": name,
                "capacity_blocks": size,
                "hit_rate": prompt_hits.hit_rate(read, caches.make(name, size, chains, block_tokens), advance),
                "capacity_gib": block_bytes and size * block_bytes / 2**30,
            }
            if queue and name in caches.LOCAL_POLICIES:
                result |= runs.with_queue(chains, name, size, block_tokens, disk_blocks or distinct, queue, advance)
                result["hit_rate_with_disk"] = prompt_hits.rescaled(read, result["hit_rate_with_disk"])
            report["results"].append(result)
    if as_json:
        terminal.print_json(report)
    else:
        _show(report)
    if plot:
        chart.draw(plot, report, printable(trace.name + (f", {model}" if model else "")), block_bytes)


def _token_size(model: str | None, size: str | None) -> sizes.TokenSize | None:
    if size is not None:
        return sizes.TokenSize(_size("--bytes-per-token", size))
    return None if model is None else sizes.of_model(model)


def _size(flag: str, text: str) -> int:
    try:
        if size := parse_size(text):
            return size
        raise ValueError("use more than 0")
    except ValueError as error:
        raise ValueError(f"{flag} {text!r} is not valid: {error}") from None


def _in_blocks(text: str, size: int, block_bytes: int) -> int:
    if not (blocks := size // block_bytes):
        raise ValueError(f"--capacity {text!r} is less than one block, which is {units.size(block_bytes)}: use more")
    return min(blocks, _MOST)


def _range_up_to(distinct: int) -> Sequence[int]:
    """Return the six largest capacities of the series 1, 3, 10, 30, ... that do not exceed `distinct` blocks."""
    steps = [digit * 10**power for power in range(13) for digit in (1, 3)]
    return [step for step in steps if step <= distinct][-6:]


def _show(report: dict[str, Any]) -> None:
    columns = {
        "policy": ("Policy", "{}"),
        "capacity_blocks": ("Blocks", "{:,}"),
        "capacity_gib": ("GiB", "{:,.1f}"),
        "hit_rate": ("Hit rate", "{:.4f}"),
        "hit_rate_with_disk": ("With the disk", "{:.4f}"),
        "dram_share": ("Of that, from DRAM", "{:.1%}"),
        "dram_share_with_prefetch": ("With prefetch", "{:.1%}"),
    }
    shown = {
        key: column for key, column in columns.items() if any(row.get(key) is not None for row in report["results"])
    }
    terminal.table(
        [title for title, _ in shown.values()],
        (
            [form.format(row[key]) if key in row else "" for key, (_, form) in shown.items()]
            for row in report["results"]
        ),
    )
    terminal.say(
        f"{units.counted(report['requests'], 'request')} with {units.counted(report['blocks'], 'full block')} of "
        f"{report['block_tokens']} tokens. Unlimited memory would hit {report['ceiling']:.4f}."
    )
    for note in report["notes"]:
        terminal.say(note)
