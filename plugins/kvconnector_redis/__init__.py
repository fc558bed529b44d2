"""The `valkey` backend, also called `redis`: blocks in the Valkey or Redis server or cluster at VALKEY_URL."""

from kvconnector_redis.backend import ValkeyBackend

__all__ = ["ValkeyBackend"]
