"""Adapts to the constructors and calls of the SDK's different builds. All that is known of its API is in this file."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

from kvconnector_attentionstore.settings import AttentionStoreSettings, ShapeName

_LAYERS = (0,)  # the SDK is told that a record is one layer's K and V, whatever it holds


@dataclass(frozen=True)
class Library:
    """What was imported of `attentionstore_sdk`."""

    sdk: ModuleType
    error: type[Exception]
    hbm: Any
    mha: Any | None

    @classmethod
    def load(cls) -> Library:
        """Raises whatever importing the SDK does."""
        from attentionstore_sdk.api.common.common_pb2 import MEDIA_HBM
        from attentionstore_sdk.utils.err import AttentionStoreSDKError

        sdk = importlib.import_module("attentionstore_sdk.sdk")
        try:
            from attentionstore_sdk.client.client import AttentionType
        except ImportError:
            return cls(sdk, AttentionStoreSDKError, MEDIA_HBM, None)
        return cls(sdk, AttentionStoreSDKError, MEDIA_HBM, AttentionType.MHA)

    def shapes(self) -> list[ShapeName]:
        """Return the shapes whose names this build has, newest first."""
        present: dict[ShapeName, bool] = {"config": hasattr(self.sdk, "PodConfig"), "cuda": self.mha is not None}
        return [*(name for name in present if present[name]), "plain"]


@dataclass(frozen=True)
class Identity:
    """What one instance is constructed with. `half` is the size of a block's K, and of its V."""

    namespace: str
    pod_name: str
    model_version: str
    block_size: int
    half: int
    device_id: int
    dp_id: int


@dataclass(frozen=True)
class Records:
    """Where the blocks of one call lie: block i's K at `k + ids[i] * half`, and its V likewise."""

    k: int
    v: int
    ids: list[int]


class PositionalClient:
    """The two builds that FastDeploy calls. Their parameters' names are unknown, so arguments go by position."""

    def __init__(self, library: Library, who: Identity, cuda: bool, own: AttentionStoreSettings) -> None:
        self._library, self._block_size, self._cuda, self._own = library, who.block_size, cuda, own
        shard_id, shard_num = 0, 1  # the shard is part of the model version
        leading = (who.namespace, who.pod_name, who.model_version, shard_id, shard_num, len(_LAYERS), who.block_size)
        sizes = [who.half] * (2 if cuda else 1)
        options = (
            {"attention_type": library.mha, "enable_as_kv_rw": True, "gpu_count": own.sdk_gpu_count} if cuda else {}
        )
        self._sdk = library.sdk.AttentionStoreSDK(*leading, *sizes, who.device_id, who.dp_id, **options)

    def match(self, tokens: Sequence[int], start: int, timeout: float) -> Any:
        return self._sdk.match(self._tokens(tokens), start, timeout)

    def move(
        self, verb: Literal["read", "write"], tokens: Sequence[int], start: int, records: Records, timeout: float
    ) -> Any:
        options: dict[str, Any] = {}
        if self._cuda and verb == "read":
            options = {"remote_addrs": "" if self._own.sdk_refuses_none else None}
        elif self._cuda:
            options = {"h2h_copy": self._own.sdk_h2h_copy, "params": {} if self._own.sdk_refuses_none else None}
        call = getattr(self._sdk, verb)
        return call(
            list(_LAYERS), self._tokens(tokens), start, [records.k], [records.v], records.ids, timeout, **options
        )

    def report(self, tokens: Sequence[int], on_device: bool) -> None:
        before, after = (None, self._library.hbm) if on_device else (self._library.hbm, None)
        self._sdk.flush_token_index(list(_LAYERS), self._tokens(tokens), 0, before, after)

    def stop(self) -> None:
        """FastDeploy makes no such call, and only drops the instance."""

    def _tokens(self, tokens: Sequence[int]) -> Any:
        return self._library.sdk.Tokens(list(tokens), self._block_size)


class ConfigClient:
    """The newer build, which takes configuration objects and block hashes."""

    def __init__(self, library: Library, who: Identity, own: AttentionStoreSettings) -> None:
        self._names, self._block_size, self._h2h_copy = library.sdk, who.block_size, own.sdk_h2h_copy
        pod = library.sdk.PodConfig(
            namespace=who.namespace,
            pod_name=who.pod_name,
            model_version=who.model_version,
            device_id=who.device_id,
            dp_id=who.dp_id,
            gpu_count=own.sdk_gpu_count,
        )
        model = library.sdk.MHAConfig(
            layer_num=len(_LAYERS),
            shard_id=0,
            shard_num=1,
            block_token_size=who.block_size,
            k_bytes=who.half,
            v_bytes=who.half,
        )
        self._sdk = library.sdk.AttentionStoreSDK(pod, model, enable_as_kv_rw=True)

    def match(self, tokens: Sequence[int], start: int, timeout: float) -> Any:
        return self._sdk.match(self._names.MatchRequest(self._hashes(tokens, start), timeout=timeout))

    def move(
        self, verb: Literal["read", "write"], tokens: Sequence[int], start: int, records: Records, timeout: float
    ) -> Any:
        names = self._names
        common = {
            "blocks": names.BlockBatch(
                hash_ids=self._hashes(tokens, start), data_ids=records.ids, layer_ids=list(_LAYERS)
            ),
            "buffers": names.BufferBindings(k=[records.k], v=[records.v]),
            "timeout": timeout,
        }
        if verb == "read":
            return self._sdk.read(names.ReadRequest(**common, remote_addrs=()))
        return self._sdk.write(names.WriteRequest(**common, params={}, h2h_copy=self._h2h_copy))

    def report(self, tokens: Sequence[int], on_device: bool) -> None:
        """This build has no known call for it."""

    def stop(self) -> None:
        self._sdk.stop()

    def _hashes(self, tokens: Sequence[int], start: int) -> list[int]:
        return list(self._names.Tokens(list(tokens), self._block_size).hash_ids[start:])


Client = PositionalClient | ConfigClient


def construct(library: Library, shape: ShapeName, who: Identity, own: AttentionStoreSettings) -> Client:
    """Make an instance. A build of another shape raises `TypeError`."""
    if shape == "config":
        return ConfigClient(library, who, own)
    return PositionalClient(library, who, shape == "cuda", own)
