"""Adds the servers' memory and eviction policy to what the commands know of any key-value store."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from kvconnector import ConfigError
from kvconnector.backend import BlockCount, Health, Inventory, Scope, Status


@dataclass(frozen=True)
class Memory:
    """What INFO says of one primary. A `limit` of 0 means none."""

    address: str
    used: int
    limit: int
    policy: str

    @classmethod
    def parse(cls, address: str, info: str) -> "Memory":
        fields = dict(line.split(":", 1) for line in info.splitlines() if ":" in line)
        used, limit = (int(fields.get(name, 0)) for name in ("used_memory", "maxmemory"))
        return cls(address, used, limit, fields.get("maxmemory_policy", "unknown"))

    def problem(self) -> str | None:
        if not self.limit:
            return "no maxmemory, so blocks are never evicted and memory runs out: set it, with the policy allkeys-lru"
        if self.policy == "noeviction" or self.policy.startswith("volatile-"):  # blocks have no expiry
            return f"maxmemory-policy {self.policy}, which never evicts a block, so saves will fail: set allkeys-lru"
        if self.policy == "allkeys-random":
            return "maxmemory-policy allkeys-random, which breaks every stored prompt once it is full: set allkeys-lru"
        return None


class ValkeyInventory(Inventory):
    """Leaves the questions about blocks to `blocks`, and answers those about room from `read_memory`."""

    def __init__(self, blocks: Inventory, read_memory: Callable[[], Sequence[Memory]]) -> None:
        super().__init__(blocks.tier)
        self._blocks, self._read_memory = blocks, read_memory

    def usage(self) -> Iterable[BlockCount]:
        return self._blocks.usage()

    def verify(self, drop: bool) -> Iterable[BlockCount]:
        return self._blocks.verify(drop)

    def verify_keys(self, scope: Scope, keys: Sequence[bytes]) -> Sequence[Status]:
        return self._blocks.verify_keys(scope, keys)

    def expire(self) -> Iterable[BlockCount]:
        return self._blocks.expire()

    def capacity(self) -> int | None:
        return health.capacity_bytes if (health := self.health()) else None

    def health(self) -> Health | None:
        with suppress(ConfigError):  # the user may not run INFO, which no engine needs
            return self._health(self._read_memory())
        return None

    def _health(self, primaries: Sequence[Memory]) -> Health:
        troubled: dict[str, list[str]] = {}
        for memory in primaries:
            if problem := memory.problem():
                troubled.setdefault(problem, []).append(memory.address)
        warnings = [f"{self.tier} at {', '.join(addresses)} has {problem}" for problem, addresses in troubled.items()]
        used = sum(memory.used for memory in primaries)
        if not all(memory.limit for memory in primaries):
            return Health(used, warnings=warnings)
        free = sum(max(0, memory.limit - memory.used) for memory in primaries)
        return Health(used, sum(memory.limit for memory in primaries), free, warnings)
