"""An example backend over one Valkey or Redis server at VALKEY_URL. For real use there is the `valkey` backend."""

from collections.abc import Iterator, Sequence

import redis
from pydantic import RedisDsn
from redis.backoff import NoBackoff
from redis.retry import Retry

from kvconnector.backend import Status
from kvconnector.keyvalue import KeyValueBackend
from kvconnector.settings import EnvSettings, Settings


class ExampleSettings(EnvSettings):
    valkey_url: RedisDsn = RedisDsn("redis://127.0.0.1:6379")


class ExampleBackend(KeyValueBackend):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        url = str(ExampleSettings.load(settings.env_file).valkey_url)
        # The core enforces the deadline. These limits only free a thread that it has given up on.
        limits = {"socket_timeout": settings.timeout, "socket_connect_timeout": settings.timeout}
        self.client = redis.Redis.from_url(url, retry=Retry(NoBackoff(), 1), **limits)

    def exists(self, names: Sequence[str], seconds: float) -> list[bool]:
        pipeline = self.client.pipeline(transaction=False)
        for name in names:
            pipeline.exists(name)
        return [bool(count) for count in pipeline.execute()]

    def get(self, names: Sequence[str], buffers: Sequence[memoryview], seconds: float) -> Iterator[Status]:
        for value, buffer in zip(self.client.mget(names), buffers, strict=True):
            if value is None:
                yield Status.MISS
            elif len(value) != len(buffer):
                yield Status.CORRUPT
            else:
                buffer[:] = value
                yield Status.OK

    def put(self, names: Sequence[str], buffers: Sequence[memoryview], seconds: float) -> list[Status]:
        try:
            self.client.mset(dict(zip(names, buffers, strict=True)))
        except redis.OutOfMemoryError:
            return [Status.FULL] * len(names)
        return [Status.OK] * len(names)

    def delete(self, names: Sequence[str], seconds: float) -> None:
        self.client.unlink(*names)

    def list_object_sizes(self, prefix: str, seconds: float) -> Iterator[tuple[str, int]]:
        cursor, seen = None, set()  # SCAN may give a name twice
        while cursor != 0:
            cursor, found = self.client.scan(cursor or 0, match=f"{prefix}*", count=1000)
            names = list(set(found) - seen)
            seen.update(names)
            pipeline = self.client.pipeline(transaction=False)
            for name in names:
                pipeline.strlen(name)
            # A length of 0 means that the value has been evicted meanwhile.
            yield from ((name.decode(), size) for name, size in zip(names, pipeline.execute(), strict=True) if size)

    def close(self) -> None:
        self.client.close()
        super().close()
