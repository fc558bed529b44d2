"""Finds the value of each setting and where it came from, for `kvconnector doctor`, even if some are not valid."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import AliasChoices

from kvconnector.backend import Backend
from kvconnector.base import defaults
from kvconnector.base.errors import ConfigError
from kvconnector.settings import EnvSettings, Settings, read_env_file
from kvconnector.telemetry.logs import printable


@dataclass(frozen=True)
class Origin:
    """`source` is default, environment, env_file, or config_file for a file of a backend's own."""

    name: str
    value: str | int | float | bool | None
    source: str


class Origins:
    """The variables that this process was given, by their names in upper case."""

    def __init__(self) -> None:
        named = os.environ.get("KVC_ENV_FILE", "").strip()
        self.env_file = Path(os.path.expanduser(named)).absolute() if named else None
        in_file: Mapping[str, str | None] = {}
        with suppress(ConfigError):  # loading the settings reports it
            in_file = read_env_file(self.env_file) if self.env_file else {}
        self._given = {"environment": _set(os.environ), "env_file": _set(in_file)}

    def text(self, name: str) -> str | None:
        return next((given[name] for given in self._given.values() if name in given), None)

    def unknown(self) -> list[str]:
        """Return the KVC_* variables that are no setting."""
        names = {name for given in self._given.values() for name in given if name.startswith("KVC_")}
        return sorted(name for name in names if name[4:].lower() not in Settings.model_fields)

    def of(self, kind: type[EnvSettings], values: EnvSettings | None) -> Iterator[Origin]:
        """Describe each field by its value in `values` or, where they could not be read, by the text given."""
        for field, declared in kind.model_fields.items():
            names = _variables(kind, field)
            found = ((name, source) for source, given in self._given.items() for name in names if name in given)
            name, source = next(found, (names[0], "default"))
            value = default = None if declared.is_required() else declared.get_default(call_default_factory=True)
            if values is not None:
                value = getattr(values, field)
                if source == "default" and kind is not Settings and _plain(value) != _plain(default):
                    derived = field in Settings.model_fields or declared.default_factory
                    source = "default" if derived else "config_file"
                name, source = getattr(values, "_origins", {}).get(field, (name, source))  # if the backend knows
            elif source != "default":
                value = self.text(name)
            if value is None and name == "KVC_DRAM_DIR":
                value = defaults.default_dram_dir(getattr(values, "group", None))
            elif value is None and name == "KVC_DISK_DIR":
                value = defaults.default_disk_dir()
            yield Origin(name, "***" if value and kind._is_secret(name, field) else _plain(value), source)


def settings_classes(backend: type[Backend]) -> list[type[EnvSettings]]:
    """Return the settings that were declared in the backend's package."""
    package, found, waiting = backend.__module__.partition(".")[0], [], EnvSettings.__subclasses__()
    while waiting:
        waiting += (kind := waiting.pop(0)).__subclasses__()
        if kind is not Settings and kind.__module__.partition(".")[0] == package:
            found.append(kind)
    return found


def _set(variables: Mapping[str, str | None]) -> dict[str, str]:
    return {name.upper(): text.strip() for name, text in variables.items() if text and text.strip()}


def _variables(kind: type[EnvSettings], field: str) -> list[str]:
    alias = kind.model_fields[field].validation_alias
    names = alias.choices if isinstance(alias, AliasChoices) else [alias or kind.model_config["env_prefix"] + field]
    return [str(name).upper() for name in names]


def _plain(value: Any) -> str | int | float | bool | None:
    if value is None or isinstance(value, int | float):
        return value
    return printable(",".join(map(str, value)) if isinstance(value, list | tuple) else value)
