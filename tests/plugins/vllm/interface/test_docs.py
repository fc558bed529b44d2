from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from kvconnector.settings import Settings
from kvconnector_vllm import register
from tests.test_docs import examples


def test_the_pages_example_names_this_connector_and_its_settings():
    (code,) = examples("vllm.md")
    config = eval(code, {"model": None, "LLM": lambda _, kv_transfer_config: KVTransferConfig(**kv_transfer_config)})
    register()
    assert KVConnectorFactory.get_connector_class(config).__name__ == "KVConnectorPlugin"
    assert Settings.load(**config.kv_connector_extra_config).backend == "local,mooncake"
