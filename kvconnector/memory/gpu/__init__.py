"""The copy path for a KV cache in GPU memory."""
