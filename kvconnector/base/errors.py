"""The exceptions that kvconnector raises, and a check for integer arguments."""

import operator
from typing import Any


class ConfigError(ValueError):
    """A setting, a file or a model cannot be used. The message names the cause and the remedy."""


class BackendUnavailable(ConnectionError):
    """No configured backend could be opened and warmed up."""


def whole_number(name: str, value: Any, minimum: int = 0) -> int:
    """Return `value` as an int, or raise a `ValueError` that names the argument."""
    try:
        number = operator.index(value)
    except TypeError:
        raise ValueError(f"{name} must be an integer, not {value!r}") from None
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number if number > -1 << 128 else 'far less'}")
    return number
