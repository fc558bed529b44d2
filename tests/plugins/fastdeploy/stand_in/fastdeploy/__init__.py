"""A stand-in for FastDeploy.

Like it, this imports Paddle and the engine's cache manager, and then runs the plugins that FD_PLUGINS names while it is
still being imported. Paddle takes seconds to import, so without --paddle only its default dtype is imitated.
"""

import os
import sys
import traceback
from importlib.metadata import entry_points
from types import SimpleNamespace

import fastdeploy.cache_manager.prefix_cache_manager
import fastdeploy.utils  # noqa: F401

if "--paddle" in sys.argv:
    import paddle  # noqa: F401
else:
    _dtypes = ["float32"]
    sys.modules["paddle"] = SimpleNamespace(get_default_dtype=lambda: _dtypes[-1], set_default_dtype=_dtypes.append)

for entry in entry_points(group="fastdeploy.reasoning_parser_plugins"):
    if entry.name in os.environ.get("FD_PLUGINS", "").split(","):
        try:
            plugin = entry.load()
        except Exception:  # noqa: BLE001 - FastDeploy goes on without a plugin that it cannot import
            traceback.print_exc()
        else:
            plugin()
