"""Times the `local` backend's disk tier, and how its index scales with long prompts and many blocks."""

import importlib.util
import os
import random
import secrets
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

import kvconnector as kvc
from kvconnector.base.pages import map_private
from kvconnector.cli.bench.rig import MODEL, InvalidMeasurement, Rig, prefix, require_complete, scratch
from kvconnector.cli.bench.shapes import BLOCK_SIZE
from kvconnector.cli.bench.timing import Contender, Figure, cost, speed, time_interleaved

_READ_BYTES = 32 << 20
_LONG_PROMPT = 128 << 10
_CHAIN = 500
_FEW, _MANY = 10_000, 1_000_000


def disk(rig: Rig, rounds: int, threads: int) -> Iterator[Figure]:
    """Yield the speed of a load from the disk with a cold page cache, relative to a direct sequential read."""
    with (
        scratch(backend="local", dram_size=0, disk_size=16 * rig.size, threads=threads) as settings,
        kvc.connect(MODEL, rig.cache, **settings) as connector,
    ):
        stored = prefix(0, rig.blocks)
        require_complete(connector.save(stored, rig.ids))
        segments = _segments(settings)
        buffer = map_private(_READ_BYTES)  # the baseline reads into the same kind of memory as the load

        drop_page_cache = partial(_drop_page_cache, segments)

        def read_directly() -> None:
            for path in segments:
                with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
                    while file.readinto(buffer):
                        pass

        load = Contender(lambda: require_complete(connector.load(stored, rig.ids)), drop_page_cache)
        seconds = time_interleaved({"direct": Contender(read_directly, drop_page_cache), "load": load}, rounds)
        rig.check_round_trip(connector, stored)
    name, limit = "load from disk, page cache dropped", "a direct sequential read"
    yield speed(rig.name, name, seconds["load"], limit, seconds["direct"], rig.size)


def encrypted_disk(rig: Rig, rounds: int, threads: int) -> Iterator[Figure]:
    """Yield the speed of a load from an encrypted disk tier, relative to a plain one. Nothing without cryptography."""
    if not importlib.util.find_spec("cryptography"):
        return
    stored, contenders = prefix(0, rig.blocks), {}
    with ExitStack() as stack:
        key_file = stack.enter_context(tempfile.NamedTemporaryFile("w"))
        print(secrets.token_hex(32), file=key_file, flush=True)
        for name, keys in (("plain", " "), ("encrypted", key_file.name)):
            sizes = {"dram_size": 0, "disk_size": 16 * rig.size}
            settings = stack.enter_context(scratch(backend="local", threads=threads, encryption_key_file=keys, **sizes))
            connector = stack.enter_context(kvc.connect(MODEL, rig.cache, **settings))
            require_complete(connector.save(stored, rig.ids))
            load = partial(lambda each: require_complete(each.load(stored, rig.ids)), connector)
            contenders[name] = Contender(load, partial(_drop_page_cache, _segments(settings)))
        seconds = time_interleaved(contenders, rounds)
        rig.check_round_trip(connector, stored)
    name = "encrypted load from disk, page cache dropped"
    yield speed(rig.name, name, seconds["encrypted"], "an unencrypted one", seconds["plain"], rig.size)


def long_lookup(rig: Rig, rounds: int, threads: int) -> Iterator[Figure]:
    """Yield the time to derive the keys of a long prompt and look them up, relative to the time to load it.

    To save memory, the lookup is of small blocks, and the load's time is scaled up from a shorter load of real ones.
    """
    blocks, tokens = _LONG_PROMPT // BLOCK_SIZE, list(range(_LONG_PROMPT))
    with (
        scratch(backend="local", dram_size=rig.stored_size + (64 << 20), threads=threads) as settings,
        kvc.connect(MODEL, rig.cache, **settings) as real,
        kvc.connect(MODEL, _small_cache(blocks), **settings) as small,
    ):
        stored = prefix(0, rig.blocks)
        require_complete(real.save(stored, rig.ids))
        require_complete(small.save(kvc.Prefix.from_tokens(tokens, BLOCK_SIZE), range(blocks)))

        def look_up() -> None:
            if small.lookup(kvc.Prefix.from_tokens(tokens, BLOCK_SIZE)) != blocks:
                raise InvalidMeasurement("a lookup missed blocks that were stored")

        load = Contender(lambda: require_complete(real.load(stored, rig.ids)))
        seconds = time_interleaved({"lookup": Contender(look_up), "load": load}, rounds)
    loads = [took * blocks / rig.blocks for took in seconds["load"]]
    yield cost(rig.name, "keys and lookup for 128k tokens", seconds["lookup"], "loading them", loads)


def large_index(rounds: int, threads: int) -> Iterator[Figure]:
    """Yield the time of a lookup and load among a million stored blocks, relative to that among 10,000.

    With blocks of 4 KiB the million fit in 4 GiB, and the copy is too short to hide the index's cost.
    """
    cache, chooser = _small_cache(_CHAIN), random.Random(0)
    with ExitStack() as stack:

        def filled(blocks: int) -> Contender:
            settings = stack.enter_context(scratch(backend="local", dram_size=blocks * 4096, threads=threads))
            connector = stack.enter_context(kvc.connect(MODEL, cache, **settings))
            for number in range(blocks // _CHAIN):
                require_complete(connector.save(prefix(number, _CHAIN), range(_CHAIN)))
            chosen: list[kvc.Prefix] = []

            def choose() -> None:
                chosen[:] = [prefix(chooser.randrange(blocks // _CHAIN), _CHAIN) for _ in range(10)]
                time.sleep(0.3)  # lets the other store's background thread finish recording its accesses

            def look_up_and_load() -> None:
                for chain in chosen:
                    connector.lookup(chain)
                    require_complete(connector.load(chain, range(_CHAIN)))

            return Contender(look_up_and_load, choose)

        seconds = time_interleaved({"few": filled(_FEW), "many": filled(_MANY)}, rounds)
    name = f"lookup and load, {_MANY:,} blocks stored"
    yield cost("4 KiB blocks", name, seconds["many"], f"that with {_FEW:,}", seconds["few"])


def _segments(settings: dict[str, Any]) -> list[Path]:
    return sorted(Path(settings["disk_dir"]).rglob("segment-*"))


def _drop_page_cache(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _small_cache(blocks: int) -> kvc.PagedCache:
    return kvc.PagedCache.from_tensors([torch.randint(256, (blocks, 4096), dtype=torch.uint8)], BLOCK_SIZE)
