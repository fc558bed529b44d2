"""Identifies LoRA adapters by the content of their files, and checks that a worker loaded that same content."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import kvconnector as kvc
from kvconnector_vllm.key_scheme import ADAPTER_WEIGHT_FILES, LoraOptions, adapter_digest


@dataclass(frozen=True)
class Adapter:
    """A request's adapter: the id and the name under which vLLM caches it, and a digest of its files."""

    number: int
    name: str
    digest: str


class AdapterFiles:
    """Computes the digests of adapters' folders. A folder is read again only after its files have changed."""

    def __init__(self, lora_config: Any, overrides: Mapping[str, Any]) -> None:
        self._options = LoraOptions(*(str(getattr(lora_config, name, None)) for name in LoraOptions._fields))
        self._overrides = overrides
        self._digest = functools.lru_cache(maxsize=4096)(self._read)

    def identify(self, request: Any) -> Adapter | None:
        """Return the adapter of the `LoRARequest`, or None if its files cannot be read. This may read them all."""
        from vllm.lora.utils import get_adapter_absolute_path

        try:
            folder = Path(get_adapter_absolute_path(request.lora_path))
            files = {path.name: path.stat() for path in folder.glob("adapter_*")}
            if files.keys().isdisjoint(ADAPTER_WEIGHT_FILES):
                return None
            stamps = frozenset((name, seen.st_ino, seen.st_size, seen.st_ctime_ns) for name, seen in files.items())
            digest = self._digest(folder, request.is_3d_lora_weight, stamps)
        except (OSError, ValueError, kvc.ConfigError):
            return None
        return Adapter(request.lora_int_id, request.lora_name, digest)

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

    def watch(self) -> Callable[[], None]:
        """Start recording this process's adapter loads, and return a function that stops it.

        vLLM has no hook for this, so its `_load_adapter` is wrapped.
        """
        from vllm.lora.worker_manager import WorkerLoRAManager

        load = WorkerLoRAManager._load_adapter

        def load_and_note(owner: Any, request: Any) -> Any:
            before = self._files.identify(request)
            loaded = load(owner, request)
            digest = before.digest if before and before == self._files.identify(request) else None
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

    def forget_replaced(self) -> None:
        """Forget all but the content that is loaded now. Call this once the KV of the earlier contents is gone."""
        for digests in self._history.values():
            del digests[:-1]
