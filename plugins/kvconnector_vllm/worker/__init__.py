"""The part of the plugin that runs in each vLLM worker, and moves blocks between the KV cache and the store."""
