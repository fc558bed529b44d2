"""Waits for the pool to have memory before a worker joins it, as SGLang's `check_server` asks."""

import http.client
import time
from contextlib import closing, suppress

from kvconnector import BackendUnavailable
from kvconnector_mooncake import addresses
from kvconnector_mooncake.settings import MooncakeSettings, logger

_PATIENCE = 600.0
_PAUSE, _TO_ANSWER = 1.0, 3.0


def await_pool(settings: MooncakeSettings) -> None:
    """Return once the master lists a segment, if the settings ask for that. Raises `BackendUnavailable` at last."""
    if not settings.awaits_pool or not (address := settings.metrics_address()) or _has_segment(*address):
        return
    server, deadline = addresses.join(*address), time.monotonic() + _PATIENCE
    logger.info("check_server is on, so this worker waits for the Mooncake master at %s to list a segment", server)
    while not _has_segment(*address):
        if time.monotonic() >= deadline:
            raise BackendUnavailable(
                f"the Mooncake master at {server} listed no segment within {_PATIENCE:g} s: start it and a process "
                "that gives it memory, correct master_metrics_port, or turn check_server off"
            )
        time.sleep(_PAUSE)


def _has_segment(host: str, port: int) -> bool:
    connection = http.client.HTTPConnection(host, port, timeout=_TO_ANSWER)
    with suppress(OSError, UnicodeError, http.client.HTTPException), closing(connection):
        connection.request("GET", "/get_all_segments")
        with connection.getresponse() as page:
            return page.status == http.HTTPStatus.OK and bool(page.read(256).strip())
    return False
