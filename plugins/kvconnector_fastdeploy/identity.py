"""Computes the identity of the model that FastDeploy serves, from the content of the files that it loads."""

import hashlib
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import kvconnector as kvc
from kvconnector.backend import printable
from kvconnector_fastdeploy.launch import Launch
from kvconnector_fastdeploy.server import Server

_SCALES = "kv_cache_scale.json"


def served_model(launch: Launch, **more: str | None) -> kvc.ModelIdentity:
    """Return the identity of the model in `launch`, with its quantization, its draft model and the facts in `more`.

    This never waits for the weights' digest. Raises `ConfigError` if the model's folder or index of weights is invalid.
    """
    folder, draft, server = launch.folder, launch.draft, launch.server
    facts: dict[str, Any] = {"quantization": launch["quantization"], **more}
    facts["draft"] = [draft.get("method"), draft.get("quantization")]
    # Statically quantized KV means nothing without the scales that it was made with.
    facts |= {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.glob("*scale*.json")}
    if server and server.loader == "dummy":
        facts["loader"] = server.loader
    if server and server.sparse_attention:
        facts["sparse_attention"] = server.sparse_attention
    checkpoints = [_checkpoint(folder, folder, server)]
    if draft.get("num_extra_cache_layer") and draft.get("model"):  # its layers are stored in the same blocks
        checkpoints.append(_checkpoint(Path(draft["model"]).expanduser(), folder, server))

    def joined(target: kvc.ModelIdentity, *drafts: kvc.ModelIdentity) -> kvc.ModelIdentity:
        drafted = facts["draft"] + [text for each in drafts for text in (each.weights, each.config)]
        return replace(target, config=json.dumps(facts | {"config": target.config, "draft": drafted}, sort_keys=True))

    return kvc.ModelIdentity.derived(joined, *checkpoints)


def _checkpoint(folder: Path, target: Path, server: Server | None) -> kvc.ModelIdentity:
    """Identify the weights of every rank in order, since the KV of each rank depends on them all."""
    if server and (server.has_dynamic_weights or server.loader == "dummy"):
        return kvc.ModelIdentity.from_pretrained(folder)  # KVC_WEIGHTS_VERSION names these weights
    folder, target = folder.absolute(), target.absolute()
    ranks = sorted(path for path in folder.glob("rank*") if path.is_dir())
    sources = ranks if len(ranks) > 1 else [folder]
    if os.environ.get("FD_ENABLE_MODEL_LOAD_CACHE", "0") not in ("", "0"):
        sources += sorted(folder.glob(".cache/*/rank*"))  # quantized copies, which FastDeploy loads without a check
    parts = []
    for source in sources:
        files = _weight_files(source, is_old_loader=bool(server and server.loader == "default"))
        extras = [source / _SCALES] if source != target else []  # `served_model` covers the main model's scales
        if server and server.sparse_attention:
            extras.append(source / server.sparse_attention.get("mlp_weight_name", ""))
        files += filter(Path.is_file, extras if files else ())
        parts.append(kvc.ModelIdentity.from_pretrained(folder, files=files or None))
    return kvc.ModelIdentity.derived(_in_order, *parts)


def _in_order(*parts: kvc.ModelIdentity) -> kvc.ModelIdentity:
    weights = [part.weights for part in parts]
    return parts[0] if len(set(weights)) == 1 else replace(parts[0], weights=" ".join(weights))


def _weight_files(folder: Path, is_old_loader: bool) -> list[Path]:
    """Return the files that FastDeploy may load from `folder`.

    Its default loader takes the first format that it finds. The old loader chooses by the kind of parallelism, so with
    that one every format counts.
    """
    files = [path for path in folder.glob("*.pdparams") if path.name != "scheduler.pdparams"]
    if is_old_loader or not files:
        files += folder.glob("model.safetensors")
    if is_old_loader or not files:
        files += _indexed(folder / "model.safetensors.index.json")
    return files


def _indexed(index: Path) -> list[Path]:
    if not index.exists():
        return []
    try:
        return [index.parent / name for name in set(json.loads(index.read_bytes())["weight_map"].values())]
    except (AttributeError, KeyError, OSError, RecursionError, TypeError, ValueError) as error:
        raise kvc.ConfigError(f"{str(index)!r} is not an index of weights: {printable(error)}") from None
