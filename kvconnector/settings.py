"""Settings, from keyword arguments, the environment and the file named by KVC_ENV_FILE."""

import difflib
import functools
import grp
import io
import ipaddress
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from contextvars import ContextVar
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from dotenv.parser import parse_stream
from pydantic import (
    AliasChoices,
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticUseDefault
from pydantic_settings import BaseSettings, SettingsConfigDict

from kvconnector.base.engine_info import EngineInfo, has_mooncake, parse_engine
from kvconnector.base.errors import ConfigError
from kvconnector.base.text_files import read_text
from kvconnector.telemetry.logs import logger, printable

__all__ = ["EngineInfo", "EnvSettings", "Flag", "Seconds", "Settings", "Size", "parse_size", "read_config_file"]

_NUMBER = r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})\s*"
_SIZE = re.compile(_NUMBER + "(?:([kmgt])i?)?b?")
_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_ADDRESS = re.compile(r"(?:(?:\[(.*)\]|([^:]*)):)?([0-9]{1,5})")
_SECRET = re.compile(r"PASSWORD|PASSWD|SECRET|CREDENTIAL|(?:^|_)(?:PASS|PWD|AUTH|TOKEN|KEY|APIKEY)$")
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def parse_size(value: object) -> int:
    """Return the bytes in a `Size`, or raise a `ValueError` that says what is accepted."""
    match = _SIZE.fullmatch(str(value).strip().lower())
    size = Fraction(match[1]) * 1024 ** " kmgt".index(match[2] or " ") if match else None
    if match is None or size is None or (not match[2] and size.denominator != 1) or size >= 1 << 60:
        raise ValueError("use a number of bytes, or a size such as 512m, 4GB or 1.5 TiB")
    return int(size)


def _parse_quota(value: object) -> str:
    if match := re.fullmatch(_NUMBER + "%", str(value).strip()):
        if Fraction(match[1]) <= 100:
            return f"{match[1]}%"
    else:
        with suppress(ValueError):
            return str(parse_size(value))
    raise ValueError("use a size such as 512m or 4GB, or a percentage of each tier up to 100%")


def _parse_age(value: object) -> float:
    match = re.fullmatch(_NUMBER + "([smhd]?)", str(value).strip().lower())
    if not (match and 0.001 <= (seconds := float(match[1]) * _UNIT_SECONDS[match[2]]) <= 36500 * 86400):
        raise ValueError("use a time such as 90s, 30m, 12h or 7d, of more than 0 and at most 36500d")
    return seconds


def _parse_flag(value: object) -> bool:
    text = str(value).strip().lower()
    if re.fullmatch(r"[+-]?[0-9]{1,20}", text):
        return int(text) != 0
    if text not in _FLAGS:
        raise ValueError("use true, yes, on or 1, or false, no, off or 0")
    return _FLAGS[text]


def _parse_tiers(value: object) -> str:
    listed = value if isinstance(value, list | tuple) else str(value).split(",")
    names = [str(name).strip().lower() for name in listed]
    if not names or not all(names) or len(set(names)) < len(names):
        raise ValueError("use a backend's name, or several different ones from fast to slow, such as local,mooncake")
    return ",".join(names)


def _parse_path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise ValueError("use a path")
    if (path := Path(os.path.expanduser(value))).parts[:1] == ("~",):
        raise ValueError("this user has no home, so use a path without ~")
    return path.absolute()


def _parse_group(value: object) -> int:
    name, own = str(value), {os.getegid(), *os.getgroups()}
    with suppress(KeyError, ValueError):
        group = int(name) if name.isdecimal() else grp.getgrnam(name).gr_gid
        if group in own or (os.geteuid() == 0 and group < (1 << 32) - 1):
            return group
    raise ValueError(f"use the name or the id of one of this user's groups: {', '.join(map(str, sorted(own)))}")


def _parse_address(value: object) -> str:
    # A host's name is refused, since resolving it could hold up `connect`.
    with suppress(ValueError):
        if (match := _ADDRESS.fullmatch(str(value).strip().lower())) and 0 < int(match[3]) < 1 << 16:
            host = ipaddress.ip_address((match[1] or match[2] or "localhost").replace("localhost", "127.0.0.1"))
            return f"[{host}]:{int(match[3])}" if host.version == 6 else f"{host}:{int(match[3])}"
    raise ValueError("use a port such as 9464, or an IP address and a port such as 0.0.0.0:9464 or [::1]:9464")


_Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_Path = Annotated[Path, BeforeValidator(_parse_path)]
_Quota = Annotated[str, BeforeValidator(_parse_quota)]

Size = Annotated[int, BeforeValidator(parse_size)]
"""Bytes, typed as `4096`, `512m`, `4GB` or `1.5 TiB`. Every unit is a power of 1024."""

Flag = Annotated[bool, BeforeValidator(_parse_flag)]
"""A switch, typed as true, yes, on or a non-zero integer, or as false, no, off or 0."""

Seconds = Annotated[float, Field(gt=0, le=86400, allow_inf_nan=False)]
"""A time limit of up to a day."""


def read_config_file(path: Path, variable: str) -> str:
    """Return the text of the configuration file that `variable` names: at most 1 MiB of UTF-8, BOM or not."""
    try:
        return read_text(path, most_mib=1)
    except ValueError as error:
        raise ConfigError(f"{variable} names {str(path)!r}, which {error}") from None


def read_env_file(path: Path) -> dict[str, str]:
    """Return the file's values as they are written. pydantic-settings would expand `${NAME}`, and skip a bad line."""
    bindings = list(parse_stream(io.StringIO(read_config_file(path, "KVC_ENV_FILE"))))
    for binding in bindings:
        if binding.error or (binding.key and binding.value is None):
            text = binding.original.string
            line = binding.original.line + text[: len(text) - len(text.lstrip())].count("\n")
            raise ConfigError(f"KVC_ENV_FILE names {str(path)!r}, whose line {line} is not NAME=value")
    return {binding.key: binding.value or "" for binding in bindings if binding.key}


_S = TypeVar("_S", bound="EnvSettings")
_in_env_file: ContextVar[dict[str, str] | None] = ContextVar("in_env_file", default=None)


class EnvSettings(BaseSettings):
    """The base of a plugin's settings: set `env_prefix` in `model_config`, declare fields, and call `load`."""

    model_config = SettingsConfigDict(frozen=True, extra="ignore", env_ignore_empty=True, enable_decoding=False)

    @field_validator("*", mode="before")
    @classmethod
    def _blank_means_unset(cls, value: object, info: ValidationInfo) -> object:
        blank = isinstance(value, str) and not (value := value.strip())
        # Defaults are validated too, and a default cannot ask for the default.
        if blank and cls.model_fields[str(info.field_name)].default != "":
            raise PydanticUseDefault
        return value

    @classmethod
    def settings_customise_sources(cls, settings_cls: type[BaseSettings], *sources: Any, **named: Any) -> Any:
        """Let a blank variable fall through to the file, as an empty one does, and give the file's values as read."""
        environment, file = named["env_settings"], named["dotenv_settings"]
        in_file = _in_env_file.get() or {}
        file.env_vars |= {name if file.case_sensitive else name.lower(): text for name, text in in_file.items() if text}
        environment.env_vars = {name: text for name, text in environment.env_vars.items() if text and text.strip()}
        return named["init_settings"], environment, file

    @classmethod
    def load(cls: type[_S], env_file: str | os.PathLike[str] | None = None, **overrides: Any) -> _S:
        """Read the settings. `overrides` beat the environment, which beats `env_file` (by default KVC_ENV_FILE).

        A bad value raises a `ConfigError` that names the variable, the value and what is accepted.
        """
        for name in overrides.keys() - cls.model_fields.keys():
            raise ConfigError(f"{name!r} is not a setting{_suggestion(name, cls.model_fields)}")
        named = env_file or os.environ.get("KVC_ENV_FILE", "").strip()
        path = Path(os.path.expanduser(named)).absolute() if named else None
        in_file = read_env_file(path) if path else {}
        cls._check_names([*os.environ, *in_file])
        given = {cls._argument(name): value for name, value in overrides.items() if value not in (None, "")}
        if "env_file" in cls.model_fields:
            given["env_file"] = path
        given["_env_file"], token = None, _in_env_file.set(in_file)
        try:
            return cls(**given)
        except ValidationError as error:
            raise ConfigError("; ".join(cls._describe(problem) for problem in error.errors())) from None
        finally:
            _in_env_file.reset(token)

    @classmethod
    def read(cls: type[_S], core: "Settings") -> _S:
        """Return a backend's settings as `kvconnector doctor` shows them. Override it to add another source."""
        return cls.load(core.env_file)

    @classmethod
    def _is_secret(cls, variable: str, field: str) -> bool:
        declared = cls.model_fields.get(field)
        return bool(_SECRET.search(variable) or (declared and "Secret" in str(declared.annotation)))

    @classmethod
    def _check_names(cls, names: Iterable[str]) -> None:
        """Look over the variables that are set. A prefix shared with other programs needs no check."""

    @classmethod
    def _argument(cls, field: str) -> str:
        alias = cls.model_fields[field].validation_alias
        return str(alias.choices[0] if isinstance(alias, AliasChoices) else alias or field)

    @classmethod
    def _describe(cls, problem: Any) -> str:
        accepted = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            return printable(accepted)
        name = str(problem["loc"][0])
        prefixed = name in cls.model_fields and cls.model_fields[name].validation_alias is None
        variable = (cls.model_config.get("env_prefix", "") + name if prefixed else name).upper()
        if problem["type"] == "missing":
            return f"{variable} must be set"
        value = "***" if cls._is_secret(variable, name) else repr(problem["input"])
        return printable(f"{variable}={value} is not valid: {accepted[:1].lower()}{accepted[1:]}")


def _default_threads() -> int:
    return max(1, min(8, len(os.sched_getaffinity(0)) // 2))


class Settings(EnvSettings):
    """The core's settings. Each field is the variable KVC_<FIELD>, and a keyword argument of `connect`."""

    model_config = SettingsConfigDict(env_prefix="KVC_")

    backend: Annotated[str, BeforeValidator(_parse_tiers)] = "local"
    namespace: str = "default"
    dram_size: Size | None = None
    dram_dir: _Path | None = None
    disk_size: Size | None = None
    disk_dir: _Path | None = None
    files_dir: _Path | None = None
    files_size: Size | None = None
    s3_url: str | None = None
    group: Annotated[int, BeforeValidator(_parse_group)] | None = None
    allow_shrink: Flag | None = None
    max_age: Annotated[float, BeforeValidator(_parse_age)] | None = None
    quota: _Quota | None = None
    salt_quota: _Quota | None = None
    encryption_key_file: _Path | None = None
    eviction: Annotated[Literal["default", "lru"], _Lower] = "default"
    timeout: Seconds = 10.0
    prefetch_timeout: Seconds = 60.0
    threads: int = Field(default_factory=_default_threads, ge=1, le=256)
    gpu_path: Annotated[Literal["direct", "ring", "torch"], _Lower] = "direct"
    gpu_registered_size: Size = 32 << 30
    role: Annotated[Literal["prefill", "decode", "mixed"], _Lower] = "mixed"
    dp_id: int = Field(default=0, ge=0)
    rank: int | None = Field(default=None, ge=0)
    cache_output: Flag = True
    decline_slow_hits: Flag = True
    shared_tp_size: int | None = Field(default=None, ge=1, le=1024)
    lock_file: _Path | None = None
    fingerprint: Annotated[Literal["auto", "sampled", "full"], _Lower] = "auto"
    audit: float = Field(default=0.0, ge=0, le=1, allow_inf_nan=False)
    weights_version: str | None = None
    metrics_address: Annotated[str, BeforeValidator(_parse_address)] | None = None
    trace_file: _Path | None = None
    env_file: _Path | None = None
    engine: Annotated[EngineInfo, BeforeValidator(parse_engine)] | None = None

    @model_validator(mode="after")
    def _follow_the_engine_to_mooncake(self) -> "Settings":
        is_open = "backend" not in self.model_fields_set
        if is_open and self.engine and has_mooncake(self.engine, _in_env_file.get() or {}):
            object.__setattr__(self, "backend", "local,mooncake")
        return self

    @classmethod
    def _check_names(cls, names: Iterable[str]) -> None:
        for name in map(str.upper, names):
            if name.startswith("KVC_") and name[4:].lower() not in cls.model_fields:
                _warn_unknown(name)


def not_a_setting(name: str) -> str:
    hint = _suggestion(name[4:], map(str.upper, Settings.model_fields), prefix="KVC_")
    return f"{printable(name)} is not a setting and is ignored{hint}"


@functools.cache
def _warn_unknown(name: str) -> None:
    logger.warning("%s", not_a_setting(name))


def _suggestion(name: str, known: Iterable[str], prefix: str = "") -> str:
    return "".join(f"; the nearest is {prefix}{near}" for near in difflib.get_close_matches(name, list(known), 1, 0))
