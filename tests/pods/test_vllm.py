"""Real vLLM in the production stack's pod. `make soak` runs this with the Python of vLLM's CPU build."""

import json

import pytest

from tests.pods.manifests import agent_pod, engine_pod

# What an image for CPUs would set. The pod's own command and variables are left as they are.
IMAGE = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # no process for a single worker, as on a GPU
    "TORCH_COMPILE_DISABLE": "1",
    "KVC_DECLINE_SLOW_HITS": "off",  # or the machine's load would decide what hits
}


def tiny_model(folder):
    import tokenizers
    import transformers

    from tests.plugins.vllm import models

    models.checkpoint(folder)
    words = tokenizers.models.WordLevel({str(number): number for number in range(models.VOCABULARY)}, "0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)
    for path in folder.iterdir():
        path.chmod(0o644)


@pytest.mark.slow
def test_one_vllm_pod_hits_what_another_saved(node, kubelet):
    pod, image = engine_pod(), node.volume(0o755)
    tiny_model(image / pod["containers"][0]["command"][2])  # a folder with the model's name goes before the Hub
    agent = kubelet.run(agent_pod(dram={"size": "256Mi"}, disk={"size": "1Gi"})).wait_until_started()
    first, second = (kubelet.run(pod, image, IMAGE, folder="/image").wait_until_started() for _ in range(2))
    body = json.dumps({"prompt": [3 + at % 97 for at in range(400)], "max_tokens": 8, "temperature": 0}).encode()
    before = first.shared_memory

    (computed,) = json.loads(first.request(8000, "/v1/completions", body))["choices"]
    assert first.metric(8000, "vllm:external_prefix_cache_hits_total") == 0
    assert first.shared_memory - before < 1 << 20
    assert first.stop() == 0
    (loaded,) = json.loads(second.request(8000, "/v1/completions", body))["choices"]

    assert second.metric(8000, "vllm:external_prefix_cache_hits_total") == 384
    assert loaded["text"] == computed["text"] != ""
    assert "dram 256.0 MiB in '/kv/dram/dram'" in second.log and agent.shared_memory >= 256 << 20
    assert [line for each in (agent, first, second) for line in each.warnings if "kvconnector" in line] == []
