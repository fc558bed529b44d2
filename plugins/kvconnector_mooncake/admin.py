"""Lists objects through the HTTP server of `mooncake_master`, because Mooncake's client has no call for that.

These requests, unlike the client's, take no lease on an object, so counting does not change what is evicted.
"""

import http.client
import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from kvconnector import BackendUnavailable
from kvconnector.backend import printable
from kvconnector_mooncake import addresses

REMEDY = (
    "set MOONCAKE_MASTER_METRICS_HOST and MOONCAKE_MASTER_METRICS_PORT to where the master's --metrics_host and "
    "--metrics_port can be reached"
)
_NAMES_A_QUERY = 128
_LONGEST_LINE = 1 << 16
# Where the master's answer lists each kind of replica, and what it calls a replica's size there.
_SIZE_FIELDS = {
    "values": "size_",
    "disk_values": "object_size",
    "local_disk_values": "object_size",
    "nof_values": "size_",
}


class AdminServer:
    """The master's HTTP server. Every method raises `BackendUnavailable` if it does not answer as a master does."""

    def __init__(self, host: str, port: int, seconds: float) -> None:
        self.address = addresses.join(host, port)
        self._host, self._port, self._seconds = host, port, seconds

    def list_sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        """Yield the name and size of each object whose name is `prefix` followed by letters and digits."""
        with self._get("/get_all_keys") as page:
            lines = (
                line.decode("ascii", "replace").strip() for line in iter(lambda: page.readline(_LONGEST_LINE), b"")
            )
            # All are read first, as the master may close a connection that waits while blocks are being verified.
            names = iter([name for name in lines if name.startswith(prefix) and name[len(prefix) :].isalnum()])
            if page.length:
                raise http.client.IncompleteRead(b"", page.length)
        while some := list(itertools.islice(names, _NAMES_A_QUERY)):
            yield from self.sizes(some).items()

    def sizes(self, names: Sequence[str]) -> dict[str, int]:
        """Return the size of each of `names` that is stored. The names must need no escaping in a URL."""
        with self._get("/batch_query_keys?keys=" + ",".join(names)) as page:
            found = {name: _size(entry) for name, entry in json.load(page)["data"].items()}
        return {name: size for name, size in found.items() if size is not None}

    @contextmanager
    def _get(self, path: str) -> Iterator[http.client.HTTPResponse]:
        """Not `urllib`, which would follow a proxy variable or a redirect to an address that nobody configured."""
        try:
            with closing(http.client.HTTPConnection(self._host, self._port, timeout=self._seconds)) as connection:
                connection.request("GET", path)
                with connection.getresponse() as page:
                    if page.status != http.HTTPStatus.OK:
                        raise OSError(f"HTTP status {page.status}")
                    yield page
        except (AttributeError, KeyError, OSError, TypeError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or printable(error)
            raise BackendUnavailable(
                f"its blocks are listed by the master's HTTP server, which gave no list at {self.address} "
                f"({cause}): {REMEDY}"
            ) from error


def _size(entry: dict[str, Any]) -> int | None:
    sizes = (int(replica[field]) for kind, field in _SIZE_FIELDS.items() for replica in entry.get(kind) or ())
    return next(sizes, None)
