"""Draws hit rate against capacity."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

_FORMATS = (".png", ".svg", ".pdf")


def check(path: Path) -> None:
    """Raise `ValueError` if no chart can be written to `path`. Call it first, since a replay can take long."""
    if path.suffix.lower() not in _FORMATS or not path.parent.is_dir() or path.is_dir():
        raise ValueError(
            f"--plot {str(path)!r} must name a file in an existing folder, ending in {', '.join(_FORMATS)}"
        )
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise ValueError("--plot needs the `plot` extra: run pip install matplotlib") from None


def draw(path: Path, report: dict[str, Any], title: str, block_bytes: int | None) -> None:
    """Write a chart of `report` to `path`, with a line for each policy. `block_bytes` adds a second axis in GiB."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

    figure = Figure(figsize=(7, 4.4), layout="constrained")
    axes = figure.subplots()
    results: Sequence[dict[str, Any]] = sorted(report["results"], key=lambda result: result["capacity_blocks"])
    for name in dict.fromkeys(result["policy"] for result in report["results"]):
        own = [result for result in results if result["policy"] == name]
        axes.plot(
            [result["capacity_blocks"] for result in own], [result["hit_rate"] for result in own], "o-", label=name
        )
    axes.axhline(report["ceiling"], color="grey", linestyle="--", label="unlimited memory")
    axes.set(xscale="log", ylim=(0, min(1.02, 1.1 * report["ceiling"] or 1)), ylabel="Hit rate")
    axes.set_xlabel(f"Capacity, in blocks of {report['block_tokens']} tokens")
    axes.set_title(title, parse_math=False)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    scales = [axes.xaxis]
    if block_bytes:
        gib = block_bytes / 2**30
        top = axes.secondary_xaxis("top", functions=(lambda x: x * gib, lambda x: x / gib))  # type: ignore[operator]
        top.set_xlabel("GiB")
        scales.append(top.xaxis)
    for scale in scales:
        scale.set_major_locator(LogLocator(subs=(1, 3)))
        scale.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
        scale.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=150)
