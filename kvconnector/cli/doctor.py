"""`kvconnector doctor`: whether an engine started here would work well, and what to do if not."""

import dataclasses
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from kvconnector.backend import registry
from kvconnector.base import defaults
from kvconnector.base.errors import BackendUnavailable, ConfigError
from kvconnector.cli import terminal
from kvconnector.diagnose import engines, setting_origins, stores
from kvconnector.local import inventory
from kvconnector.local.folder import Folder
from kvconnector.local.health import Room
from kvconnector.memory import engine_lock, kernel
from kvconnector.settings import Settings, not_a_setting
from kvconnector.telemetry.logs import logger, printable

_SCRATCH_BYTES = 64 << 20


@dataclass
class _Report:
    """The fields are those of the JSON."""

    version: str
    kernel: str
    backends: list[dict[str, Any]]
    engines: list[dict[str, Any]]
    settings: list[setting_origins.Origin] = field(default_factory=list)
    tiers: list[dict[str, Any]] = field(default_factory=list)
    round_trips: list[dict[str, Any]] = field(default_factory=list)
    problems: list[dict[str, str]] = field(default_factory=list)

    def add(self, severity: str, message: object) -> None:
        if (problem := {"severity": severity, "message": printable(message)}) not in self.problems:
            self.problems.append(problem)

    @contextmanager
    def checking(self, remedy: str = "") -> Iterator[None]:
        """Note a failed check and go on to the next. A `ConfigError` brings its own remedy."""
        try:
            yield
        except ConfigError as error:
            self.add("error", error)
        except OSError as error:
            self.add("error", f"{error}{remedy}")


def doctor(as_json: terminal.AsJson = False) -> None:
    """Check the settings, the plugins, the room in each tier and a round trip to each backend."""
    installed = sorted(metadata.entry_points(group=registry.GROUP), key=lambda entry: entry.name)
    backends = [{"name": entry.name, "version": entry.dist.version if entry.dist else None} for entry in installed]
    with _without_log():
        report = _Report(metadata.version("kvconnector"), kernel.best().name, backends, list(engines.plugins()))
        if not kernel.best().guarded:
            report.add(
                "warning", "the C copy kernel is missing: install a C compiler and Python's headers, then reinstall"
            )
        settings, usable = _read_settings(report)
    if settings:
        for name in usable:
            with terminal.progress(f"Trying the {name} backend"):
                if name == "local":
                    with _without_log():
                        _try_local(report, settings)
                else:
                    _try_remote(report, name, settings)
    if as_json:
        terminal.print_json(dataclasses.asdict(report))
    else:
        _show(report, tried=settings is not None)
    if errors := [problem["message"] for problem in report.problems if problem["severity"] == "error"]:
        raise OSError(errors[0] + (f" (and {len(errors) - 1} more)" if errors[1:] else ""))


@contextmanager
def _without_log() -> Iterator[None]:
    """What would be logged here is in the report."""
    was, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was


def _read_settings(report: _Report) -> tuple[Settings | None, list[str]]:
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


def _check_lock_file(path: Path) -> None:
    """`connect` would make a missing file, which here has to be a stand-in beside it."""
    if path.exists():
        engine_lock.check(path)
        return
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ConfigError(
            f"KVC_LOCK_FILE names {str(path)!r}, which cannot be made ({error.strerror}): set it to another path"
        ) from None


def _try_local(report: _Report, settings: Settings) -> None:
    if not (folders := inventory.folders(settings)):
        report.add(
            "error", "KVC_DRAM_SIZE and KVC_DISK_SIZE are both 0, which leaves the local backend no tier: raise one"
        )
    for folder in folders:
        with report.checking():
            room = Room.of(folder, settings.dram_size if folder.tier == "dram" else settings.disk_size)
            sizes = {"capacity_bytes": room.capacity, "bytes": room.used, "free_bytes": room.free}
            report.tiers.append({"tier": folder.tier, "folder": str(folder.root), **sizes})
            for warning in room.warnings():
                report.add("warning", warning)
            with report.checking(f"; check that file system, or set {folder.variable} to another folder"):
                _round_trip(report, "local", folder.tier, settings, [folder])


def _try_remote(report: _Report, name: str, settings: Settings) -> None:
    with report.checking(f"; to go on without it, take {name} out of KVC_BACKEND"):
        _round_trip(report, name, name, settings, inventory.folders(settings))


def _round_trip(report: _Report, backend: str, tier: str, settings: Settings, folders: list[Folder]) -> None:
    """Time a block's way there and back. In `folders`, which any backend might use, it meets a scratch store."""
    with ExitStack() as stack:
        scratch: dict[str, Any] = {"dram_size": 0, "disk_size": 0}
        for folder in folders:
            with suppress(*(() if backend == "local" else (OSError,))):
                made = tempfile.TemporaryDirectory(
                    prefix="kvconnector-doctor-", dir=defaults.nearest_existing(folder.root)
                )
                scratch |= {
                    f"{folder.tier}_dir": Path(stack.enter_context(made)),
                    f"{folder.tier}_size": _SCRATCH_BYTES,
                }
        opened = stack.enter_context(stores.opened(backend, settings.model_copy(update=scratch)))
        try:
            seconds = opened.round_trip()
        except Exception as error:  # the backend boundary
            raise BackendUnavailable(f"the {backend} backend opened, but then failed: {error}") from error
    if "load" not in seconds:
        report.add("warning", f"{tier} had no room for a block of 1 MiB: give it more, unless it is full and evicting")
        return
    times = {"save_seconds": seconds["save"], "load_seconds": seconds["load"]}
    report.round_trips.append({"tier": tier, **times, "removed": "remove" in seconds})


def _show(report: _Report, tried: bool) -> None:
    def listed(plugins: list[dict[str, Any]]) -> str:
        return ", ".join(f"{each['name']} {each['version'] or '(not installed)'}" for each in plugins) or "none"

    terminal.say(f"kvconnector {report.version}, copy kernel {report.kernel}")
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
                    *("no limit" if row[at] is None else terminal.size(row[at]) for at in fields),
                    row["folder"],
                ]
                for row in report.tiers
            ),
        )
    if report.round_trips:
        terminal.table(["Round trip of 1 MiB", "Save", "Load", "Afterwards"], map(_trip_row, report.round_trips))
    for problem in report.problems:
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
        value = terminal.size(value)
    return [origin.name, "unset" if value is None else str(value), origin.source.replace("_", " ")]


def _trip_row(trip: dict[str, Any]) -> list[str]:
    times = (f"{1000 * trip[at]:.1f} ms" for at in ("save_seconds", "load_seconds"))
    return [trip["tier"], *times, "removed" if trip["removed"] else "warm-up's one fixed block stays"]
