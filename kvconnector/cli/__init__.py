"""The `kvconnector` command."""

import sys
from importlib import metadata
from typing import Annotated

import typer

from kvconnector.cli import clear, doctor, expire, explain, node_agent, pin, resize, stats, verify
from kvconnector.cli.bench.command import bench
from kvconnector.cli.replay.command import replay
from kvconnector.telemetry.logs import printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(doctor.doctor)
app.command()(stats.stats)
app.command()(explain.explain)
app.command()(verify.verify)
app.command()(clear.clear)
app.command()(expire.expire)
app.command()(pin.pin)
app.command()(pin.unpin)
app.command()(resize.resize)
app.command()(bench)
app.command()(replay)
app.command("node-agent")(node_agent.node_agent)


def _show_version(asked: bool) -> None:
    if asked:
        print(metadata.version("kvconnector"))
        raise typer.Exit


@app.callback()
def _commands(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Saves an LLM engine's paged KV cache and loads it back, verified. Settings come from KVC_* variables."""


def main() -> None:
    """Run a command. A failure is one sentence and a non-zero status."""
    try:
        app()
    except (MemoryError, OSError, ValueError) as error:
        sys.exit(f"kvconnector: {printable(error) or 'out of memory'}")
