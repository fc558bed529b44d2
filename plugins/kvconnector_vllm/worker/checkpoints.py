"""Finds the weight files that vLLM has loaded, by its own loader's rules and without using the network."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

import kvconnector as kvc
from kvconnector_vllm.common.call_stack import callers
from kvconnector_vllm.common.downloads import downloaded


@dataclass(frozen=True)
class Checkpoint:
    """A folder, and the files that are loaded from it. `files` is None if the loader does not list them."""

    folder: Path
    files: Sequence[str] | None
    is_download: bool

    def changed_since(self, start: int) -> bool:
        """Return whether a file, or a link or folder on its path, has changed since `start`, in nanoseconds.

        If so, vLLM may have loaded other weights than those that are there now.
        """
        if self.is_download:  # vLLM itself may have downloaded the files after `start`
            return False
        files = self.folder.glob("*.safetensors") if self.files is None else map(Path, self.files)
        paths, folder = list(files), self.folder.absolute()
        links = (path.lstat() for path in (*paths, folder, *folder.parents) if path.is_symlink())
        times = [seen.st_ctime_ns for seen in (*map(Path.stat, paths), *links)]
        if (seen := folder.stat()).st_ctime_ns != seen.st_mtime_ns:  # it was renamed, and did not just gain a file
            times.append(seen.st_ctime_ns)
        return any(start < changed <= time.time_ns() for changed in times)


def loaded_by(model_config: Any, load_config: Any, model: Any) -> list[Checkpoint]:
    """Return the model's checkpoint, then any that it takes further weights from, such as an audio encoder's."""
    primary = DefaultModelLoader.Source(
        model_config.model,
        model_config.revision,
        fall_back_to_pt=getattr(model, "fall_back_to_pt_during_load", True),
        allow_patterns_overrides=getattr(model, "allow_patterns_overrides", None),
    )
    return [_checkpoint(source, load_config) for source in (primary, *getattr(model, "secondary_weights", ()))]


def running_model() -> Any:
    """Return the model of the worker that is constructing this connector, or None."""
    return next((worker.get_model() for worker in _workers()), None)


def running_draft() -> Any:
    """Return that worker's draft model, or None."""
    return next((worker.get_draft_model() for worker in _workers() if hasattr(worker, "get_draft_model")), None)


def _workers() -> Iterator[Any]:
    return (caller for caller in callers("initialize_from_config") if hasattr(caller, "model_runner"))


def _checkpoint(source: Any, load_config: Any) -> Checkpoint:
    is_download = not Path(source.model_or_path).is_dir()
    try:
        folder = source.model_or_path
        if is_download:
            folder = downloaded(folder, source.revision, load_config.download_dir)
        files = None
        if isinstance(loader := get_model_loader(load_config), DefaultModelLoader):
            options = source.subfolder, source.revision, source.fall_back_to_pt, source.allow_patterns_overrides
            files = [str(Path(file).absolute()) for file in loader._prepare_weights(folder, *options)[1]]
    except (OSError, RuntimeError, ValueError) as error:
        raise kvc.ConfigError(f"the weights of {source.model_or_path!r} cannot be found: {error}") from None
    return Checkpoint(Path(folder), files, is_download)
