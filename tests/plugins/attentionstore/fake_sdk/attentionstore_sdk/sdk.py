"""The three shapes. A wrong number or name of arguments is a `TypeError`, as from any Python function."""

import hashlib
import os
from dataclasses import dataclass

from attentionstore_sdk import service
from attentionstore_sdk.api.common.common_pb2 import MEDIA_HBM
from attentionstore_sdk.client.client import _AttentionType
from attentionstore_sdk.service import Call, Instance, require


class Tokens:
    def __init__(self, token_ids, block_token_size, /):
        require(service.whole_numbers(token_ids, 1 << 31) and token_ids, "tokens must be a list of int32")
        self._ids, self._size, self._hashes, hasher = token_ids, block_token_size, [], hashlib.sha256()
        for end in range(block_token_size, len(token_ids) + 1, block_token_size):
            hasher.update(repr(token_ids[end - block_token_size : end]).encode())
            self._hashes.append(int.from_bytes(hasher.digest()[:8], "little"))
        if service.shape() == "config":
            self.hash_ids = self._hashes


class _Plain:
    def __init__(self, namespace, pod, version, shard, shards, layers, block_size, size, device, dp, /):
        self._who = Instance(namespace, pod, version, shard, shards, layers, block_size, size, size, device, dp)

    def match(self, tokens, start, timeout, /):
        return service.match(self._call("match", tokens, start, timeout))

    def read(self, layers, tokens, start, k, v, ids, timeout, /):
        return service.move(self._call("read", tokens, start, timeout), layers, k, v, ids)

    def write(self, layers, tokens, start, k, v, ids, timeout, /):
        return service.move(self._call("write", tokens, start, timeout), layers, k, v, ids)

    def flush_token_index(self, layers, tokens, start, before, after, /):
        require(layers == list(range(self._who.layer_num)), "layer_ids must list every layer")
        require({before, after} == {None, MEDIA_HBM}, "blocks either enter or leave the device")
        service.run(self._call("report", tokens, start, None, on_device=after == MEDIA_HBM), lambda: None)

    def _call(self, verb, tokens, start, timeout, **options):
        require(type(tokens) is Tokens and tokens._size == self._who.block_size, "Tokens of another block size")
        require(type(start) is int and 0 <= start < len(tokens._hashes), "the start lies beyond the tokens")
        return Call(verb, self._who, tokens._ids, start, timeout, tokens._hashes[start:], options=options)


class _Cuda(_Plain):
    def __init__(self, *leading, attention_type, enable_as_kv_rw, gpu_count):
        require((attention_type, enable_as_kv_rw) == (_AttentionType.MHA, True), "other options")
        if len(leading) != 11:
            raise TypeError("11 positional arguments are needed")
        self._who = Instance(*leading, gpu_count)

    def read(self, layers, tokens, start, k, v, ids, timeout, /, *, remote_addrs):
        require(remote_addrs == ("" if os.environ.get("FAKE_AS_REFUSES_NONE") else None), "remote_addrs")
        return super().read(layers, tokens, start, k, v, ids, timeout)

    def write(self, layers, tokens, start, k, v, ids, timeout, /, *, h2h_copy, params):
        service.require_host_copy(h2h_copy)
        require(params == ({} if os.environ.get("FAKE_AS_REFUSES_NONE") else None), "params")
        return super().write(layers, tokens, start, k, v, ids, timeout)


def _by_keyword(name, fields):
    namespace = {"__annotations__": dict.fromkeys(fields.split(), object)}
    return dataclass(frozen=True, kw_only=True)(type(name, (), namespace))


@dataclass(frozen=True)
class _MatchRequest:
    hash_ids: list
    timeout: float


_CONFIG_NAMES = {
    "PodConfig": _by_keyword("PodConfig", "namespace pod_name model_version device_id dp_id gpu_count"),
    "MHAConfig": _by_keyword("MHAConfig", "layer_num shard_id shard_num block_token_size k_bytes v_bytes"),
    "BufferBindings": _by_keyword("BufferBindings", "k v"),
    "BlockBatch": _by_keyword("BlockBatch", "hash_ids data_ids layer_ids"),
    "MatchRequest": _MatchRequest,
    "ReadRequest": _by_keyword("ReadRequest", "blocks buffers timeout remote_addrs"),
    "WriteRequest": _by_keyword("WriteRequest", "blocks buffers timeout params h2h_copy"),
}


class _Config:
    def __init__(self, pod, model, /, *, enable_as_kv_rw):
        require(enable_as_kv_rw is True, "reads and writes are not enabled")
        names = (pod.namespace, pod.pod_name, pod.model_version)
        sizes = (model.layer_num, model.block_token_size, model.k_bytes, model.v_bytes)
        self._who = Instance(*names, model.shard_id, model.shard_num, *sizes, pod.device_id, pod.dp_id, pod.gpu_count)

    def match(self, request, /):
        return service.match(Call("match", self._who, timeout=request.timeout, hash_ids=request.hash_ids))

    def read(self, request, /):
        require(request.remote_addrs == (), "remote_addrs")
        return self._move("read", request)

    def write(self, request, /):
        service.require_host_copy(request.h2h_copy)
        require(request.params == {}, "params")
        return self._move("write", request)

    def stop(self):
        service.stop(self._who)

    def _move(self, verb, request):
        call = Call(verb, self._who, timeout=request.timeout, hash_ids=request.blocks.hash_ids)
        blocks, buffers = request.blocks, request.buffers
        return service.move(call, blocks.layer_ids, buffers.k, buffers.v, blocks.data_ids)


def __getattr__(name):
    if name == "AttentionStoreSDK":
        return {"plain": _Plain, "cuda": _Cuda, "config": _Config}[service.shape()]
    if name in _CONFIG_NAMES and service.shape() == "config":
        return _CONFIG_NAMES[name]
    raise AttributeError(name)
