"""Implements FastDeploy's AttentionStore interface, which finds blocks by their tokens."""

import logging
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

import kvconnector as kvc
from kvconnector.settings import EnvSettings, Flag, Seconds, read_config_file
from kvconnector_fastdeploy import tensors
from kvconnector_fastdeploy.faults import never_raises
from kvconnector_fastdeploy.identity import served_model
from kvconnector_fastdeploy.launch import Launch
from kvconnector_fastdeploy.model_config import media_sign
from kvconnector_fastdeploy.shapes import BlockShape
from kvconnector_fastdeploy.updates import Updates

logger = logging.getLogger("kvconnector")


class _StartSettings(EnvSettings):
    as_namespace: str | None = None
    as_pod_name: str | None = None
    as_model_version: str | None = None
    fd_as_only_flush: Flag = False
    fd_pd_transfer_via_storage: Flag = False


class _WriteSettings(EnvSettings):
    as_write_total_timeout: Seconds | None = None
    as_write_slice_block_num: int = Field(default=100, ge=1)
    as_write_slice_timeout: Seconds = 10.0


def check_token_store(folder: Path) -> None:
    """Raise `ConfigError` if the environment, or the model in `folder`, rules out finding blocks by their tokens."""
    settings = _StartSettings.load()
    _WriteSettings.load()  # a bad value should stop the start, not every write
    if settings.fd_as_only_flush:
        raise kvc.ConfigError("FD_AS_ONLY_FLUSH moves no data, which kvconnector does not support: unset it")
    if settings.fd_pd_transfer_via_storage:
        raise kvc.ConfigError(
            "FD_PD_TRANSFER_VIA_STORAGE hands over a prompt's last, partial block, which attention_store cannot store: "
            "use --kvcache-storage-backend mooncake"
        )
    if sign := media_sign(folder):
        raise kvc.ConfigError(
            f"this model is multimodal (it has {sign!r}), and tokens alone cannot tell two images apart: "
            "use --kvcache-storage-backend mooncake, whose keys can"
        )


class TokenStore:
    """Replaces `AttentionStore` in a transfer process, and copies directly to and from the per-layer caches.

    `token_ids` always start at token 0, and `gpu_block_ids` at the call's start index. The counts that are returned are
    of blocks from that index on. One read and one write may be under way at once. Raises `ConfigError` for an
    unsupported launch.
    """

    def __init__(
        self,
        *,
        namespace: str = "default_ns",
        pod_name: str = "default_pod",
        model_version: str = "v0",
        shard_id: int = 0,
        shard_num: int = 1,
        layer_num: int = 1,
        block_token_size: int = 64,
        bytes_per_shard_layer_per_block: int = 1024,
        device_id: int = 0,
        dp_id: int | None = None,
        splitwise_role: str | None = None,
    ) -> None:
        settings, launch = _StartSettings.load(), Launch.read()
        launch.require()
        check_token_store(launch.folder)
        BlockShape.of(launch, shard_num).check_layers(layer_num, block_token_size, bytes_per_shard_layer_per_block)
        self._announced_blocks = launch.cache_shape[0] if launch.cache_shape else None
        self._layers, self._block_size, self._bytes = layer_num, block_token_size, bytes_per_shard_layer_per_block
        self._layout = launch.layout("layers", block_token_size, shard_id, shard_num)
        self._version_file = launch.folder / "version.yaml"
        self._version, self._outdated = self._weights_version(), False
        self._updates = Updates()
        self._last_query = threading.local()
        namespace, model_version = settings.as_namespace or namespace, settings.as_model_version or model_version
        # The attentionstore backend reads these variables too, and must see FastDeploy's defaults for them.
        pod_name = settings.as_pod_name or pod_name
        os.environ.update(
            AS_NAMESPACE=namespace, AS_POD_NAME=pod_name, AS_MODEL_VERSION=model_version, AS_DEVICE_ID=str(device_id)
        )
        model = served_model(launch, namespace=namespace, model_version=model_version, weights_version=self._version)
        blank = self._layout.blank([self._bytes] * 2 * layer_num)
        self._store = launch.connect(model, blank, "AttentionStore", shard_id, splitwise_role, dp_id)

    @never_raises
    def query(self, task_id: str, token_ids: Sequence[int], start_match_block_idx: int, timeout: float = 10.0) -> int:
        """Return how many consecutive blocks of `token_ids` are stored, from the start index on."""
        prefix = kvc.Prefix.from_tokens(token_ids, self._block_size)
        self._last_query.value = (task_id, prefix)
        if self._weights_changed():
            return 0
        return self._store.lookup(prefix, start=start_match_block_idx, timeout=timeout)

    def read(
        self,
        task_id: str,
        key_cache: Sequence[Any],
        val_cache: Sequence[Any],
        token_ids: Sequence[int],
        gpu_block_ids: Sequence[int],
        start_read_block_idx: int,
        timeout: float = 30.0,
    ) -> int:
        """Load blocks of `token_ids` into `gpu_block_ids`, and return how many leading ones were verified."""
        if not len(gpu_block_ids) or self._weights_changed():
            return 0
        prefix = self._prefix(task_id, token_ids).head(start_read_block_idx + len(gpu_block_ids))
        table = [None] * start_read_block_idx + list(gpu_block_ids)
        connector = self._connector(key_cache, val_cache, gpu_block_ids)
        return connector.load(prefix, table, start_read_block_idx, timeout=timeout).blocks

    def write(
        self,
        task_id: str,
        key_cache: Sequence[Any],
        val_cache: Sequence[Any],
        token_ids: Sequence[int],
        gpu_block_ids: Sequence[int],
        start_write_block_idx: int,
        timeout: float = 30.0,
    ) -> int:
        """Save `gpu_block_ids`, and return how many leading blocks are now stored.

        They are saved in slices, by the present values of the AS_WRITE_* variables.
        """
        if not len(gpu_block_ids) or self._weights_changed():
            return 0
        limits = _WriteSettings.load()
        deadline = time.monotonic() + (limits.as_write_total_timeout or timeout)
        prefix = kvc.Prefix.from_tokens(token_ids, self._block_size).head(start_write_block_idx + len(gpu_block_ids))
        table = [None] * start_write_block_idx + list(gpu_block_ids)
        connector, done = self._connector(key_cache, val_cache, gpu_block_ids), start_write_block_idx
        while done < len(prefix.keys) and time.monotonic() < deadline:
            head = prefix.head(done + limits.as_write_slice_block_num)
            done += connector.save(head, table, done, timeout=limits.as_write_slice_timeout).blocks
            if done < len(head.keys):
                break
        return done - start_write_block_idx

    def flush_token_index(
        self, task_id: str, token_ids: Sequence[int], start_block_idx: int, reside_in_gpu: bool
    ) -> None:
        """Accept FastDeploy's report that blocks are on the device or have left it, and do nothing.

        Only AttentionStore keeps such an index, and the `attentionstore` backend sends the same reports itself, after
        each read and write.
        """

    def close(self) -> None:
        """Finish the transfers in progress, and close the connector."""
        self._store.close()

    def _prefix(self, task_id: str, token_ids: Sequence[int]) -> kvc.Prefix:
        """Return the prefix for a read, from the same task's query if possible.

        FastDeploy truncates a read's tokens as if the read began at block 0, so they may be too few.
        """
        last: tuple[str | None, kvc.Prefix | None] = getattr(self._last_query, "value", (None, None))
        queried_id, queried = last
        whole = tuple(token_ids[: len(token_ids) // self._block_size * self._block_size])
        if queried is not None and queried_id == task_id and queried.token_ids[: len(whole)] == whole:
            return queried
        return kvc.Prefix.from_tokens(token_ids, self._block_size)

    def _connector(self, key_cache: Sequence[Any], val_cache: Sequence[Any], ids: Sequence[int]) -> kvc.Connector:
        """Describe the caches afresh for each call, since FastDeploy frees and reallocates them while it runs."""
        if not len(key_cache) == len(val_cache) == self._layers:
            raise ValueError(f"expected {self._layers} layers of K and V, not {len(key_cache)} and {len(val_cache)}")
        layers = [*key_cache, *val_cache]
        if (blocks := tensors.block_count(layers, self._bytes)) is None:
            blocks = self._announced_blocks or max(0, *ids) + 1
        addresses, sizes = [layer.data_ptr() for layer in layers], [self._bytes] * len(layers)
        return self._store.with_cache(self._layout.at(addresses, sizes, blocks, tensors.device(layers), layers))

    def _weights_version(self) -> str | None:
        return read_config_file(self._version_file, "the model folder") if self._version_file.exists() else None

    def _weights_changed(self) -> bool:
        """Say whether the weights were updated since the start, which stops all transfers.

        These calls carry no weights version, so after an update nothing says which weights computed a block.
        """
        if not self._outdated and (self._updates.happened or self._weights_version() != self._version):
            self._outdated = True
            logger.warning(
                "the weights or version.yaml have changed, so the store is left alone until a restart; "
                "--kvcache-storage-backend mooncake follows weight updates"
            )
        return self._outdated
