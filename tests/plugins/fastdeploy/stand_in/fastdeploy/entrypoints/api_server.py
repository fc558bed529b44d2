"""The server's main process. Each line of its input is a request, and each line of its output the answer.

As in FastDeploy, an option can be abbreviated or come from the file in --config, which here is JSON.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from fastdeploy.engine.async_llm import EngineServiceClient
from fastdeploy.engine.engine import LLMEngine


def serve(model, kvcache_storage_backend=None, quantization=None, routing_replay_config=None, **options):
    """Serve until the input ends. A program can call this with the options as keywords, as it can FastDeploy's LLM."""
    config = SimpleNamespace(
        model_config=SimpleNamespace(model=model, quantization=quantization),
        cache_config=SimpleNamespace(kvcache_storage_backend=kvcache_storage_backend, block_size=16),
        routing_replay_config=SimpleNamespace(**{"enable_routing_replay": False, **(routing_replay_config or {})}),
        load_config=SimpleNamespace(
            load_choices=options.get("load_choices", "default_v1"),
            dynamic_load_weight=options.get("dynamic_load_weight", False),
        ),
        plas_attention_config=SimpleNamespace(**options.get("plas_attention_config") or {}),
        tensor_parallel_size=options.get("tensor_parallel_size", 1),
        data_parallel_size=options.get("data_parallel_size", 1),
    )
    if os.environ.get("FD_ENABLE_ASYNC_LLM"):
        EngineServiceClient(config)._start_engine_process()
        time.sleep(500)
    (engine := LLMEngine(config)).start()
    time.sleep(600 if engine.dp_processed else 0)  # for the workers of the other ranks
    print('"ready"', flush=True)
    for line in sys.stdin:
        given = json.loads(line)
        print(json.dumps(getattr(engine.manager, given.pop("verb"))(**given)), flush=True)


def quantization(text):
    return json.loads(text) if text.startswith("{") else {"quantization": text}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(argument_default=argparse.SUPPRESS)
    for name in ("config", "model", "kvcache-storage-backend", "load-choices"):
        parser.add_argument(f"--{name}")
    parser.add_argument("--tensor-parallel-size", type=int)
    parser.add_argument("--data-parallel-size", type=int)
    parser.add_argument("--quantization", type=quantization)
    parser.add_argument("--routing-replay-config", type=json.loads)
    parser.add_argument("--dynamic-load-weight", action="store_true")
    flags = vars(parser.parse_args())
    serve(**(json.loads(Path(flags.pop("config")).read_text()) if "config" in flags else {}) | flags)
