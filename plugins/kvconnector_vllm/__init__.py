"""The vLLM plugin: `--kv-transfer-config '{"kv_connector":"kvconnector","kv_role":"kv_both"}'`."""

from contextlib import suppress

__all__ = ["register"]


def register() -> None:
    """Make the connector known to vLLM, which calls this in each of its processes. Calling it again is harmless."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    # MultiConnector finds the owner of a child's statistics by the name of its class.
    for name in ("kvconnector", "KVConnectorPlugin"):
        with suppress(ValueError):
            KVConnectorFactory.register_connector(name, "kvconnector_vllm.connector", "KVConnectorPlugin")
