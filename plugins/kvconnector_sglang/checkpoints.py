"""Finds the files from which SGLang has loaded a model, a draft or an adapter, without using the network."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, NamedTuple

import torch
from huggingface_hub import constants
from safetensors import SafetensorError, safe_open
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_exec, get_model

import kvconnector as kvc
from kvconnector.settings import Settings

_ANY = ("*.safetensors", "*.bin", "*.pt")
# For each --load-format, the file patterns that SGLang tries in order. It loads the first that matches. With any other
# format, the files under --model-path may not be the weights in use.
_PATTERNS = {
    "auto": _ANY,
    "bitsandbytes": _ANY,
    "fastsafetensors": ("*.safetensors", "*.pt"),
    "instanttensor": ("*.safetensors", "*.pt"),
    "layered": _ANY,
    "mistral": ("consolidated*.safetensors", "*.pt"),
    "npcache": ("*.bin", "*.pt"),
    "pt": ("*.pt",),
    "runai_streamer": ("*.safetensors",),
    "safetensors": ("*.safetensors", "*.pt"),
    "sharded_state": ("model-rank-{rank}-part-{part}.safetensors",),
}
_SUBFOLDERS = ("audio_tokenizer", "transformer", "vision_encoder")  # some models load parts of themselves from these
_NOT_THE_MODEL = (
    "optimizer.bin",
    "optimizer.pt",
    "scaler.pt",
    "scheduler.pt",
    "training_args.bin",
    "trie_output_head.safetensors",
)


class Checkpoint(NamedTuple):
    """A model's or an adapter's files. The digest in `content` may still be running, but `config` is known at once."""

    content: kvc.ModelIdentity
    config: str
    tensors: frozenset[str] = frozenset()
    """The names of the tensors that KV can depend on, as far as they are known."""

    @classmethod
    def loaded_from(cls, path: str, revision: str | None, load_format: Any) -> "Checkpoint":
        """Identify what SGLang loads at launch from `path`, a folder, GGUF file or Hub id.

        Raises `ConfigError` if the weights are not in files, unless KVC_WEIGHTS_VERSION names them.
        """
        return cls._found(path, revision, load_format, get_model().download_dir)

    @classmethod
    def reloaded_from(cls, path: str) -> "Checkpoint":
        """Identify what an update from disk has just loaded from `path`. An update ignores --download-dir."""
        return cls._found(path, get_model().revision, get_model().load_format, None)

    @classmethod
    def _found(cls, path: str, revision: str | None, load_format: Any, download_dir: str | None) -> "Checkpoint":
        load_format = getattr(load_format, "value", load_format)
        if load_format in _PATTERNS and "://" not in path and not os.path.isfile(path):
            copies = _copies(path, revision, download_dir)
            folder = next((copy for copy in copies if _main_files(copy, load_format)), copies[0])
            files = _main_files(folder, load_format) | _side_files(folder)
            content = kvc.ModelIdentity.from_pretrained(folder, files=files or None)
            return cls(content, _joint_config(copies), _tensor_names(_main_files(folder, load_format)))
        if load_format == "gguf" and os.path.isfile(path) and Settings.load().weights_version is None:
            file = Path(path).absolute()
            return cls(kvc.ModelIdentity.from_pretrained(file.parent, files=[file]), _config(file.parent))
        if (version := Settings.load().weights_version) is None:
            raise kvc.ConfigError(
                f"the weights that --load-format {load_format} takes from this model path cannot be fingerprinted: "
                "set KVC_WEIGHTS_VERSION to a value that changes whenever the weights do"
            )
        # The path is part of the identity here, since the same version may be set for several models.
        source = hashlib.sha256(os.fsencode(path)).hexdigest()
        config = _config(Path(path)) if os.path.isdir(path) else ""
        return cls(kvc.ModelIdentity(f"{load_format} from {source}, version:{version}"), config)

    @classmethod
    def of_adapter(cls, path: str) -> "Checkpoint":
        """Identify the LoRA adapter at `path`, which SGLang reads with its default loader in the server's format."""
        load_format = getattr(get_model().load_format, "value", get_model().load_format)
        return cls.loaded_from(path, None, load_format if load_format in ("npcache", "pt") else "auto")


def _tensor_names(files: set[Path]) -> frozenset[str]:
    names: set[str] = set()
    for file in files:
        with suppress(OSError, RuntimeError, SafetensorError, TypeError, UnpicklingError):
            if file.suffix == ".safetensors":
                with safe_open(file, "pt") as tensors:
                    names.update(tensors.keys())
            else:
                names.update(map(str, torch.load(file, map_location="meta", weights_only=True)))
    return frozenset(name for name in names if not name.endswith(("lm_head.weight", "inv_freq")))


def _config(folder: Path) -> str:
    """Return the folder's configuration. With these settings the core needs no weights, and waits for no digest."""
    return kvc.ModelIdentity.from_pretrained(folder, fingerprint="sampled", weights_version="unused").config


def _joint_config(copies: list[Path]) -> str:
    """Return the configuration of a model whose files are spread over `copies`, of which the last takes precedence.

    SGLang downloads weights and quantization settings to --download-dir, but reads config.json in the Hub's cache.
    """
    texts = [_config(copy) for copy in copies]
    joint = {name: content for text in texts for name, content in json.loads(text).items()}
    return next((text for text in texts if json.loads(text) == joint), None) or json.dumps(joint, sort_keys=True)


def _copies(path: str, revision: str | None, download_dir: str | None) -> list[Path]:
    """Return the folder, or a Hub id's local snapshots in the order that SGLang tries them. Those may be partial."""
    if (folder := Path(path).expanduser()).is_dir():
        return [folder.absolute()]
    if envs.SGLANG_USE_MODELSCOPE.get():
        from modelscope.hub.snapshot_download import snapshot_download

        return [Path(snapshot_download(path, revision=revision, cache_dir=download_dir, local_files_only=True))]
    snapshots = []
    for cache in filter(None, (download_dir, constants.HF_HUB_CACHE)):
        repository = Path(cache, "--".join(["models", *path.split("/")])).expanduser().absolute()
        branch = repository / "refs" / (revision or "main")
        snapshots.append(repository / "snapshots" / (branch.read_text().strip() if branch.is_file() else branch.name))
    if not (snapshots := list(filter(Path.is_dir, snapshots))):
        raise kvc.ConfigError(f"{path!r} is neither a folder nor a model that SGLang has downloaded")
    return snapshots


def _main_files(folder: Path, load_format: str) -> set[Path]:
    """Return the weight files that SGLang's loader picks in `folder` for `load_format`."""
    if load_format == "npcache" and (names := folder / "np" / "weight_names.json").exists():
        # SGLang loads this cache even if the original files have changed since.
        return {names.parent / name for name in json.loads(names.read_bytes())}
    patterns = _PATTERNS[load_format]
    if load_format == "sharded_state":
        extra = get_model().model_loader_extra_config or {}
        pattern = (json.loads(extra) if isinstance(extra, str) else extra).get("pattern", patterns[0])
        return set(folder.glob(pattern.format(rank="*", part="*")))
    matches = ({path for path in folder.glob(pattern) if path.name not in _NOT_THE_MODEL} for pattern in patterns)
    files = next(filter(None, matches), set())
    if load_format == "bitsandbytes" or not any(path.suffix == ".safetensors" for path in files):
        return files
    index = folder / f"{'consolidated' if load_format == 'mistral' else 'model'}.safetensors.index.json"
    if index.is_file():
        return files & {folder / name for name in json.loads(index.read_bytes())["weight_map"].values()}
    is_twice = {path.name for path in files} == {"consolidated.safetensors", "model.safetensors"}
    return {folder / "model.safetensors"} if is_twice else files


def _side_files(folder: Path) -> set[Path]:
    """Return the weights that a model's own code may load, such as mtp.safetensors, but no copy of the main ones."""
    files = {path for path in folder.glob("*.safetensors") if not path.name.startswith(("consolidated", "model"))}
    has_indexer = getattr(get_exec().kernel, "enable_flashindexer", False)
    for name in (*_SUBFOLDERS, "flashindexer") if has_indexer else _SUBFOLDERS:
        files.update(folder.glob(f"{name}/*.safetensors"))
        files.update(folder.glob(f"{name}/pytorch_model*.bin"))
    return files
