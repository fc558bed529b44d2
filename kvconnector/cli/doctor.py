"""Implements `kvconnector doctor`, which shows whether an engine would work well here, and what to do if not."""

import dataclasses
from typing import Any

from kvconnector.base import units
from kvconnector.cli import terminal
from kvconnector.diagnose import doctor as checks
from kvconnector.diagnose import setting_origins


def doctor(as_json: terminal.AsJson = False) -> None:
    """Check the settings, the plugins, the GPU, the room in each tier and a round trip to each backend."""
    report, settings, usable = checks.check_installation()
    if settings:
        with terminal.progress("Trying the GPU"):
            checks.check_gpu(report, settings)
        for name in usable:
            with terminal.progress(f"Trying the {name} backend"):
                checks.check_backend(report, name, settings)
    errors = [problem["message"] for problem in report.problems if problem["severity"] == "error"]
    if as_json:
        terminal.print_json(dataclasses.asdict(report))
    else:
        _show(report, tried=settings is not None, besides=errors[:1])
    if errors:
        raise OSError(errors[0] + (f" (and {len(errors) - 1} more)" if errors[1:] else ""))


def _show(report: checks.Report, tried: bool, besides: list[str]) -> None:
    """Print the report, less the problems in `besides`, with which the command is about to fail."""

    def listed(plugins: list[dict[str, Any]]) -> str:
        return ", ".join(f"{each['name']} {each['version'] or '(not installed)'}" for each in plugins) or "none"

    terminal.say(f"kvconnector {report.version}, copy kernel {report.kernel}")
    for gpu in report.gpus:
        terminal.say(f"GPU: {gpu['device']}, {gpu['name']}, copy path {gpu['path']}")
    terminal.say(f"Backends: {listed(report.backends)}")
    terminal.say(f"Engines: {listed(report.engines)}")
    terminal.say()
    terminal.table(["Setting", "Value", "From"], map(_setting_row, report.settings))
    if report.tiers:
        fields = ("bytes", "capacity_bytes", "free_bytes")
        terminal.table(
            ["Tier", "Used", "Capacity", "File system's free space", "Folder"],
            (
                [
                    row["tier"],
                    *("no limit" if row[at] is None else units.size(row[at]) for at in fields),
                    row["folder"] or "",
                ]
                for row in report.tiers
            ),
        )
    if report.round_trips:
        terminal.table(["Round trip of 1 MiB", "Save", "Load", "Afterwards"], map(_trip_row, report.round_trips))
    for problem in report.problems:
        if problem["message"] not in besides:
            terminal.say(f"{problem['severity'].capitalize()}: {problem['message']}")
    if not tried:
        terminal.say("No backend is tried until the settings are valid.")
    elif not report.problems:
        terminal.say("No problem found.")


def _setting_row(origin: setting_origins.Origin) -> list[str]:
    value = origin.value
    if isinstance(value, bool):
        value = "on" if value else "off"
    elif isinstance(value, int) and origin.name.endswith("_SIZE"):
        value = units.size(value)
    return [origin.name, "unset" if value is None else str(value), origin.source.replace("_", " ")]


def _trip_row(trip: dict[str, Any]) -> list[str]:
    times = (f"{1000 * trip[at]:.1f} ms" for at in ("save_seconds", "load_seconds"))
    return [trip["tier"], *times, "removed" if trip["removed"] else "warm-up's one fixed block stays"]
