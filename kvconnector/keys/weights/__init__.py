"""Digests of a model's weights, from checkpoint files or from tensors in memory."""
