"""The checks made from outside the workers: caps, growth, and the state that the store is left in."""

import os
import re
import statistics
import time
from contextlib import suppress
from pathlib import Path

import kvconnector as kvc
from tests.local import check_arena, files, query
from tests.soak.worker import HUNG
from tests.support import Engine, chain

CAPS = {"dram": 6 << 20, "disk": 16 << 20}
# Pools of threads, connections and staging fill at their own pace, so a little growth is no leak.
_TOLERATED = {"MiB": 12, "descriptors": 20, "threads": 8}


def taken(mount, tier):
    """Return the bytes that count toward a tier's cap. Of two looks, each file counts with its smaller size."""
    pattern = f"store/{tier}/v*-*/{'arena' if tier == 'dram' else '*'}"
    first, second = _sizes(mount, pattern), _sizes(mount, pattern)
    return sum(min(size, second.get(path, 0)) for path, size in first.items())


def _sizes(mount, pattern):
    sizes = {}
    with suppress(FileNotFoundError):
        for path in mount.glob(pattern):
            with suppress(FileNotFoundError):
                sizes[path] = min((seen := path.stat()).st_size, seen.st_blocks * 512)  # a segment may have holes
    return sizes


def census(pid, pooled):
    status = Path(f"/proc/{pid}/status").read_text()
    memory, threads = (int(re.search(rf"{name}:\s*(\d+)", status)[1]) for name in ("RssAnon", "Threads"))
    descriptors = len(os.listdir(f"/proc/{pid}/fd"))
    return {"MiB": memory / 1024, "descriptors": descriptors, "threads": threads - pooled}


def growth(samples):
    """Return each resource's median in the second quarter of the samples and in the last, and whether it grew."""
    quarter = max(1, len(samples) // 4)
    parts = samples[quarter : 2 * quarter] or samples, samples[-quarter:]
    medians = {name: [statistics.median(sample[name] for sample in part) for part in parts] for name in _TOLERATED}
    return {name: (early, late, late - early > _TOLERATED[name]) for name, (early, late) in medians.items()}


def recovery(settings):
    """Yield a finding unless each tier, left in peace, stores and gives back a new chain."""
    tiers = {"dram": {"backend": "local"}, "disk": {"backend": "local", "dram_size": 0}}
    tiers |= {name: {"backend": name} for name in settings["backend"].split(",") if name != "local"}
    for tier, only in tiers.items():
        deadline, name = time.monotonic() + HUNG, 1000
        while not _serves(tier, settings | only | {"namespace": "ab"[name % 2]}, chain(16, name := name + 1)):
            if time.monotonic() > deadline:
                yield f"no recovery: the {tier} tier serves nothing after the last fault"
                break
            time.sleep(0.1)


def _serves(tier, settings, prefix):
    with suppress(kvc.BackendUnavailable), (engine := Engine()).connect(**settings) as connector:
        if tier == "dram":  # or the eviction policy might rightly prefer the blocks that are there
            connector.clear()
        engine.save(connector, prefix)
        return engine.load(connector, prefix).by_tier == {tier: len(prefix.keys)}


def write_behind(settings, tier):
    """Yield a finding unless a chain that is saved behind `local` reaches the shared `tier`."""
    deadline, name, engine = time.monotonic() + HUNG, 100_000, Engine()
    while time.monotonic() < deadline:
        prefix = chain(16, name := name + 1)
        with suppress(kvc.BackendUnavailable):
            with engine.connect(**settings | {"backend": f"local,{tier}"}) as connector:
                connector.clear()  # so that `local` has room, and leaves nothing to be written at once
                engine.save(connector, prefix)
            with engine.connect(**settings | {"backend": tier}) as connector:
                if engine.load(connector, prefix).blocks == len(prefix.keys):
                    return
    yield f"no recovery: nothing is written behind to the {tier} tier after the last fault"


def leftovers(mounts, settings):
    """Yield what killed and paused processes left behind in files that nobody harmed."""
    dram, disk = mounts["dram"] / "store", mounts["disk"] / "store"
    Engine().connect(**settings | {"backend": "local", "timeout": HUNG}).close()  # any writer clears up after the dead
    for folder in (dram, disk):
        if (verdict := query(folder, "PRAGMA integrity_check")) != [("ok",)]:
            yield f"damaged index: {verdict}"
    for held in ("reservations", "leases", "runs WHERE leases OR holds"):
        if count := query(dram, f"SELECT count(*) FROM {held}")[0][0]:
            yield f"leak: {count} are left in {held}"
    if owners := files(dram, "owner-*"):
        yield f"leak: {len(owners)} lock files are left"
    try:
        check_arena(dram)
    except AssertionError:
        yield "leak: blocks and free space do not add up to the arena"
