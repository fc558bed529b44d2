"""LoRA adapters by their content: on disk for the scheduler, and as they were when a worker loaded them."""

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
    """A request's adapter: the two names that vLLM caches it under, and a digest of its files."""

    number: int
    name: str
    digest: str


class AdapterFiles:
    """Digests adapters' folders, reading each again only once it has changed."""

    def __init__(self, lora_config: Any, overrides: Mapping[str, Any]) -> None:
        self._options = LoraOptions(*(str(getattr(lora_config, name, None)) for name in LoraOptions._fields))
        self._overrides = overrides
        self._digest = functools.lru_cache(maxsize=4096)(self._read)

    def identify(self, request: Any) -> Adapter | None:
        """Return the adapter of a `LoRARequest`, or None if its files cannot be read. May take a while."""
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
    """Remembers what a worker loaded under each id and name.

    vLLM keeps an adapter in memory by its id, and that adapter's blocks in its own prefix cache by its name, whatever
    happens to the files. Once either has stood for two contents, nobody can say whose KV a block holds.
    """

    def __init__(self, files: AdapterFiles) -> None:
        self._files = files
        self._history: defaultdict[int | str, list[str | None]] = defaultdict(list)

    def watch(self) -> Callable[[], None]:
        """Start to note this process's loads, for which vLLM has no hook. Returns the way to stop."""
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
        """Say whether this worker may have computed with other weights than those of `adapter`."""
        digests = [*self._history.get(adapter.number, ()), *self._history.get(adapter.name, ())]
        return any(digest != adapter.digest for digest in digests)

    def forget_replaced(self) -> None:
        """Keep only what is loaded now, because the KV of all that came before is gone."""
        for digests in self._history.values():
            del digests[:-1]
