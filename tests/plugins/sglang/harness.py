"""SGLang's real pools and controllers, driven as its scheduler drives them, with known bytes for every page key."""

import tests.plugins.sglang.bootstrap  # noqa: F401

# isort: split
import hashlib
import json
import threading
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np
import torch
from safetensors.torch import save_file
from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle
from sglang.srt.mem_cache.device_pool_info import (
    IndexKeyBufferInfo,
    IndexKeyLayout,
    MambaStateBufferInfo,
    MLASplitBuffers,
)
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolTransfer
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.pool_host.group import HostPoolGroup, PoolEntry
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import get_mha_host_pool_cls
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.runtime_context import get_context, get_parallel

PAGE = 16
WINDOW = 3  # pages
PATIENCE = 120
OURS = {
    "backend_name": "kvconnector",
    "module_path": "kvconnector_sglang",
    "class_name": "KVConnectorStorage",
    "interface_v1": 1,
}


def save_model(folder, seed=0):
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    save_file({"w": torch.rand(64, 64, generator=torch.Generator().manual_seed(seed))}, folder / "model.safetensors")
    return str(folder)


def tokens(pages, name=0, page=PAGE):
    return list(range(name << 20, (name << 20) + pages * page))


def kv_pools(kind="mha", layout="page_first", dtype="bfloat16", pages=160, page=PAGE, layers=3, heads=2, dim=8, **more):
    """A device pool, here in CPU memory, and its host pool."""
    common = {"layer_num": layers, "device": "cpu", "enable_memory_saver": False}
    host = {"pin_memory": False, "device_capacity_tokens": page, "start_layer": 0, "end_layer": layers}
    host |= {"host_token_capacity": pages * page, "io_backend": "direct"}
    if kind == "mla":
        device = MLATokenToKVPool(
            page, page, getattr(torch, dtype), kv_lora_rank=4 * dim, qk_rope_head_dim=dim, **common
        )
        info = device.get_device_pool_infos()[0].buffer_info
        if layout.endswith("kv_split"):  # an Ascend layout, whose device pool cannot be built here
            k, v = (torch.zeros(layers, 2, page, 1, width, dtype=info.dtype) for width in (4 * dim, dim))
            no_index = {"index_k": None, "index_scales": None, "index_layer_indices": (), "index_width": 0}
            split = MLASplitBuffers(k=k, v=v, k_width=4 * dim, v_width=dim, **no_index)
            info = msgspec.structs.replace(info, buffers=split)
        return device, MLATokenToKVPoolHost(info, 1, 0, page, layout, target_layer_num=layers, **host)
    device = MHATokenToKVPool(page, page, getattr(torch, dtype), heads, dim, enable_alt_stream=False, **common, **more)
    info = device.get_device_pool_infos()[0].buffer_info
    return device, get_mha_host_pool_cls(info)(info, 1, 0, page, layout, **host)


def side_pool(name, pages):
    if name == "mamba":
        info = MambaStateBufferInfo(temporal=torch.zeros(2, 8, 2, 4, 4), conv=(torch.zeros(2, 8, 6, 3).bfloat16(),))
        return MambaPoolHost(info, 8, 0, device_capacity=8, pin_memory=False, layout="page_first_direct")
    if name == "indexer":
        form = IndexKeyLayout.PAGED_FP8_KEYS_WITH_SCALES
        buffers = (torch.zeros(2, form.page_bytes(PAGE), dtype=torch.uint8),)
        info = IndexKeyBufferInfo(page_size=PAGE, buffers=buffers, compress_ratio=1, key_layout=form)
        geometry = {"num_host_pages": pages, "transfer_page_size": PAGE, "layout": "page_first_direct"}
        placing = {"buffer_device": "cpu", "dtype": torch.uint8, "pin_memory": False, "io_backend": "direct"}
        return DSAIndexerPoolHost(info, layer_mapping={0: 0}, target_device_layer_num=1, **geometry, **placing)
    return kv_pools(pages=pages)[1]  # the very form of the main pool, so that only its name keeps it apart


def _parts(host, slot):
    """Views of a page's K and V, for the pools that have no accessor for a whole page."""
    page = slot // host.page_size
    if host.layout.endswith("kv_split"):
        return [part.select(host.layout.startswith("layer") * 1, page) for part in (host.k_buffer, host.v_buffer)]
    if type(host).__name__.startswith("Asymmetric"):
        return [part[slot : slot + host.page_size] for part in (host.k_buffer, host.v_buffer)]
    return None


def read_page(host, slot):
    """Go through the pool's tensors, which shares nothing with the addresses that the plugin works out."""
    return torch.cat([part.flatten().view(torch.uint8) for part in _parts(host, slot) or [host.get_data_page(slot)]])


def write_page(host, slot, content):
    if parts := _parts(host, slot):
        for part, piece in zip(parts, content.split([part.nbytes for part in parts]), strict=True):
            part.copy_(piece.view(part.dtype).view(part.shape))
    else:
        host.set_from_flat_data_page(slot, content.view(host.get_dummy_flat_data_page().dtype))


@contextmanager
def serving(model, *, rank=0, ranks=1, stage=0, stages=1, sides=(), options=None, logical=False, **pools):
    """One rank of a server. `options` are server arguments; `backend` and `extra` choose the storage.

    `made` is a device pool and a host pool to use. Without it, the other keywords go to `kv_pools`.
    """
    backend, extra = pools.pop("backend", "dynamic"), dict(pools.pop("extra", OURS))
    with get_context().override_server_args(device="cpu", model_path=str(model), **(options or {})):
        parallel = {"pp_rank": stage, "pp_size": stages, "attn_dcp_size": 1, "attn_dcp_rank": 0}
        for group in ("tp", "attn_tp", "moe_tp"):
            parallel |= {f"{group}_rank": rank, f"{group}_size": ranks}
        get_parallel().override_permanently(**parallel)
        device, host = pools.get("made") or kv_pools(**pools)
        anchor = LogicalHostPool(host.size, host.page_size, host.layout) if logical else host
        hosts = {"kv": anchor} | {name: side_pool(name, host.page_num) for name in sides}
        allocator = PagedTokenToKVPoolAllocator(host.page_size, host.page_size, device.dtype, "cpu", device, False)
        entries = [PoolEntry(name, pool, device, lambda layer: layer, name == "kv") for name, pool in hosts.items()]
        controller = (HybridCacheController if sides else HiCacheController)(
            allocator,
            HostPoolGroup(entries) if sides else host,
            host.page_size,
            torch.distributed.group.WORLD,
            threading.Event(),
            io_backend="direct",
            storage_backend=backend,
            model_name=str(model),
            storage_backend_extra_config=extra,
        )
        try:
            # The heads of MLA pages are not split, so only there do ranks compute the same bytes.
            whole = {"kv", "indexer"} if pools.get("kind") == "mla" else set()
            yield Rank(controller, hosts, {name: (stage, None if name in whole else rank) for name in hosts})
        finally:
            controller.detach_storage_backend()


class Rank:
    def __init__(self, controller, hosts, shards):
        self.controller, self.hosts, self.shards = controller, hosts, shards
        self.storage, self.page = controller.storage_backend, controller.page_size
        self.hybrid = len(hosts) > 1
        self.random = np.random.default_rng()

    def keys(self, token_ids):
        return get_storage_hash_str(token_ids, None, page_size=self.page)

    def slots(self, pool, pages):
        """Whole pages of a host pool, in an order that no other call shares."""
        host = self.hosts[pool]
        ids = torch.from_numpy(self.random.permutation(host.size // host.page_size)[:pages])
        return (ids[:, None] * host.page_size + torch.arange(host.page_size)).flatten()

    def content(self, pool, key):
        size = len(read_page(self.hosts[pool], 0))
        seed = hashlib.sha256(repr((pool, key, self.shards[pool])).encode()).digest()
        return torch.from_numpy(np.random.default_rng(list(seed)).integers(0, 256, size, dtype=np.uint8))

    def pages(self, pool, keys, slots):
        """Pair keys with first slots. A logical pool has slots and no pages."""
        host = self.hosts.get(pool)
        has_pages = host is not None and not isinstance(host, LogicalHostPool)
        return zip(keys, slots[:: host.page_size].tolist(), strict=False) if has_pages else ()

    def compute(self, pool, keys, slots=None):
        slots = self.slots(pool, len(keys)) if slots is None else slots
        for key, slot in self.pages(pool, keys, slots):
            write_page(self.hosts[pool], slot, self.content(pool, key))
        return slots

    def scribbled(self, pool, pages):
        return self.compute(pool, [f"scribble {page}" for page in range(pages)])

    def check(self, pool, keys, slots):
        for key, slot in self.pages(pool, keys, slots):
            assert torch.equal(read_page(self.hosts[pool], slot), self.content(pool, key))

    def side_transfers(self, keys, fill, without=()):
        transfers = []
        for name in sorted(self.hosts.keys() - {"kv", *without}):
            if name == "indexer":
                transfers.append(PoolTransfer(name, keys=keys, indices_from_pool="kv"))
            else:
                last = keys[-1:] if name == "mamba" else keys[-WINDOW:]
                transfers.append(PoolTransfer(name, fill(name, last), None, last, PoolHitPolicy.TRAILING_PAGES))
        return transfers

    def backup(self, token_ids, without=()):
        """Compute the pages, have the backup thread store them, and return how many it did."""
        keys = self.keys(token_ids)
        slots = self.compute("indexer", keys, self.compute("kv", keys))
        more = {"extra_pools": self.side_transfers(keys, self.compute, without)} if self.hybrid else {}
        return self.write(token_ids, keys, slots, **more)

    def write(self, token_ids, keys, slots, **more):
        self.controller.write_storage(slots, token_ids, keys, prefix_keys=[], **more)
        return self.controller.ack_backup_queue.get(timeout=PATIENCE).completed_tokens // self.page

    def query(self, token_ids):
        """Have the prefetch thread ask the store, and return its operation."""
        if self.hybrid:
            sides = self.side_transfers(self.keys(token_ids), lambda pool, keys: self.scribbled(pool, len(keys)))
            self.controller.prefetch(CacheRequestHandle("request", 0), token_ids, prefix_keys=[], extra_pools=sides)
        else:
            self.controller.prefetch("request", token_ids, prefix_keys=[])
        return self.controller.prefetch_hit_queue.get(timeout=PATIENCE)

    def read(self, operation, slots):
        """Have the I/O thread fetch what `query` found. Return the pages of the main pool, and of each side pool."""
        operation.host_indices, pages, sides = slots, 0, {}
        self.controller.prefetch_buffer.put(operation)
        while not (ack := self.controller.ack_prefetch_queue.get(timeout=PATIENCE)).completed_req:
            pages = pages if ack.completed_tokens is None else ack.completed_tokens // self.page
            sides |= ack.pool_hits or {}
        return pages, sides

    def fetch(self, operation):
        """Read into scribbled pages, check each one that is vouched for, and return how many are usable."""
        keys = operation.hash_value
        if not keys:
            return 0
        slots = self.compute("indexer", range(len(keys)), self.scribbled("kv", len(keys)))
        pages, sides = self.read(operation, slots)
        for pool in ("kv", "indexer"):
            self.check(pool, keys[:pages], slots)
        for transfer in operation.pool_transfers if self.hybrid else ():
            if transfer.name != "indexer":
                self.check(transfer.name, transfer.keys[: sides.get(transfer.name, 0)], transfer.host_indices)
                pages = pages if sides.get(transfer.name) == len(transfer.keys) else 0
        return pages

    def prefetch(self, token_ids):
        return self.fetch(self.query(token_ids))
