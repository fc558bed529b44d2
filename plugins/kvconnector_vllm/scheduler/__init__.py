"""The part of the plugin that runs in vLLM's scheduler process, and decides what to load and save."""
