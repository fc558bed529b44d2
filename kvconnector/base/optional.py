"""Checks for the packages that only some features need, and that installing kvconnector does not bring."""

import importlib

from kvconnector.base.errors import ConfigError


def require(feature: str, *packages: str) -> None:
    """Import `packages`, or raise a `ConfigError` that says which of them `feature` lacks and how to install them."""
    missing = []
    for package in packages:
        try:
            importlib.import_module(package)
        except ModuleNotFoundError as error:
            if error.name != package:  # it is installed but broken, and its own error says how
                raise
            missing.append(package)
    if missing:
        raise ConfigError(f"{feature} needs {' and '.join(missing)}: run pip install {' '.join(missing)}")
