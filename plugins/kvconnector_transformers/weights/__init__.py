"""Computes the model identity of a model in memory, however its weights are held."""
