"""Implements SGLang's storage backend interface, with one kvconnector connector for each host pool."""

import functools
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, Literal, NoReturn

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolName, PoolTransferResult
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang.srt.mem_cache.pool_host.page_interleave import PageInterleaveHostPool
from sglang.srt.observability.metrics_collector import StorageMetrics
from sglang.srt.runtime_context import get_disagg, get_model

import kvconnector as kvc
from kvconnector.backend import printable
from kvconnector.engine import log_through
from kvconnector.settings import Settings
from kvconnector_sglang import adapters, extra_config, guards, hits, kv_events, model_config, updates
from kvconnector_sglang.key_scheme import page_prefix, text_config
from kvconnector_sglang.pools import Pool
from kvconnector_sglang.updates import UnnamedWeightsError, Weights

logger = logging.getLogger("kvconnector")
log_through(logging.getLogger())  # SGLang configures the root logger

_KV = str(PoolName.KV)
# How many transfers' timings are kept for SGLang to collect, which it does only with --enable-metrics.
_SAMPLES = 4096
_Verb = Literal["load", "save"]


class KVConnectorStorage(HiCacheStorage):
    """The class to name in --hicache-storage-backend-extra-config. The KVC_* variables configure it."""

    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: Any, _options: Any = None) -> None:
        if not (storage_config.extra_config or {}).get("interface_v1"):
            raise kvc.ConfigError('kvconnector needs "interface_v1": 1 in --hicache-storage-backend-extra-config')
        self._config = storage_config
        # What every rank would log alike is logged by this one alone.
        self._is_first_rank = not (storage_config.tp_rank or storage_config.pp_rank or storage_config.attn_cp_rank)
        settings = Settings.load()
        self.publishes_kv_events = kv_events.are_wanted(storage_config, settings, self._is_first_rank)
        # Where every rank holds the same pages, only the first saves them and learns their tokens.
        self.kv_event_shard = storage_config.attn_cp_rank * storage_config.tp_size + storage_config.tp_rank
        ranks = storage_config.attn_cp_size * storage_config.tp_size
        self.kv_event_shard_count = 1 if storage_config.is_rank_replicated else ranks
        self._events: kv_events.PageEvents | None = None
        if settings.audit and self._is_first_rank:
            logger.warning("kvconnector ignores KVC_AUDIT, as only vLLM and transformers can audit hits: unset it")
        if Settings.load().trace_file and self._is_first_rank:
            logger.warning("kvconnector ignores KVC_TRACE_FILE, as SGLang shows it only parts of requests: unset it")
        self._weights = Weights.of(updates.current_state())
        if get_model().delete_ckpt_after_loading:
            self._weights.model.wait()
        self._model_config = text_config(self._weights.served.target.config, get_model().json_model_override_args)
        model_config.check_rope(self._model_config)
        guards.install()
        adapters.install()
        self._store: kvc.Connector | None = None
        self._pools: dict[str, Pool] = {}
        self._connectors: dict[str, kvc.Connector] = {}
        self._samples: dict[_Verb, deque[tuple[int, float]]] = {
            "load": deque(maxlen=_SAMPLES),
            "save": deque(maxlen=_SAMPLES),
        }
        self._switching = threading.Lock()
        self._warned: set[str] = set()
        self._moved: set[str] = set()

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        if isinstance(mem_pool_host, PageInterleaveHostPool):
            raise kvc.ConfigError("kvconnector does not support --enable-kv-cache-sharding")
        super().register_mem_pool_host(mem_pool_host)
        # A logical pool only allocates slots and has no pages. All of such a model's KV is in side pools.
        self._logical = isinstance(mem_pool_host, LogicalHostPool)
        if not self._logical:
            self._add(_KV, mem_pool_host)
        if not self._logical and self._is_first_rank:
            model_config.compare_shape(self._model_config, mem_pool_host, self._config.tp_size, self._config.pp_size)
        self._clear_host = mem_pool_host.clear
        mem_pool_host.clear = self._flush

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        if host_pool is not self.mem_pool_host:
            self._add(str(host_pool_name), host_pool)

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        connector = self._connector(_KV)
        return connector.lookup(self._prefix(keys, extra_info)) if connector else 0

    def batch_get_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        return self._move("load", _KV, keys, host_indices, extra_info)

    def batch_set_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        return self._move("save", _KV, keys, host_indices, extra_info)

    def batch_exists_v2(self, keys: list[str], pool_transfers: Any = None, extra_info: Any = None) -> Any:
        pages = len(keys) if self._logical and pool_transfers else self.batch_exists(keys, extra_info)
        cuts, by_pool = set(range(1, pages + 1)), {_KV: pages}
        for transfer in pool_transfers or ():
            allowed = hits.restorable(transfer, keys[:pages], functools.partial(self._stored, transfer.name))
            by_pool[transfer.name] = max(allowed, default=0)
            cuts.intersection_update(allowed)
        # As in SGLang's own backends, a pool without a hit is left out.
        by_pool = {name: found for name, found in by_pool.items() if found}
        return PoolTransferResult(max(cuts, default=0), by_pool, sorted(cuts))

    def batch_get_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return self._move_each("load", transfers, extra_info)

    def batch_set_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return self._move_each("save", transfers, extra_info)

    def pending_kv_events(self) -> int:
        return 0 if self._events is None else len(self._events)

    def take_kv_events(self) -> list[Any]:
        return [] if self._events is None else self._events.take()

    def get_stats(self) -> Any:
        """Return the pages and GiB/s of each transfer since the last call, for SGLang's own metrics."""
        loads, saves = ([kept.popleft() for _ in range(len(kept))] for kept in self._samples.values())
        return StorageMetrics(
            prefetch_pgs=[pages for pages, _ in loads],
            backup_pgs=[pages for pages, _ in saves],
            prefetch_bandwidth=[speed for _, speed in loads],
            backup_bandwidth=[speed for _, speed in saves],
        )

    def clear(self) -> None:
        """Remove all that is stored in KVC_NAMESPACE."""
        if self._store and not self._store.clear():
            logger.warning("kvconnector could not clear its store completely: check it with `kvconnector doctor`")

    def close(self) -> None:
        if hasattr(self, "_clear_host"):
            self.mem_pool_host.clear = self._clear_host
        if self._store:
            self._store.close()

    def _copying_call(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("kvconnector moves pages in place: use the v1 and v2 calls")

    get = set = batch_get = batch_set = _copying_call

    def _add(self, name: str, host: Any) -> None:
        pool = self._pools[name] = Pool.describe(name, host, self._config, self.mem_pool_host.page_size)
        if self._store is None:
            role = get_disagg().disaggregation_mode
            self._store = kvc.connect(
                self._weights.model,
                pool.cache,
                role=role if role in ("prefill", "decode") else None,
                dp_id=self._config.dp_rank or None,
                rank=torch.cuda.current_device() if torch.cuda.is_available() else self._config.tp_rank,
                **{**extra_config.settings_of(self._config), "trace_file": os.devnull},
            )
        self._moved.discard(name)
        self._connectors[name] = self._store.with_cache(pool.cache, model=self._weights.model)
        if self.publishes_kv_events and self._events is None and pool.cache.layout.window is None:
            connector = self._store.with_cache(pool.cache.layout, model=self._weights.model)
            self._events = kv_events.PageEvents(name, connector, self.mem_pool_host.page_size)

    def _connector(self, name: str, moves_pages: bool = False) -> kvc.Connector | None:
        """Return the pool's connector, or None if its pages must be neither loaded nor saved.

        That is so once its buffer has moved, during a weight update, and while SGLang's caches hold KV of other weights
        than those in use.
        """
        if not self._is_in_place(name):
            return None
        with self._switching:
            state = updates.current_state()
            if state.in_session or (state != self._weights.state and not self._switch_to(state)):
                return None
            if not updates.is_cache_of(state):
                if self._is_first_rank:
                    self._warn_once("SGLang's cache holds KV from before the weights changed: call /flush_cache")
                return None
            self._warned.clear()
            if moves_pages:
                updates.note_kv(state)
            return self._connectors.get(name)

    def _switch_to(self, state: updates.State) -> bool:
        """Use the keys of the weights of `state` from now on. Return False if those cannot be identified."""
        if self._store is None:
            return False
        try:
            weights = Weights.of(state, self._weights)
        except kvc.ConfigError as error:
            if self._is_first_rank or not isinstance(error, UnnamedWeightsError):
                self._warn_once(printable(error))
            return False
        self._connectors = {
            name: self._store.with_cache(pool.cache, model=weights.model) for name, pool in self._pools.items()
        }
        self._weights = weights
        if self._events is not None:
            self._events.connector.switch_model(weights.model)
        return True

    def _warn_once(self, reason: str) -> None:
        """Log why the store is not in use, unless that has been logged since it last was."""
        if reason not in self._warned:
            self._warned.add(reason)
            logger.warning("kvconnector neither loads nor saves, because %s", reason)

    def _is_in_place(self, name: str) -> bool:
        """Return False once the pool's buffer has moved.

        The new addresses are not adopted, since SGLang's own copies may still go to the old ones.
        """
        if name in self._pools and name not in self._moved and self._pools[name].buffers.have_moved():
            self._moved.add(name)
            logger.warning(
                "kvconnector neither loads nor saves, because the buffer of SGLang's %s pool has moved: "
                "detach the storage backend and attach it again",
                name,
            )
        return name not in self._moved

    def _flush(self) -> None:
        """Stand in for the host pool's `clear`, which SGLang calls in a flush, once it has stopped all transfers."""
        self._clear_host()
        updates.note_flush()
        if self._events is not None:  # a flush tells the router that all blocks are cleared
            self._events.watch.repeat()

    def _prefix(self, keys: Sequence[str], extra_info: Any = None) -> kvc.Prefix:
        return page_prefix(keys, self.mem_pool_host.page_size, getattr(extra_info, "prefix_keys", None))

    def _stored(self, name: str, keys: Sequence[str]) -> list[bool]:
        connector = self._connector(name)
        return connector.stored(self._prefix(keys)) if connector and keys else [False] * len(keys)

    def _move_each(self, verb: _Verb, transfers: list[Any], extra_info: Any) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = {}
        for transfer in transfers:  # a pool can come more than once
            moved = self._move(verb, transfer.name, transfer.keys or [], transfer.host_indices, extra_info)
            results.setdefault(transfer.name, []).extend(moved)
        return results

    def _move(self, verb: _Verb, name: str, keys: list[str], slots: torch.Tensor, extra_info: Any) -> list[bool]:
        if not keys or (name == _KV and self._logical):
            return [True] * len(keys)
        if name not in self._pools:
            raise ValueError(f"SGLang has not registered a host pool named {name!r}")
        pool, began, count = self._pools[name], time.perf_counter(), 0
        if connector := self._connector(name, moves_pages=True):
            earlier, pages = getattr(extra_info, "prefix_keys", None), pool.pages(slots, len(keys))
            if verb == "save" and earlier and "," in connector.settings.backend:
                # Given the whole chain, the core gives a later tier the earlier pages that it lacks.
                table = [None] * len(earlier) + pages
                count = connector.save(self._prefix([*earlier, *keys]), table, len(earlier)).blocks
            else:
                move = connector.load if verb == "load" else connector.save
                count = move(self._prefix(keys, extra_info), pages).blocks
            count = count if self._is_in_place(name) else 0
            if self._events is not None and name == self._events.pool:
                self._events.follow(keys, (getattr(extra_info, "extra_info", None) or {}).get("kv_event_metadata", {}))
        if count and name == _KV:
            size = count * pool.cache.layout.block_bytes
            self._samples[verb].append((count, size / 2**30 / (time.perf_counter() - began)))
        return [True] * count + [False] * (len(keys) - count)
