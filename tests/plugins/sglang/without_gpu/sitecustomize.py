"""With this folder on PYTHONPATH, an unmodified SGLang server runs its hierarchical cache on a CPU.

It replaces only what needs a GPU or is not installed, in each of the server's processes, and nothing of kvconnector.
"""

import ctypes
import gc
import importlib.machinery
import sys
from unittest.mock import MagicMock

gc.set_threshold(1_000_000)  # SGLang's imports make millions of objects, and collecting among them is slow


def to_host(layers, host, device_slots, host_slots, token_bytes):
    """Copy tokens from the device's layers, given by address, to a `page_first` buffer."""
    for device_slot, host_slot in zip(device_slots.tolist(), host_slots.tolist(), strict=True):
        for layer, address in enumerate(layers.tolist()):
            ctypes.memmove(host[host_slot, layer].data_ptr(), address + device_slot * token_bytes, token_bytes)


def to_device(host, layer, host_slots, device, device_slots):
    device.index_copy_(0, device_slots, host[host_slots, layer].view(device.dtype))


def mha_to_host(*, src_k_layers, dst_k, src_v_layers, dst_v, src_indices, dst_indices, item_size, **_):
    to_host(src_k_layers, dst_k, src_indices, dst_indices, item_size)
    to_host(src_v_layers, dst_v, src_indices, dst_indices, item_size)


def mha_to_device(*, src_k, dst_k, src_v, dst_v, src_indices, dst_indices, layer_id, **_):
    to_device(src_k, layer_id, src_indices, dst_k, dst_indices)
    to_device(src_v, layer_id, src_indices, dst_v, dst_indices)


def mla_to_host(*, src_layers, dst, src_indices, dst_indices, item_size, **_):
    to_host(src_layers, dst, src_indices, dst_indices, item_size)


def mla_to_device(*, src, dst, src_indices, dst_indices, layer_id, **_):
    to_device(src, layer_id, src_indices, dst, dst_indices)


def leave_unpinned(*_, **__):
    pass


def ignore_pinning(torch):
    """LoRA asks for pinned tensors, which torch cannot make without an accelerator."""
    torch.Tensor.pin_memory = lambda tensor: tensor
    for name in ("tensor", "zeros"):
        make = getattr(torch, name)
        setattr(torch, name, lambda *given, pin_memory=False, _make=make, **named: _make(*given, **named))


def attend_to_latents(module):
    """SGLang's plain PyTorch attention can run MLA only on the latents, which it otherwise does only with a prefix."""
    module.AttentionBackendRegistry.register("torch_native", module._dispatch_mla_subtype)


def setting(**names):
    return lambda module: vars(module).update(names)


# What to do with each module, once it has been imported.
SUBSTITUTES = {
    "sglang.srt.layers.rotary_embedding.base": setting(_is_cpu=True),  # otherwise it imports vLLM's kernel
    "sglang.srt.mem_cache.pool_host.base": setting(HICACHE_HOST_MEMORY_RESERVE_BYTES=0),  # otherwise 10 GiB stay free
    "sglang.srt.mem_cache.pool_host.common": setting(
        _cuda_host_register=leave_unpinned, _cuda_host_unregister=leave_unpinned
    ),
    "sglang.srt.mem_cache.pool_host.mha": setting(
        transfer_kv_all_layer_lf_pf=mha_to_host, transfer_kv_per_layer_pf_lf=mha_to_device
    ),
    "sglang.srt.mem_cache.pool_host.mla": setting(
        transfer_kv_all_layer_mla_lf_pf=mla_to_host, transfer_kv_per_layer_mla_pf_lf=mla_to_device
    ),
    "sglang.srt.models.deepseek_common.attention_backend_handler": attend_to_latents,
    "torch": ignore_pinning,
}
# SGLang imports these for images, which no test sends.
UNUSED = ("torchvision", "sglang.srt.multimodal.exact_gpu_image_preprocess")


class SubstitutingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        SUBSTITUTES[self.name](module)


class MockLoader:
    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


class Finder:
    def find_spec(self, name, path, target=None):
        if name in SUBSTITUTES:
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            spec.loader = SubstitutingLoader(name, spec.origin)
            return spec
        # transformers must go on finding no torchvision when it probes for it, or it would use the mock.
        if name.startswith(UNUSED) and sys._getframe(2).f_globals["__name__"] != "importlib.util":
            return importlib.machinery.ModuleSpec(name, MockLoader(), is_package=True)
        return None


sys.meta_path.insert(0, Finder())
