"""Implements vLLM's connector interface by passing each call on to the scheduler side or the worker side."""

from __future__ import annotations

import inspect
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole, SupportsHMA
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.logger import init_logger

from kvconnector.engine import log_through
from kvconnector_vllm.common.extra_config import settings_of
from kvconnector_vllm.common.metrics import Exporter, Stats
from kvconnector_vllm.messages import Report, Shard, Step
from kvconnector_vllm.ray_variables import forward_to_ray
from kvconnector_vllm.scheduler.hit_sources import hit_sources
from kvconnector_vllm.scheduler.side import SchedulerSide
from kvconnector_vllm.worker.side import WorkerSide

logger = init_logger("vllm.kvconnector")
log_through(logger)

# vLLM imports this module while it checks a configuration that names the connector, before it starts any actor.
forward_to_ray()


class KVConnectorPlugin(KVConnectorBase_V1, SupportsHMA):
    """The connector that vLLM constructs once in its scheduler and once in each worker.

    `kv_connector_extra_config` holds settings, with the same names as the keyword arguments of `kvconnector.connect`.
    """

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        enclosing = _enclosing_configs()
        self._nested = bool(enclosing)
        overrides = settings_of(vllm_config, is_worker=role == KVConnectorRole.WORKER, is_nested=self._nested)
        self._side: SchedulerSide | WorkerSide
        if role == KVConnectorRole.WORKER:
            self._side = self._worker = WorkerSide(vllm_config, kv_cache_config, overrides)
            return
        _recompute_failed_loads([vllm_config.kv_transfer_config, *enclosing][-1])
        # Before vLLM 0.33, sleep mode frees the cache's memory without telling the connector. No save may then outlast
        # its step.
        can_sleep = vllm_config.model_config.enable_sleep_mode
        awaits_saves = can_sleep and not hasattr(super(), "unregister_kv_caches")
        self._scheduler = SchedulerSide(
            vllm_config, kv_cache_config, overrides, nested=self._nested, awaits_saves=awaits_saves
        )
        self._side = self._scheduler

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def get_kv_connector_stats(self) -> Stats | None:
        # vLLM's scheduler calls this once for each step's output, which holds for no other method.
        return self._side.end_step()

    def shutdown(self) -> None:
        self._side.close()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats({"rows": list((data or {}).get("rows", ()))})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: list[str], per_engine_labelvalues: Any
    ) -> Exporter:
        return Exporter(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    # In the scheduler

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._scheduler.bind(kv_cache_manager)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Any]) -> None:
        if not self._nested:
            self._scheduler.store.add_shards(list(metadata.values()), wait=True)

    def on_new_request(self, request: Any) -> None:
        self._scheduler.arrive(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> dict[Any, int]:
        return hit_sources(self._scheduler.offered_by_tier(request), num_external_tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.admit(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        return self._scheduler.plan(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.take_reports(connector_output)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        # A save retains its own blocks, so vLLM need not delay freeing the request. It also means that no save's
        # completion is ever reported to vLLM for a request that it has already freed.
        return False, self._scheduler.finish(request)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished(request, block_ids)

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.jobs.retained.will_free_soon()

    def has_pending_push_work(self) -> bool:
        return bool(self._scheduler.jobs) or self._scheduler.store.awaits_workers

    def take_events(self) -> list[Any]:
        return self._scheduler.kv_events.take() if self._scheduler.kv_events else []

    def reset_cache(self) -> bool:
        self._scheduler.weights.reset()
        return True

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._worker.register(kv_caches)

    def unregister_kv_caches(self) -> None:
        self._worker.settle()

    def get_handshake_metadata(self) -> Shard | None:
        # MultiConnector gives its first child's handshake to all its children. Under it, the shard is therefore sent
        # only in the worker's first report.
        return None if self._nested else self._worker.shard

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.begin(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Do nothing. vLLM may call this only after the forward pass, so loads start with the step's metadata."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Do nothing, since a request is scheduled only after its whole load has ended."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        """Do nothing. All layers of a block are saved after the forward pass, so CUDA graphs need not be split."""

    def wait_for_save(self) -> None:
        self._worker.finish_computing()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return self._worker.results()

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_bad_blocks()

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.take_report()


def _enclosing_configs() -> list[Any]:
    """Return the configurations of the MultiConnectors that are constructing this connector, outermost last.

    They are found on the call stack, because a child gets a copy with only its own entry, while vLLM's scheduler takes
    its policy for failed loads from the outermost one.
    """
    configs, frame = [], inspect.currentframe()
    while frame is not None:
        if frame.f_code is MultiConnector.__init__.__code__:
            configs.append(frame.f_locals["vllm_config"].kv_transfer_config)
        frame = frame.f_back
    return configs


def _recompute_failed_loads(transfer_config: Any) -> None:
    if transfer_config.kv_load_failure_policy != "recompute":
        transfer_config.kv_load_failure_policy = "recompute"
        logger.info("kvconnector set kv_load_failure_policy to 'recompute', so that the store can fail no request.")
