"""A stand-in for FastDeploy. Like it, this runs the plugins that FD_PLUGINS names while it is still being imported."""

import os
from importlib.metadata import entry_points

for entry in entry_points(group="fastdeploy.reasoning_parser_plugins"):
    if entry.name in os.environ.get("FD_PLUGINS", "").split(","):
        entry.load()()
