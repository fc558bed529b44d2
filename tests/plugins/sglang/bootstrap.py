"""Importing this makes SGLang's cache controllers usable on a CPU, in a process that runs no server."""

import atexit
import gc
import importlib.abc
import importlib.machinery
import os
import queue
import sys
from unittest.mock import MagicMock

import torch
import transformers.utils


class _NoTorchvision(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """SGLang imports torchvision, of which there is no CPU build here, and never calls it."""

    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.startswith("torchvision") else None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


transformers.utils.is_torchvision_available()  # the answer is cached, so transformers keeps away from the stand-in
sys.meta_path.append(_NoTorchvision())
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)

# SGLang's modules make millions of objects, and each collection that goes over them takes a second or more.
gc.disable()
for module in ("mem_cache.hybrid_cache.hybrid_cache_controller", "server_args"):
    importlib.import_module(f"sglang.srt.{module}")
importlib.import_module("kvconnector_sglang.storage")
gc.freeze()
gc.enable()
atexit.register(gc.unfreeze)  # or Triton reports its frozen objects as leaks

# SGLang allocates no host pool, however small, unless 10 GiB would be left free.
sys.modules["sglang.srt.mem_cache.pool_host.base"].HICACHE_HOST_MEMORY_RESERVE_BYTES = 0


class _BriskQueue(queue.Queue):
    """A controller's threads poll their queues once a second, and stopping the controller waits for that."""

    def get(self, block=True, timeout=None):
        return super().get(block, 0.02 if timeout == 1 else timeout)


sys.modules["sglang.srt.managers.cache_controller"].Queue = _BriskQueue
