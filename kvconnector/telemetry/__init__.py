"""Logs, Prometheus metrics, and the server for the metrics."""
