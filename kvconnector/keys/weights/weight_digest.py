"""The digest of a checkpoint's weights under each value of KVC_FINGERPRINT."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from kvconnector.base import defaults
from kvconnector.base.errors import ConfigError
from kvconnector.base.lazy import cached_property
from kvconnector.base.private_folder import Audience
from kvconnector.keys import digest_pairs, encoding
from kvconnector.keys.weights import checkpoint, file_digests, fingerprint
from kvconnector.keys.weights.file_digests import Remembered, Task, WeightFile
from kvconnector.settings import Settings

# Up to this size a checkpoint is read at once, tensor by tensor. The limit is part of the stored format.
SMALL_BYTES = 64 << 20
_MOST_THREADS = 16


class WeightDigest:
    """Digests the weights in one folder. The constructor reads the samples, and raises `ConfigError` for a bad file.

    `loaded` lists the files that the engine loads, where that is known. `unread_bytes` is how much `result` has to
    read.
    """

    def __init__(self, folder: Path, loaded: Collection[Path] | None, settings: Settings) -> None:
        self._folder, self._settings = folder, settings
        usual = checkpoint.weight_files(folder)
        if not usual and settings.weights_version is not None:
            loaded = None  # KVC_WEIGHTS_VERSION alone identifies such a model
        covered = _covered(folder, usual, loaded, settings.fingerprint)
        files = [WeightFile.at(path) for path in sorted(covered)]
        self._samples = checkpoint.sampled_digests(usual)
        self._has_same_files = loaded is None or usual.issuperset(loaded)
        self._index = checkpoint.index_digests(folder) if loaded is None and settings.fingerprint == "auto" else []
        if settings.fingerprint == "sampled":
            files = [file for file in files if file.path not in usual]
        is_small = sum(file.size for file in files) <= SMALL_BYTES
        by_tensor = settings.fingerprint == "full" or (is_small and checkpoint.are_only_tensors(covered & usual))
        self._tasks = [
            Task(f, checkpoint.full_digests if by_tensor and f.path in usual else file_digests.sha256) for f in files
        ]
        self._remembered = None if is_small else Remembered(_folders(settings), Audience(settings.group))
        unread = [task for task in self._tasks if self._remembered and self._remembered.get(task) is None]
        self.unread_bytes = sum(task.file.size for task in unread)

    def result(self) -> str:
        """Return the digest as `ModelIdentity.weights` holds it. Raises `ConfigError` if a file changes meanwhile."""
        return self.under(self._settings.weights_version)

    def under(self, version: str | None) -> str:
        """Return what `result` would with KVC_WEIGHTS_VERSION set to `version`. The files are read only once."""
        mode = self._settings.fingerprint
        digests = [*self._digests, *self._index, *(self._samples if mode == "sampled" else ())]
        whole = of_digests(digests, version, repr(str(self._folder)))
        if mode != "auto" or not (self._samples and self._has_same_files):
            return whole
        return digest_pairs.join(whole, fingerprint.combine(self._samples, version))

    @cached_property
    def _digests(self) -> list[bytes]:
        if self._remembered:
            results = self._remembered.compute(self._tasks, min(_MOST_THREADS, len(os.sched_getaffinity(0))))
        else:
            results = [task.run() for task in self._tasks]
        digests: list[bytes] = []
        for task, found in zip(self._tasks, results, strict=True):
            if task.method is file_digests.sha256:
                found = [encoding.digest("file", name=task.file.path.name, content=found[0])]
            digests += found
        return digests


def of_digests(digests: Sequence[bytes], version: str | None, source: str) -> str:
    """Combine the digests of a model's tensors or files. With none, KVC_WEIGHTS_VERSION has to name the model."""
    if digests:
        return fingerprint.combine(digests, version)
    if version is None:
        raise ConfigError(
            f"no weights can be read from {source} (safetensors and PyTorch files can be): "
            "set KVC_WEIGHTS_VERSION to a value that changes whenever the weights do"
        )
    return f"version:{version}"


def _covered(folder: Path, usual: set[Path], loaded: Collection[Path] | None, mode: str) -> set[Path]:
    if mode != "auto":  # these keep their keys wherever the usual files include all that is loaded
        return usual.union(loaded or ())
    return usual.union(filter(Path.is_file, checkpoint.torch_files(folder))) if loaded is None else set(loaded)


def _folders(settings: Settings) -> list[Path]:
    """Return where to remember digests: beside the disk tier, which outlasts a reboot, or else beside the DRAM tier."""
    dram = settings.dram_dir or defaults.default_dram_dir(settings.group)
    return [settings.disk_dir or defaults.default_disk_dir(), dram]
