"""Keeps packs of blocks as the objects of an S3 bucket."""

import io
import time
from collections.abc import Iterator, Sequence
from typing import Any

from kvconnector.keyvalue import PackedBackend
from kvconnector.settings import Settings
from kvconnector_s3.client import Client
from kvconnector_s3.download import CHUNK_BYTES, Download
from kvconnector_s3.errors import PastTheEnd, Unsupported

_PAGE_NAMES = 1000  # the most that S3 lists in one answer


class S3Backend(PackedBackend):
    """The bucket and prefix in KVC_S3_URL, reached as the AWS_* variables say."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._client = Client(settings)
        self._obstore, self._prefix = self._client.obstore, self._client.location.prefix
        self._has_conditional_put = True

    def describe(self) -> str:
        return str(self._client)

    def open_object(self, name: str, offset: int, size: int, seconds: float) -> io.RawIOBase:
        deadline, options = time.monotonic() + seconds, {"range": (offset, offset + size)}

        def get(store: Any) -> Any:
            return self._obstore.get(store, self._prefix + name, options=options).stream(CHUNK_BYTES)

        try:
            chunks = self._client.request(get, seconds)
        except PastTheEnd:
            chunks = iter(())
        return Download(self._client, chunks, deadline)

    def write_object(self, name: str, data: memoryview, seconds: float, *, replace: bool) -> None:
        """If the answer to a put is lost, the next try finds the name taken, and the core then reads what is there."""
        deadline, body = time.monotonic() + seconds, self._obstore.Bytes(data)  # no copy

        def put(mode: str) -> None:
            self._client.request(
                lambda store: self._obstore.put(store, self._prefix + name, body, mode=mode, use_multipart=False),
                deadline - time.monotonic(),
            )

        if not replace and self._has_conditional_put:
            try:
                return put("create")
            except Unsupported:
                self._has_conditional_put = False
        if not replace and self._exists(name, deadline - time.monotonic()):
            raise FileExistsError(name)
        return put("overwrite")

    def delete(self, names: Sequence[str], seconds: float) -> None:
        paths = [self._prefix + name for name in names]
        self._client.request(lambda store: self._obstore.delete(store, paths), seconds)

    def list_folders(self, folder: str, seconds: float) -> list[str]:
        listing = self._client.request(
            lambda store: self._obstore.list_with_delimiter(store, self._prefix + folder), seconds
        )
        return [f"{folder}{path.rpartition('/')[2]}/" for path in listing["common_prefixes"]]

    def list_object_sizes(self, folder: str, seconds: float) -> Iterator[tuple[str, int]]:
        last = None

        def next_page(store: Any) -> Any:  # each is a listing of its own, as one that has failed cannot go on
            return next(self._obstore.list(store, self._prefix + folder, offset=last, chunk_size=_PAGE_NAMES), [])

        while True:
            page = self._client.request(next_page, seconds)
            yield from ((each["path"].removeprefix(self._prefix), each["size"]) for each in page)
            if len(page) < _PAGE_NAMES:
                return
            last = page[-1]["path"]

    def close(self) -> None:
        self._client.close()
        super().close()

    def _exists(self, name: str, seconds: float) -> bool:
        try:
            self._client.request(lambda store: self._obstore.head(store, self._prefix + name), seconds)
        except FileNotFoundError:
            return False
        return True
