"""Reads a model folder: its configuration, and a digest of each weight tensor."""

import functools
import os
import pickle
import re
import threading
import zipfile
from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

from kvconnector.base.errors import ConfigError
from kvconnector.base.optional import require
from kvconnector.base.text_files import parse_json, read_text
from kvconnector.keys import encoding
from kvconnector.keys.weights import fingerprint
from kvconnector.keys.weights.file_digests import reading, sha256
from kvconnector.telemetry.logs import printable

_CONFIG_FILES = (
    "adapter_config.json",
    "config.json",
    "hf_quant_config.json",
    "params.json",
    "quant_config.json",
    "quantize_config.json",
)
_MAIN_FILES = ("model*.safetensors", "adapter_model.safetensors", "consolidated*.safetensors")
_TORCH_FILES = ("pytorch_model*.bin", "adapter_model.bin", "consolidated*.pth", "model*.pt")
_CONFIG_MIB = 64  # a quantized model may list every one of its modules
_INDEX_MIB = 128
_MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
_READERS = 16  # sampling a cold checkpoint waits on seeks, which overlap
# An old PyTorch file is read into memory whole. The lock goes by process id, as a fork may copy it while it is held.
_ONE_AT_A_TIME: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)


def locate(name: str, revision: str | None) -> Path:
    """Return the folder that `name` is, or the one that holds the Hub's copy of it."""
    folder = Path(os.path.expanduser(name))
    if name and folder.is_dir():
        return folder
    if folder.exists() or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise ConfigError(f"{name!r} is neither a model folder nor a Hub id")
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise ConfigError(f"{name!r} is not a folder; to use a Hub id, run: pip install huggingface_hub") from None
    # The Hub is asked even when a copy is cached, since an engine would load the newer revision.
    try:
        patterns = ["*.json", "*.py", "*.safetensors"]
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))
        if not _has_main_safetensors(folder):
            folder = Path(snapshot_download(name, revision=revision, allow_patterns=list(_TORCH_FILES)))
    except (OSError, ValueError) as error:
        raise ConfigError(f"{name!r} is not a folder, and the Hub did not provide it: {printable(error)}") from None
    return folder


def configuration(folder: Path) -> dict[str, Any]:
    """Return each configuration file by name, and a digest of any model code that the folder brings along."""
    paths = filter(Path.exists, (folder / name for name in _CONFIG_FILES))
    found = {path.name: read_json(path) for path in paths}
    if isinstance(config := found.get("config.json"), dict) and "auto_map" in config:
        found.update((path.name, sha256(path)[0].hex()) for path in folder.glob("*.py"))
    return found


def read_json(path: Path, most_mib: int = _CONFIG_MIB) -> Any:
    """Return the content of one of a model's JSON files. Raises `ConfigError` if it is bad or beyond a limit."""
    try:
        return parse_json(read_text(path, most_mib))
    except ValueError as error:
        raise ConfigError(f"the model's file {str(path)!r} {error}") from None


def weight_files(folder: Path) -> set[Path]:
    """Return the folder's safetensors files and, unless those are the model, its PyTorch files."""
    files = {*folder.glob("*.safetensors"), *indexed_files(folder)}
    return files if _has_main_safetensors(folder) else files | torch_files(folder)


def torch_files(folder: Path) -> set[Path]:
    return {path for pattern in _TORCH_FILES for path in folder.glob(pattern)}


def index_digests(folder: Path) -> list[bytes]:
    """Digest the index's choice of shards, if it leaves out others that lie in the folder."""
    chosen = indexed_files(folder)
    if not chosen or chosen.issuperset(folder.glob("*.safetensors")):
        return []
    return [encoding.digest("index", files=encoding.canonical_json(sorted(path.name for path in chosen)))]


def sampled_digests(files: Collection[Path]) -> list[bytes]:
    """Digest samples of every tensor in safetensors and PyTorch files."""
    with ThreadPoolExecutor(_READERS) as pool:
        found = pool.map(functools.partial(_tensor_digests, full=False), sorted(files))
        return [digest for digests in found for digest in digests]


def are_only_tensors(files: Collection[Path]) -> bool:
    """Say whether safetensors files are just a set of tensors: no name comes twice, and there is no metadata."""
    names: list[str] = []
    for path in (path for path in files if path.suffix == ".safetensors"):
        with reading(path, AttributeError, TypeError), path.open("rb") as file:
            header = _header(file)[0]
            if set(header.pop("__metadata__", None) or ()) - {"format"}:
                return False
        names += header
    return len(set(names)) == len(names)


def full_digests(path: Path) -> list[bytes]:
    """Digest every tensor in a safetensors or PyTorch file, whole."""
    return _tensor_digests(path, full=True)


def _tensor_digests(path: Path, full: bool) -> list[bytes]:
    with reading(path, AttributeError, EOFError, KeyError, RuntimeError, TypeError, pickle.PickleError):
        if path.suffix == ".safetensors":
            return _safetensors_digests(path, full)
        with _ONE_AT_A_TIME[os.getpid()]:
            return _torch_digests(path, full)


def _has_main_safetensors(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _MAIN_FILES)


def indexed_files(folder: Path) -> set[Path]:
    """Return the shards that the index lists, so that a missing one is an error and not another model."""
    index = folder / "model.safetensors.index.json"
    if not index.exists() or (folder / "model.safetensors").exists():
        return set()
    content = read_json(index, _INDEX_MIB)
    try:
        files = {folder / name for name in set(content["weight_map"].values())}
        # A streamed or dummy load leaves an index without any of its files.
        return files if any(map(Path.exists, files)) else set()
    except (AttributeError, KeyError, OSError, TypeError) as error:
        raise ConfigError(f"{str(index)!r} is not an index of weights: {printable(error)}") from None


def _header(file: BinaryIO) -> tuple[Any, int]:
    size = int.from_bytes(file.read(8), "little")
    if size > min(_MAX_HEADER_BYTES, os.fstat(file.fileno()).st_size - 8):
        raise ValueError("it is not a safetensors file")
    try:
        return parse_json(file.read(size).decode("utf-8-sig")), size
    except ValueError as error:
        raise ValueError(f"its header {error}") from None


def _safetensors_digests(path: Path, full: bool) -> list[bytes]:
    # The safetensors library reads whole elements through a framework; samples are bytes, of any dtype.
    with path.open("rb") as file:
        descriptor, file_size = file.fileno(), os.fstat(file.fileno()).st_size
        header, header_size = _header(file)
        header.pop("__metadata__", None)
        if not full:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        digests, claimed = [], 0
        for name, entry in header.items():
            if list(map(type, entry["data_offsets"])) != [int, int] or not isinstance(entry["dtype"], str):
                raise ValueError(f"the tensor {name!r} lacks its dtype or its two offsets")
            begin, end = (8 + header_size + offset for offset in entry["data_offsets"])
            if not 0 <= begin <= end <= file_size:
                raise ValueError(f"it ends before the tensor {name!r} does")
            if (claimed := claimed + end - begin) > file_size:  # or a small file could take hours to read
                raise ValueError("its tensors overlap")
            parts = (os.pread(descriptor, size, begin + at) for at, size in fingerprint.spans(end - begin, full))
            digests.append(fingerprint.of_tensor(name, entry["dtype"], entry["shape"], parts))
        return digests


def _torch_digests(path: Path, full: bool) -> list[bytes]:
    require("reading a PyTorch file", "torch")
    import torch

    tensors = torch.load(str(path), map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return fingerprint.of_tensors(tensors, full)
