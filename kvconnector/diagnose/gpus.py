"""Finds out for `kvconnector doctor` which copy path an engine would get on this machine's GPUs."""

import importlib.util
import os
from contextlib import closing
from typing import NamedTuple

from kvconnector.memory.host import HostCopy
from kvconnector.settings import Settings
from kvconnector.telemetry.metrics import Metrics

DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # of NVIDIA, of AMD, and under WSL


class Trial(NamedTuple):
    device: str
    name: str
    path: str
    problem: str | None  # why no faster path is used


def try_first(settings: Settings) -> Trial | None:
    """Try the first visible GPU, if any. The others are left alone, as a context takes memory on each."""
    if not (any(map(os.path.exists, DEVICE_FILES)) and importlib.util.find_spec("torch")):
        return None  # without importing torch, which takes seconds
    from kvconnector.memory.gpu import cuda, paths

    if not (found := cuda.first()):
        return None
    runtime, name = found
    with closing(HostCopy(1)) as host, closing(paths.Gpu(runtime, host, settings, Metrics())) as gpu:
        path = gpu.warm_up()
    device = str(runtime.device)
    return Trial(device, name, path.value, paths.describe(device, path, gpu.failures) if gpu.failures else None)
