"""Checks for `kvconnector doctor` that an engine started here would work well, and names a remedy for each problem."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from kvconnector.backend import Inventory, encryption, registry
from kvconnector.base import defaults, mounts
from kvconnector.base.errors import BackendUnavailable, ConfigError
from kvconnector.base.private_folder import Audience
from kvconnector.diagnose import engines, gpus, plugin_lists, setting_origins
from kvconnector.diagnose.stores import Store, open_backend, open_inventories
from kvconnector.dispatch.guarded_backend import GuardedBackend
from kvconnector.memory import engine_lock, kernel
from kvconnector.settings import Settings, not_a_setting
from kvconnector.telemetry.logs import logger, printable

_SCRATCH_BYTES = 64 << 20


@dataclass
class Report:
    """What the checks found. The fields are those of the command's JSON."""

    version: str
    kernel: str
    backends: list[dict[str, Any]]
    engines: list[dict[str, Any]]
    settings: list[setting_origins.Origin] = field(default_factory=list)
    tiers: list[dict[str, Any]] = field(default_factory=list)
    round_trips: list[dict[str, Any]] = field(default_factory=list)
    gpus: list[dict[str, Any]] = field(default_factory=list)
    problems: list[dict[str, str]] = field(default_factory=list)

    def add(self, severity: str, message: object) -> None:
        if (problem := {"severity": severity, "message": printable(message)}) not in self.problems:
            self.problems.append(problem)

    @contextmanager
    def checking(self, remedy: str = "") -> Iterator[None]:
        """Record an error raised in this block, and go on. `remedy` is added to an `OSError`'s message."""
        try:
            yield
        except ConfigError as error:
            self.add("error", error)
        except OSError as error:
            self.add("error", f"{error}{remedy}")


def check_installation() -> tuple[Report, Settings | None, list[str]]:
    """Check the plugins and the settings. Returns the report, the settings if valid, and the backends worth trying."""
    installed = registry.installed_backends()
    backends = [{"name": entry.name, "version": entry.dist.version if entry.dist else None} for entry in installed]
    with _without_log():
        report = Report(metadata.version("kvconnector"), kernel.best().name, backends, list(engines.plugins()))
        if not kernel.best().guarded:
            report.add(
                "warning", "the C copy kernel is missing: install a C compiler and Python's headers, then reinstall"
            )
        for problem in plugin_lists.problems([engine["name"] for engine in report.engines if engine["version"]]):
            report.add(*problem)
        return report, *_read_settings(report)


def check_gpu(report: Report, settings: Settings) -> None:
    """Prove the copy paths on the first GPU, if there is one, as `connect` would."""
    with _without_log(), report.checking():
        if found := gpus.try_first(settings):
            report.gpus.append({"device": found.device, "name": found.name, "path": found.path})
            if found.problem:
                report.add("error" if found.path == "off" else "warning", found.problem)


def check_backend(report: Report, name: str, settings: Settings) -> None:
    """Check the room in each of a backend's tiers, and time a block's round trip to each."""
    folders = {
        "dram": (settings.dram_dir or defaults.default_dram_dir(settings.group), settings.dram_size),
        "disk": (settings.disk_dir or defaults.default_disk_dir(), settings.disk_size),
    }
    enabled = {tier: folder for tier, (folder, size) in folders.items() if size != 0}
    with report.checking(f"; to go on without it, take {name} out of KVC_BACKEND"), ExitStack() as stack:
        if name != "local":
            # A backend may keep its blocks in the `local` store, so that is replaced by a scratch one here too.
            writable = {tier: folder for tier, folder in enabled.items() if _is_writable(folder)}
            backend = stack.enter_context(_open_on_scratch(name, settings, writable))
            _round_trip(report, backend, name)
            for inventory in open_inventories(name, backend.backend_class, settings, backend.unguarded):
                _check_room(report, inventory)
            return
        stack.enter_context(_without_log())
        untried = dict(enabled)
        for inventory in (inventories := Store(name, settings, stack).inventories):
            tier = inventory.tier.partition("-")[0]  # root also sees the tiers of other users, such as dram-1000
            with report.checking():
                if _check_room(report, inventory) and tier in untried:
                    with (
                        report.checking(f"; check that file system, or set KVC_{tier.upper()}_DIR to another folder"),
                        _open_on_scratch(name, settings, {tier: untried.pop(tier)}) as backend,
                    ):
                        _round_trip(report, backend, tier)
        if [row["capacity_bytes"] for row in report.tiers[-len(inventories) :]] == [0] * len(inventories):
            report.add("error", "the local backend has no tier: give it a folder, or take it out of KVC_BACKEND")


@contextmanager
def _without_log() -> Iterator[None]:
    """Turn the log off, because the report says the same."""
    was, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was


def _read_settings(report: Report) -> tuple[Settings | None, list[str]]:
    """Return the core's settings if they are valid, and the chosen backends whose own are."""
    given, settings = setting_origins.Origins(), None
    with report.checking():
        settings = Settings.load()
    report.settings += given.of(Settings, settings)
    for name in given.unknown():
        report.add("warning", not_a_setting(name))
    if settings and settings.lock_file:
        with report.checking():
            _check_lock_file(settings.lock_file)
    if settings:
        with report.checking():
            _check_keys(report, settings)
    usable = []
    for name in (settings.backend if settings else given.text("KVC_BACKEND") or "local").lower().split(","):
        with report.checking():
            failures = []
            for kind in setting_origins.settings_classes(registry.backend_class(name.strip())):
                values = None
                try:
                    values = kind.read(settings or Settings.model_construct(env_file=given.env_file))
                except ConfigError as error:
                    failures.append(error)
                report.settings += (origin for origin in given.of(kind, values) if origin not in report.settings)
            if failures:
                raise failures[0]
            usable.append(name)
    return settings, usable


def _check_keys(report: Report, settings: Settings) -> None:
    if encryption.keys_of(settings) and (path := settings.encryption_key_file) and path.stat().st_mode & 0o004:
        report.add("warning", f"every user can read the keys in {str(path)!r}: run chmod o-r on it")


def _check_lock_file(path: Path) -> None:
    """Check that the lock file is usable. If it is missing, try a temporary file beside it instead of creating it."""
    if path.exists():
        engine_lock.check(path)
        return
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ConfigError(
            f"KVC_LOCK_FILE names {str(path)!r}, which cannot be made ({error.strerror}): set it to another path"
        ) from None


def _check_room(report: Report, inventory: Inventory) -> bool:
    """Add the tier's room and warnings to the report, and say whether an engine would use it."""
    health = None
    with suppress(NotImplementedError):
        health = inventory.health()
    if health:
        sizes = {"capacity_bytes": health.capacity_bytes, "bytes": health.used_bytes, "free_bytes": health.free_bytes}
        report.tiers.append({"tier": inventory.tier, "folder": inventory.folder and str(inventory.folder), **sizes})
        for warning in health.warnings:
            report.add("warning", warning)
    return not health or health.capacity_bytes != 0


def _is_writable(folder: Path) -> bool:
    return os.access(mounts.nearest_existing(folder), os.W_OK | os.X_OK)


@contextmanager
def _open_on_scratch(name: str, settings: Settings, folders: dict[str, Path]) -> Iterator[GuardedBackend]:
    """Open a backend with the given tiers of `local` in temporary folders on their own file systems, and no others."""
    with ExitStack() as stack:
        scratch: dict[str, Any] = {"dram_size": 0, "disk_size": 0}
        for tier, folder in folders.items():
            place = mounts.nearest_existing(Audience(settings.group).locate(folder, tier).parent)
            made = tempfile.TemporaryDirectory(prefix="kvconnector-doctor-", dir=place)
            scratch |= {f"{tier}_dir": Path(stack.enter_context(made)), f"{tier}_size": _SCRATCH_BYTES}
        yield stack.enter_context(open_backend(name, settings.model_copy(update=scratch)))


def _round_trip(report: Report, backend: GuardedBackend, tier: str) -> None:
    try:
        seconds = backend.round_trip()
    except Exception as error:  # the backend boundary
        raise BackendUnavailable(f"the {backend.name} backend opened, but then failed: {error}") from error
    if "load" not in seconds:
        report.add("warning", f"{tier} had no room for a block of 1 MiB: give it more, unless it is full and evicting")
        return
    times = {"save_seconds": seconds["save"], "load_seconds": seconds["load"]}
    report.round_trips.append({"tier": tier, **times, "removed": "remove" in seconds})
