"""Gathers Mooncake's settings from the variables, the file and the engine's extra config, in order of precedence.

Where the engine's own connector would start with them, what it would read comes first, what it would pass over is left
out, and names that it does not know fill the gaps. Otherwise the order is extra config, variables, file.
"""

import io
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dotenv import dotenv_values

from kvconnector import ConfigError
from kvconnector.backend import printable
from kvconnector.settings import read_config_file
from kvconnector_mooncake import names


@dataclass(frozen=True)
class Given:
    """One key or variable. `source` is as `kvconnector doctor` shows it, and `where` is for messages about a key."""

    name: str
    value: object
    source: str
    where: str = ""

    @property
    def is_blank(self) -> bool:
        return self.value is None or not str(self.value).strip()

    def parse(self, setting: names.Setting) -> Any:
        try:
            return setting.parse(self.value)
        except ValueError as error:
            subject = f"{self.where}, whose {self.name}" if self.where else self.name
            raise ConfigError(printable(f"{subject}={self.value!r} is not valid: {error}")) from None


_Layer = dict[str, Given]


class Sources:
    """Everything that was given to one process. `engine` is the name of its engine, if that is known."""

    def __init__(self, env_file: Path | None, engine: str | None, extra_config: Mapping[str, Any]) -> None:
        self._engine, self.rules = engine, names.ENGINES.get(engine or "")
        self.variables = _read_variables(env_file)
        self.extra = _layer(extra_config, "extra_config", "the engine has an extra config")
        self.file_variable = self._choose_file()
        self.file = _read_file(self.variables[self.file_variable]) if self.file_variable else {}
        self.engines_own = self._read_as_engine()
        """What the engine's own connector would read, best first. It is empty if that would not start."""

    def candidates(self, setting: names.Setting) -> list[Given]:
        """Return what may give `setting` its value, best first."""
        if setting.only_in not in (None, self._engine):
            return []
        aliases = {
            *setting.keys,
            *setting.variables,
            *(names.HOST_VARIABLES if "local_hostname" in setting.keys else ()),
        }
        own = [given for given in self.engines_own if given.name in aliases]
        return own + [given for given in self.all_for(setting) if given not in own and not self._is_passed_over(given)]

    def all_for(self, setting: names.Setting) -> list[Given]:
        """Return each key and variable of `setting` that has a value, whether it counts or not."""
        found = (
            _pick(self.extra, setting.keys) + _pick(self.variables, setting.variables) + _pick(self.file, setting.keys)
        )
        return [given for given in found if not given.is_blank]

    def _is_passed_over(self, given: Given) -> bool:
        if not (self.rules and self.engines_own):
            return False
        if given.source == "extra_config":
            return given.name in self.rules.keys
        return given.name in self.rules.variables

    def _choose_file(self) -> str | None:
        order = [names.FILE_VARIABLE, names.SGLANG_FILE_VARIABLE]
        if self._engine == "sglang":
            order = [] if _has(self.extra, "master_server_address") else order[::-1]
        return next((name for name in order if name in self.variables), None)

    def _read_as_engine(self) -> list[Given]:
        if not (rules := self.rules):
            return []
        has_file = self.file_variable == rules.file_variable
        if self._engine == "sglang" and _has(self.extra, rules.master_key):
            keys = _pick(self.extra, rules.keys)
        elif _has(self.extra, "client_server_address"):
            return []  # SGLang would read nothing else, but a master must come from somewhere
        elif has_file and _has(self.file, rules.master_key):
            keys = _pick(self.file, rules.keys)
        else:
            masters = set(names.SETTINGS["master"].variables) & set(rules.variables) & self.variables.keys()
            return _pick(self.variables, rules.variables) if masters and not has_file else []
        if self._engine == "vllm":
            return _pick(self.extra, ["preferred_segment"]) + _pick(self.variables, rules.variables) + keys
        if self._engine == "sglang":
            hosts = _pick(self.variables, ["MOONCAKE_LOCAL_HOSTNAME", "LOCAL_HOSTNAME"])
            return hosts + keys + _pick(self.variables, ["MOONCAKE_PROTOCOL"])
        return keys


def _pick(layer: _Layer, wanted: Iterable[str]) -> list[Given]:
    return [layer[name] for name in wanted if name in layer]


def _has(layer: _Layer, name: str) -> bool:
    return name in layer and not layer[name].is_blank


def _layer(content: Mapping[str, Any], source: str, where: str) -> _Layer:
    return {key: Given(key, value, source, where) for key, value in content.items() if value is not None}


def _read_variables(env_file: Path | None) -> _Layer:
    text = read_config_file(env_file, "KVC_ENV_FILE") if env_file else ""
    in_file = dotenv_values(stream=io.StringIO(text), interpolate=False)
    return {
        name.upper(): Given(name.upper(), value.strip(), source)
        for source, variables in (("env_file", in_file.items()), ("environment", os.environ.copy().items()))
        for name, value in variables
        if value and value.strip()
    }


def _read_file(variable: Given) -> _Layer:
    path = Path(os.path.expanduser(str(variable.value)))
    where, text = f"{variable.name} names {str(path)!r}", read_config_file(path, variable.name)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{where}, which is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f'{where}, which must hold a JSON object such as {{"master_server_address": "host:50051"}}')
    return _layer(content, "config_file", where)
