"""Implements `kvconnector bench`, which measures how fast this machine loads and saves blocks."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Annotated

import typer

from kvconnector.base import cgroups
from kvconnector.base.optional import require
from kvconnector.cli import terminal
from kvconnector.cli.bench.shapes import SHAPES
from kvconnector.cli.bench.timing import Figure
from kvconnector.memory import kernel
from kvconnector.settings import parse_size

_DEFAULT_SHAPE = next(iter(SHAPES))


def bench(
    shape: Annotated[
        list[str] | None, typer.Option(help=f"A model's block shape, or several: {', '.join(SHAPES)}.")
    ] = None,
    size: Annotated[str, typer.Option(help="The bytes that each transfer moves.")] = "512MiB",
    rounds: Annotated[int, typer.Option(min=1, help="Timed runs of each contender.")] = 7,
    threads: Annotated[int, typer.Option(min=1, max=256, help="Copy threads.")] = 1,
    device: Annotated[str, typer.Option(help="Where the engine's cache lies: cpu, cuda or cuda:N.")] = "cpu",
    full: Annotated[
        bool, typer.Option("--full", help="Also new processes, the disk and a million blocks: minutes, and 5 GiB.")
    ] = False,
    host: Annotated[
        bool,
        typer.Option("--host", help="Instead, the bookkeeping with 8 shards and 32k tokens: 2 minutes, and 2 GiB."),
    ] = False,
    as_json: terminal.AsJson = False,
) -> None:
    """Time verified loads and saves on the backend in KVC_BACKEND, in a scratch store, against a plain copy."""
    for name in set(shape or ()) - SHAPES.keys():
        raise ValueError(f"--shape {name!r} is not known: use one of {', '.join(SHAPES)}")
    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,2})?", device) or (full and device != "cpu"):
        raise ValueError(f"--device {device!r} is not valid: use cpu or, without --full, cuda or cuda:N")
    if host and (shape or full or device != "cpu"):
        raise ValueError("--host has its own shape: use it without --shape, --full and --device")
    try:
        size_bytes = parse_size(size)
    except ValueError as error:
        raise ValueError(f"--size {size!r} is not valid: {error}") from None
    with terminal.progress("Measuring"):
        if host:
            figures = list(_measure_host(rounds, threads))
        else:
            figures = list(_measure(shape or [_DEFAULT_SHAPE], size_bytes, rounds, threads, device, full))
    facts = {"kernel": kernel.best().name, "bytes": size_bytes, "rounds": rounds, "threads": threads}
    if as_json:
        terminal.print_json({**facts, "results": [dataclasses.asdict(figure) for figure in figures]})
        return
    terminal.table(
        ["Shape", "What", "Ratio", "Range", "To the", "ms" if host else "GiB/s"], (_row(each, host) for each in figures)
    )
    subject = "CPU time is that of all threads; there is no helper process" if host else f"{size_bytes >> 20} MiB"
    terminal.say(f"{subject}, {threads} copy thread(s), kernel {facts['kernel']}, medians of {rounds} rounds")


def _measure_host(rounds: int, threads: int) -> Iterator[Figure]:
    require("bench", "torch", "safetensors")
    from kvconnector.cli.bench import host

    if (needed := host.memory_needed(rounds)) > (memory := cgroups.memory_bytes()):
        raise ValueError(f"this needs {needed >> 20} MiB of memory, and there are {memory >> 20}: use fewer --rounds")
    return host.measure(rounds, threads)


def _measure(shapes: list[str], size: int, rounds: int, threads: int, device: str, full: bool) -> Iterator[Figure]:
    require("bench", "torch", "safetensors")
    import torch

    from kvconnector.cli.bench import copies, processes, store
    from kvconnector.cli.bench.rig import Rig

    if device != "cpu" and (torch.device(device).index or 0) >= torch.cuda.device_count():
        raise ValueError(f"torch {torch.__version__} sees no GPU {device!r}: use --device cpu")
    if (needed := size * (20 if full else 7)) > (memory := cgroups.memory_bytes()):
        raise ValueError(f"this needs {needed >> 20} MiB of memory, and there are {memory >> 20}: use a smaller --size")
    for number, shape in enumerate(shapes):
        rig = Rig(shape, size, device)
        yield from copies.measure(rig, rounds, threads)
        for measure in (
            (processes.measure, store.disk, store.encrypted_disk, store.long_lookup) if full and not number else ()
        ):
            yield from measure(rig, rounds, threads)
    if full:
        yield from store.large_index(rounds, threads)


def _row(figure: Figure, in_ms: bool) -> list[str]:
    speed = "" if figure.gib_per_second is None else f"{figure.gib_per_second:.1f}"
    speed = f"{1000 * figure.seconds:.2f}" if in_ms else speed
    spread = f"{figure.low:.2g}-{figure.high:.2g}"
    return [figure.shape, figure.name, f"{figure.median:.3f}", spread, figure.ratio_of, speed]
