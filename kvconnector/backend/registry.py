"""Finds backends by entry point, importing only the chosen ones."""

from importlib.metadata import entry_points

from kvconnector.backend import Backend
from kvconnector.base.errors import ConfigError

GROUP = "kvconnector.backends"


def backend_class(name: str) -> type[Backend]:
    """Import and return the backend whose lower-case name is `name`. Raises `ConfigError` if that is impossible."""
    installed = entry_points(group=GROUP)
    matches = {entry.value: entry for entry in installed if entry.name.lower() == name}
    if not matches:
        known = ", ".join(sorted(installed.names)) or "none (is kvconnector itself installed?)"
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
