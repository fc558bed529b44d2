"""Loads the engine plugins' key schemes, and asks them about stored scopes.

A key scheme is foreign code. If one fails, the command goes on without its answer.
"""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib import metadata, util
from typing import Any, TypeVar

from kvconnector.base.errors import ConfigError
from kvconnector.engine import KeyRule, KeyScheme, RequestOptions
from kvconnector.keys.scope import Scope
from kvconnector.telemetry.logs import logger, printable

GROUP = "kvconnector.engines"
_T = TypeVar("_T")


def plugins() -> Iterator[dict[str, Any]]:
    """Yield each engine plugin's `name`, and its engine's `version`, which is None if the engine is not installed."""
    for name, scheme in _schemes().items():
        yield {"name": name, "version": _version(name, scheme.distributions)}


def engine_of(scope: Scope) -> str | None:
    """Return the name of the plugin that stored the blocks of `scope`, or None if no installed plugin did."""
    for name, scheme in _schemes().items():
        with suppress(ConfigError, NotImplementedError):
            if _call(scheme.wrote, scope):
                return name
    return None


def rules(scope: Scope, request: RequestOptions) -> Sequence[KeyRule]:
    """Return one or more ways in which the keys of `request` may have been made in `scope`.

    Raises `NotImplementedError` with the reason if there is none, and `ConfigError` if `request` is at fault. The same
    holds for each rule's `prefix`.
    """
    if not (found := _call(lambda: list(_scheme_of(scope).rules(scope, request)))):
        raise NotImplementedError("the engine's plugin does not say how it makes keys")
    return [KeyRule(functools.partial(_call, rule.prefix), rule.lookahead, rule.window) for rule in found]


def checkpoint_config(scope: Scope) -> str | None:
    """Return what the model's configuration files held when `scope` was stored, or None if it does not record that."""
    if "version:" in scope.model.weights:  # KVC_WEIGHTS_VERSION stood in for the files
        return None
    with suppress(NotImplementedError, RecursionError, ValueError):
        text = _call(_scheme_of(scope).checkpoint_config, scope)
        files = json.loads(text) if isinstance(text, str) else None
        if isinstance(files, dict) and files.keys() & {"config.json", "params.json"}:
            return text
    return None


def notes(scope: Scope, request: RequestOptions) -> list[str]:
    """Return the sentences that the plugin adds to an answer about `request` in `scope`."""
    try:
        return _call(lambda: list(map(str, _scheme_of(scope).notes(scope, request))))
    except (ConfigError, NotImplementedError):
        return []


def _scheme_of(scope: Scope) -> KeyScheme:
    name = engine_of(scope)
    return KeyScheme() if name is None else _schemes()[name]


@functools.cache
def _schemes() -> dict[str, KeyScheme]:
    schemes = {}
    for entry in metadata.entry_points(group=GROUP):
        try:
            schemes[entry.name] = _load(entry)
        except ConfigError as error:
            logger.warning("the key scheme of the engine plugin %r cannot be loaded: %s", entry.name, error)
    return schemes


def _load(entry: metadata.EntryPoint) -> KeyScheme:
    try:
        scheme = entry.load()()
    except Exception as error:  # foreign code: a module may raise anything as it is imported
        raise ConfigError(printable(error)) from error
    if not isinstance(scheme, KeyScheme):
        raise ConfigError(f"{entry.value} is not a kvconnector.engine.KeyScheme")
    return scheme


def _call(function: Callable[..., _T], *arguments: Any) -> _T:
    """Call a plugin's code, and turn an error that the contract does not name into `NotImplementedError`."""
    try:
        return function(*arguments)
    except (ConfigError, NotImplementedError):
        raise
    except Exception as error:  # foreign code
        raise NotImplementedError(f"the engine's plugin failed ({type(error).__name__}: {printable(error)})") from error


def _version(module: str, distributions: Sequence[str]) -> str | None:
    for name in distributions:
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    # An engine may run from a source tree, which has no metadata.
    return "unknown" if module.isidentifier() and util.find_spec(module) else None
