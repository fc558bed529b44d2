"""Makes and prints the part of `kvconnector stats` that estimates hit rates."""

import time
from typing import Any

from kvconnector.base import units
from kvconnector.cli import terminal
from kvconnector.cli.estimate import rates
from kvconnector.cli.estimate.traffic import Traffic
from kvconnector.diagnose.usage import TierUsage, Usage
from kvconnector.recording.sample import Flag

_FACTORS = {0.5: "half", 1: "present", 2: "twice", 4: "four times"}
_LEAST_REQUESTS = 200


def of(usage: Usage) -> list[dict[str, Any]]:
    """Return an estimate for each tier that has sampled requests. Call it with the stores closed, as it forks."""
    return [_estimate(tier, tier.capacity) for tier in usage.tiers if tier.samples and tier.capacity]


def show(estimates: list[dict[str, Any]]) -> None:
    for estimate in estimates:
        if estimate["results"]:
            terminal.table(
                [f"If {estimate['tier']} had", "Capacity", "Estimated hit rate"],
                (
                    [_FACTORS[row["factor"]], units.size(row["capacity_bytes"]), f"{row['hit_rate']:.2f}"]
                    for row in estimate["results"]
                ),
            )
        for note in estimate["notes"]:
            terminal.say(note)


def _estimate(tier: TierUsage, capacity: int) -> dict[str, Any]:
    traffic = Traffic.of(tier.samples)
    requests = [request for _, request in traffic.requests]
    policy = "lru" if requests and requests[-1].flags & Flag.LRU else "default"
    estimate = {"tier": tier.inventory.tier, "policy": policy, "requests": len(requests)}
    if len(requests) < _LEAST_REQUESTS:
        seen = f"{units.counted(len(requests), 'request')} of the {_LEAST_REQUESTS} that it takes"
        return estimate | {"results": [], "notes": [f"There is too little traffic to estimate hit rates: {seen}."]}
    # Groups with a window or a state are not sampled, and are taken to keep their present share of the memory.
    windowed = sum(size for scope, size in tier.bytes.items() if scope and scope.layout.window)
    usable = capacity * (1 - windowed / max(tier.bytes.total(), 1))
    reuse = rates.Reuse(traffic)
    found = rates.hit_rates(traffic, reuse, [factor * usable for factor in _FACTORS], policy)
    results = [
        {
            "factor": factor,
            "capacity_bytes": int(factor * capacity),
            "hit_rate": rate,
            "is_filled": factor * usable < reuse.distinct_bytes,
        }
        for factor, rate in zip(_FACTORS, found, strict=True)
    ]
    since = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(requests[0].time))
    notes = [f"The estimate is from a sample of the latest {len(requests):,} requests, since {since}."]
    if unfilled := next((row for row in results if not row["is_filled"]), None):
        size = units.size(int(unfilled["capacity_bytes"]))
        notes.append(f"That is too little traffic to fill {size}, so from there on the hit rate may be higher.")
    if any(request.flags & Flag.HASHED for request in requests):
        notes.append("It is rough if the engine shows the store only parts of requests, as SGLang does.")
    return estimate | {"results": results, "notes": notes}
