"""Stands for `vllm` in an engine's pod. It connects as the command asks, and obeys lines such as `save 7`."""

import json
import logging
import sys
from importlib.metadata import entry_points

from tests.support import Engine, chain

logging.basicConfig(level="INFO", format="%(levelname)s %(message)s")
config = json.loads(sys.argv[sys.argv.index("--kv-transfer-config") + 1])
assert config["kv_connector"] in entry_points(group="vllm.general_plugins").names and config["kv_role"] == "kv_both"
engine = Engine(blocks=32, piece_bytes=1 << 18)
with engine.connect(**config.get("kv_connector_extra_config", {})) as connector:
    for number, line in enumerate(sys.stdin):
        verb, name = line.split()
        moved = getattr(engine, verb)(connector, chain(32, int(name)))
        print(f"answer {number}: {json.dumps(dict(moved.by_tier))}", flush=True)
