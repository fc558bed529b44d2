"""Finds backends by entry point, importing only the chosen ones."""

from importlib.metadata import EntryPoint, entry_points

from kvconnector.backend.interface import Backend
from kvconnector.base.errors import ConfigError

GROUP = "kvconnector.backends"

# Other packages could use these names before kvconnector did, and an upgrade must not take their backends away.
_YIELDING = {"files", "redis", "s3", "valkey"}


def installed_backends() -> list[EntryPoint]:
    """Return the backends' entry points by name, without those of kvconnector's that another package replaces."""
    entries = sorted(entry_points(group=GROUP), key=lambda entry: entry.name)
    replaced = _YIELDING.intersection(entry.name.lower() for entry in entries if not is_built_in(entry))
    return [entry for entry in entries if not (entry.name in replaced and is_built_in(entry))]


def is_built_in(entry: EntryPoint) -> bool:
    """Say whether an entry point is one of kvconnector's own."""
    return entry.dist is not None and entry.dist.name == "kvconnector"


def backend_class(name: str) -> type[Backend]:
    """Import and return the backend whose lower-case name is `name`. Raises `ConfigError` if that is impossible."""
    installed = installed_backends()
    matches = {entry.value: entry for entry in installed if entry.name.lower() == name}
    if not matches:
        known = ", ".join(dict.fromkeys(entry.name for entry in installed)) or "none (is kvconnector itself installed?)"
        raise ConfigError(f"KVC_BACKEND names {name!r}, which is not installed; the installed backends are: {known}")
    if len(matches) > 1:
        raise ConfigError(f"KVC_BACKEND names {name!r}, which {' and '.join(matches)} both claim: uninstall one")
    (entry,) = matches.values()
    try:
        found = entry.load()
    except Exception as error:  # foreign code: a module may raise anything as it is imported
        raise ConfigError(f"KVC_BACKEND names {name!r}, which cannot be imported: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise ConfigError(f"KVC_BACKEND names {name!r}, but {entry.value} is not a kvconnector.backend.Backend")
    return found
