"""Implements `kvconnector stats --watch`, which shows again and again how full each tier is and how fast it evicts."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any, NamedTuple

from rich.console import Console

from kvconnector.backend.store_metrics import OccupancyReader
from kvconnector.base import units
from kvconnector.cli import terminal
from kvconnector.settings import Settings
from kvconnector.telemetry.occupancy import Occupancy

_HEADERS = ("Tier", "Used", "Capacity", "Full", "Growth/s", "Evicted/s", "Blocks/s", "Mean age")
_RATES = ("growth_bytes_per_second", "evicted_bytes_per_second", "evicted_blocks_per_second", "evicted_age_seconds")
_Report = dict[str, Any]


class _Seen(NamedTuple):
    at: float
    tier: Occupancy


def watch(settings: Settings, interval: float, as_json: bool) -> None:
    """Print a report every `interval` seconds until Ctrl-C. Raises `OSError` if no backend could ever give one."""
    reader = OccupancyReader(settings)
    if not reader.has_tiers:
        reasons = "; ".join(f"{name} cannot be watched: {why}" for name, why in reader.read().reasons.items())
        raise OSError(f"{reasons}; run `kvconnector stats` without --watch")
    with suppress(KeyboardInterrupt), _printer(as_json) as show:
        for report in _reports(reader):
            show(report)
            sys.stdout.flush()
            time.sleep(interval)


def _reports(reader: OccupancyReader) -> Iterator[_Report]:
    last: dict[str, _Seen] = {}
    while True:
        now, reading = time.monotonic(), reader.read()
        before, last = last, {tier.tier: _Seen(now, tier) for tier in reading.tiers}
        yield {
            "time": datetime.now().astimezone().isoformat(timespec="seconds"),
            "tiers": [_row(seen, before.get(name)) for name, seen in last.items()],
            "not_covered": list(reading.reasons),
            "not_covered_reasons": reading.reasons,
        }


def _row(seen: _Seen, before: _Seen | None) -> dict[str, Any]:
    tier, evicted = seen.tier, seen.tier._evictions
    return {
        "tier": tier.tier,
        "bytes": tier.used_bytes,
        "capacity_bytes": tier.capacity_bytes,
        "evicted_blocks": evicted and evicted.blocks,
        "evicted_bytes": evicted and evicted.bytes,
        **dict(zip(_RATES, _rates(seen, before) if before else [None] * len(_RATES), strict=True)),
    }


def _rates(seen: _Seen, before: _Seen) -> tuple[float | None, ...]:
    seconds, new, old = seen.at - before.at, seen.tier._evictions, before.tier._evictions
    growth = (seen.tier.used_bytes - before.tier.used_bytes) / seconds
    if not (new and old) or new.blocks < old.blocks or new.bytes < old.bytes:  # totals fall if the store is replaced
        return growth, None, None, None
    aged = sum(new.by_age) - sum(old.by_age)
    age = max(0, new.age_seconds - old.age_seconds) / aged if aged > 0 else None
    return growth, (new.bytes - old.bytes) / seconds, (new.blocks - old.blocks) / seconds, age


@contextmanager
def _printer(as_json: bool) -> Iterator[Callable[[_Report], None]]:
    console = Console()
    if as_json:
        yield lambda report: print(json.dumps(report))
    elif not sys.stdout.isatty() or console.is_dumb_terminal:
        yield _show
    else:

        def redraw(report: _Report) -> None:
            console.clear()
            _show(report)
            terminal.say("Ctrl-C ends this.")

        with console.screen():
            yield redraw


def _show(report: _Report) -> None:
    terminal.say(report["time"])
    if report["tiers"]:
        terminal.table(_HEADERS, map(_cells, report["tiers"]))
    for name, reason in report["not_covered_reasons"].items():
        terminal.say(f"This does not cover {name}: {reason}.")


def _cells(row: dict[str, Any]) -> list[str]:
    used, capacity, (growth, size, blocks, age) = row["bytes"], row["capacity_bytes"], map(row.get, _RATES)
    return [
        row["tier"],
        units.size(used),
        units.size(capacity),
        f"{used / capacity:.0%}" if capacity else "",
        "" if growth is None else f"{'-' if growth < 0 else ''}{units.size(round(abs(growth)))}",
        "" if size is None else units.size(round(size)),
        "" if blocks is None else f"{blocks:,.0f}",
        "" if age is None else f"{age:,.0f} s",
    ]
