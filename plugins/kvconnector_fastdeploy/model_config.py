"""Reads a model's config.json as FastDeploy does."""

import json
from pathlib import Path
from typing import Any

import kvconnector as kvc

_MEDIA_WORDS = frozenset({"audio", "im", "image", "img", "mm", "speech", "video", "vision", "visual"})
_MEDIA_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def text_config(folder: Path) -> dict[str, Any]:
    """Return the language model's settings from `folder`. Top-level ones override those under `text_config`."""
    config = _read(folder)
    nested = config.get("text_config")
    return nested | config if isinstance(nested, dict) else config


def media_sign(folder: Path) -> str | None:
    """Return the name of a file or a setting that shows that the model in `folder` is multimodal, or None."""
    signs = [name for name in _MEDIA_FILES if (folder / name).exists()] + _media_fields(_read(folder))
    return signs[0] if signs else None


def _read(folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").is_file():
        return {}  # FastDeploy refuses such a model itself
    try:
        return dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, RecursionError, TypeError, ValueError) as error:
        raise kvc.ConfigError(f"the config.json in {str(folder)!r} is not a JSON object: {error}") from None


def _media_fields(config: dict[str, Any]) -> list[str]:
    found, levels = [], [config]
    for level in levels:
        for name, value in level.items():
            if value is not None and value is not False and _MEDIA_WORDS.intersection(name.lower().split("_")):
                found.append(name)
            if isinstance(value, dict):
                levels.append(value)
    return found
