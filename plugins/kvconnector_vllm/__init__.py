"""The vLLM plugin, which saves vLLM's KV cache to kvconnector and loads it back.

Start reading at `connector.py`, which passes vLLM's calls on to `scheduler/side.py` or `worker/side.py`. Those two talk
through the classes in `messages.py`. `key_scheme.py` has the rules for keys.
"""

import os
from contextlib import suppress

__all__ = ["register"]


def register() -> None:
    """Register the connector with vLLM, which calls this in each of its processes. Calling it again is harmless."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    # MultiConnector looks up a child connector's statistics by its class name, so that name is registered too.
    for name in ("kvconnector", "KVConnectorPlugin"):
        with suppress(ValueError):
            KVConnectorFactory.register_connector(name, "kvconnector_vllm.connector", "KVConnectorPlugin")
    # With some flags, the process that starts Ray's actors never imports the connector.
    if any(name.startswith("KVC_") for name in os.environ):
        from kvconnector_vllm.ray_variables import forward_to_ray

        forward_to_ray()
