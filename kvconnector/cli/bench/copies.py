"""Times loads and saves through the public API, against a plain copy and against torch indexing and safetensors."""

import itertools
import time
from collections.abc import Iterator
from contextlib import ExitStack
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

import kvconnector as kvc
from kvconnector.backend import registry
from kvconnector.cli.bench import busy_thread
from kvconnector.cli.bench.rig import MODEL, Rig, prefix, require_complete, scratch
from kvconnector.cli.bench.timing import Contender, Figure, speed, time_interleaved


def measure(rig: Rig, rounds: int, threads: int) -> Iterator[Figure]:
    """Yield the speed of each way to load and save the cache of `rig`, relative to a plain copy.

    On `local` the store has room for exactly one prefix, so each save also pays for evicting the one before.
    """
    torch.set_num_threads(threads)
    on_gpu = rig.cache._device is not None
    with ExitStack() as stack:
        settings = stack.enter_context(scratch(dram_size=rig.stored_size, threads=threads))
        connector = stack.enter_context(kvc.connect(MODEL, rig.cache, **settings))
        stack.callback(connector.clear)
        backend, prefixes = connector.settings.backend, (prefix(number, rig.blocks) for number in itertools.count())
        current = next(prefixes)

        def renew() -> None:
            nonlocal current
            current = next(prefixes)
            if backend != "local":
                connector.clear()

        save, load = (f"{verb}, {backend}" for verb in ("save", "load"))
        contenders = {
            save: Contender(lambda: require_complete(connector.save(current, rig.ids)), renew),
            load: Contender(lambda: require_complete(connector.load(current, rig.ids))),
        }
        if on_gpu:
            limits = dict(zip((save, load), up_and_down := _pinned_copies(rig), strict=True))
            contenders |= up_and_down
            _wait_for_registration(connector, contenders[save], contenders[load])
        else:
            contenders |= _plain_ways(rig, Path(settings["dram_dir"]) / "peer.safetensors")
            limits = dict.fromkeys(contenders, "memmove")
            contenders["memmove"] = Contender(rig.memmove)
        raw = {}
        for entry in _raw_clients(backend) if not on_gpu else ():
            raw = stack.enter_context(entry.load()(list(map(tuple, rig.cache._regions.tolist())), rig.ids))
        seconds = time_interleaved(contenders | {name: Contender(run) for name, run in raw.items()}, rounds)
        beside = [
            figure
            for verb, name in (("save", save), ("load", load))
            if on_gpu
            for figure in busy_thread.measure(rig, verb, contenders[name], rounds)
        ]
        rig.check_round_trip(connector, current)
    for name, limit in [*limits.items(), *((load, name) for name in raw)]:
        yield speed(rig.name, name, seconds[name], limit, seconds[limit], rig.size)
    yield from beside


def _raw_clients(backend: str) -> list[EntryPoint]:
    """Return a backend's baselines. Those of a built-in backend do not fit another package's that has its name."""
    is_ours = any(entry.name == backend and registry.is_built_in(entry) for entry in registry.installed_backends())
    entries = entry_points(group="kvconnector.benchmarks", name=backend)
    return [entry for entry in entries if is_ours or not registry.is_built_in(entry)]


def _wait_for_registration(connector: kvc.Connector, save: Contender, load: Contender) -> None:
    """Fill the store, and let the GPU register as much of it as it will, as it has in an engine that is running."""
    save.run()
    before = None
    for _ in range(30):
        load.run()
        time.sleep(1.5)
        gauge = next(each for each in connector.metrics.collect() if each.name == "kvconnector_gpu_registered_bytes")
        if gauge.samples == before:
            return
        before = gauge.samples


def _plain_ways(rig: Rig, path: Path) -> dict[str, Contender]:
    """Return the torch and safetensors contenders. They verify nothing, and index 8-byte elements for speed."""
    index = torch.tensor(rig.ids)
    tensors = [tensor.view(torch.int64) for tensor in rig.tensors]
    kept = [torch.zeros_like(tensor) for tensor in tensors]

    def index_out() -> None:
        for tensor, copy in zip(tensors, kept, strict=True):
            torch.index_select(tensor, 0, index, out=copy)

    def index_in() -> None:
        for tensor, copy in zip(tensors, kept, strict=True):
            tensor.index_copy_(0, index, copy)

    def file_out() -> None:
        index_out()
        save_file({str(number): copy for number, copy in enumerate(kept)}, path)

    def file_in() -> None:
        with safe_open(path, "pt") as file:  # type: ignore[no-untyped-call, unused-ignore]
            for number, tensor in enumerate(tensors):
                tensor.index_copy_(0, index, file.get_tensor(str(number)))

    return {
        "save, torch indexing": Contender(index_out),
        "load, torch indexing": Contender(index_in),
        "save, safetensors on tmpfs": Contender(file_out, lambda: path.unlink(missing_ok=True)),
        "load, safetensors on tmpfs": Contender(file_in),
    }


def _pinned_copies(rig: Rig) -> dict[str, Contender]:
    host = torch.empty(rig.size, dtype=torch.uint8, pin_memory=True)
    device = torch.empty(rig.size, dtype=torch.uint8, device=rig.tensors[0].device)
    return {
        "one pinned copy from the GPU": Contender(lambda: host.copy_(device)),
        "one pinned copy to the GPU": Contender(lambda: device.copy_(host)),
    }
