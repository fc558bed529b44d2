"""Identifies LoRA adapters by the content of their files, and checks that a worker loaded that same content."""

from __future__ import annotations

import copy
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import kvconnector as kvc
from kvconnector_vllm.common.downloads import downloaded
from kvconnector_vllm.key_scheme import ADAPTER_WEIGHT_FILES, LoraOptions, adapter_digest


@dataclass(frozen=True)
class Adapter:
    """A request's adapter: the id and the name under which vLLM caches it, and a digest of its files.

    `hub_id` is set if the request names the adapter by one. `is_3d` is the request's `is_3d_lora_weight`.
    """

    number: int
    name: str
    digest: str
    hub_id: str | None = None
    is_3d: bool = False


class AdapterFiles:
    """Computes the digests of adapters' folders. A folder is read again only after its files have changed."""

    def __init__(self, lora_config: Any, overrides: Mapping[str, Any]) -> None:
        self._options = LoraOptions(*(str(getattr(lora_config, name, None)) for name in LoraOptions._fields))
        self._overrides = overrides
        self._digest = functools.lru_cache(maxsize=4096)(self._read)

    def identify(self, request: Any) -> Adapter | None:
        """Return the adapter of the `LoRARequest`, or None if it is not known. This may read all of its files.

        A Hub id stands for the copy on this machine, so the network is never used.
        """
        folder = os.path.expanduser(request.lora_path)
        if hub_id := _hub_id(request):
            if request.load_inplace:  # vLLM will fetch the newest revision, which may be another
                return None
            try:
                folder = downloaded(hub_id)
            except (OSError, ValueError):
                return None
        if (digest := self.digest(folder, request.is_3d_lora_weight)) is None:
            return None
        return Adapter(request.lora_int_id, request.lora_name, digest, hub_id, request.is_3d_lora_weight)

    def digest(self, folder: str, is_3d: bool) -> str | None:
        """Return the digest of the adapter in `folder`, or None if its files cannot be read."""
        try:
            files = {path.name: path.stat() for path in Path(folder).glob("adapter_*")}
            if files.keys().isdisjoint(ADAPTER_WEIGHT_FILES):
                return None
            stamps = frozenset((name, seen.st_ino, seen.st_size, seen.st_ctime_ns) for name, seen in files.items())
            return self._digest(Path(folder).absolute(), is_3d, stamps)
        except (OSError, ValueError, kvc.ConfigError):
            return None

    def _read(self, folder: Path, is_3d: bool, _stamps: object) -> str:
        return adapter_digest(kvc.ModelIdentity.from_pretrained(folder, **self._overrides), is_3d, self._options)


class LoadedAdapters:
    """Records which content a worker has loaded under each adapter id and name.

    vLLM keeps an adapter in memory by its id, and the adapter's blocks in its own prefix cache by its name, whatever
    happens to the files. Once an id or a name has been used for two contents, it is unknown which one computed a block.
    """

    def __init__(self, files: AdapterFiles) -> None:
        self._files = files
        self._history: defaultdict[int | str, list[str | None]] = defaultdict(list)
        self._loader: Any = None
        self._next_folders: dict[tuple[int, str], str | None] = {}  # by id and Hub id; see `will_compute_with`

    def watch(self) -> Callable[[], None]:
        """Start recording this process's adapter loads, and return a function that stops it.

        vLLM has no hook for this, so its `_load_adapter` is wrapped.
        """
        from vllm.lora.worker_manager import WorkerLoRAManager

        load = WorkerLoRAManager._load_adapter

        def load_and_note(owner: Any, request: Any) -> Any:
            self._loader = owner
            if folder := self._take_folder(request):
                request = copy.copy(request)
                request.lora_path = folder  # so that vLLM loads the revision that is digested here
            before = folder and self._files.digest(folder, request.is_3d_lora_weight)
            loaded = load(owner, request)
            digest = before if folder and before == self._files.digest(folder, request.is_3d_lora_weight) else None
            for key in (request.lora_int_id, request.lora_name):
                if self._history[key][-1:] != [digest]:
                    self._history[key].append(digest)
            return loaded

        WorkerLoRAManager._load_adapter = load_and_note
        return lambda: setattr(WorkerLoRAManager, "_load_adapter", load)

    def contradicts(self, adapter: Adapter) -> bool:
        """Return whether this worker may have computed with other weights under the id or name of `adapter`."""
        digests = [*self._history.get(adapter.number, ()), *self._history.get(adapter.name, ())]
        return any(digest != adapter.digest for digest in digests)

    def will_compute_with(self, adapter: Adapter) -> bool:
        """Return whether vLLM will run a request with the content of `adapter`, so that its stored KV may be loaded.

        vLLM fetches the newest revision of a Hub id only when it loads the adapter, which is after a request's hit. If
        that is still to come, the fetch is made now in its place.
        """
        if adapter.hub_id is None or (self._loader and adapter.number in self._loader.list_adapters()):
            return True
        if (key := (adapter.number, adapter.hub_id)) not in self._next_folders:
            self._next_folders[key] = _fetch(adapter.hub_id)
        folder = self._next_folders[key]
        return folder is not None and self._files.digest(folder, adapter.is_3d) == adapter.digest

    def forget_replaced(self) -> None:
        """Forget all but the content that is loaded now. Call this once the KV of the earlier contents is gone."""
        for digests in self._history.values():
            del digests[:-1]

    def _take_folder(self, request: Any) -> str | None:
        """Return the folder from which to load the request's adapter now."""
        if (hub_id := _hub_id(request)) is None:
            return str(os.path.expanduser(request.lora_path))
        fetched = self._next_folders.pop((request.lora_int_id, hub_id), None)
        return fetched if fetched and not request.load_inplace else _fetch(hub_id)


def _hub_id(request: Any) -> str | None:
    """Return the request's `lora_path` if vLLM takes it for a Hub id."""
    path: str = request.lora_path
    return None if path.startswith(("/", "~")) or os.path.exists(path) else path


def _fetch(hub_id: str) -> str | None:
    """Download an adapter as vLLM does, and return its folder. After None, vLLM tries itself and reports the cause."""
    from vllm.lora.utils import get_adapter_absolute_path

    try:
        folder = str(get_adapter_absolute_path(hub_id))
    except Exception:  # noqa: BLE001 - foreign code: each hub's HTTP client has errors of its own
        return None
    return None if folder == hub_id else folder
