"""Finds in Mooncake's log why its client did not start, and which setting is to blame."""

import re
from typing import NamedTuple

_GLOG_PREFIX = re.compile(r"[IWEF]\d{4,8} [\d:.]+ +\d+ [^\]]+\] ")
_ABORT = re.compile(r"F\d{4,8} |what\(\): ")
_ERROR = re.compile(r"E\d{4,8} (?!.*Local segment descriptor not found)")  # that one comes in every good start too


class Blame(NamedTuple):
    """A line of Mooncake's, the argument of `setup` that causes it, and what to do."""

    pattern: str
    argument: str
    setting: str
    remedy: str
    is_final: bool = True  # trying again with the same settings cannot help


_METADATA = "metadata_server", "MOONCAKE_METADATA_SERVER"
_PROTOCOL = "protocol", "MOONCAKE_PROTOCOL"
_REBUILD = "or a build of Mooncake that supports it"
_BLAMES = (
    Blame("Unable to find metadata storage plugin", *_METADATA, f"use P2PHANDSHAKE, http:// or etcd://, {_REBUILD}"),
    Blame("Invalid HA backend entry", "master_server_addr", "MOONCAKE_MASTER", f"use host:port or etcd://, {_REBUILD}"),
    Blame("Unsupported transport|unsupported_protocol", *_PROTOCOL, f"use tcp or rdma, {_REBUILD}"),
    Blame("MC_CXL_DEV_SIZE not set", *_PROTOCOL, "set MC_CXL_DEV_SIZE"),
    Blame(
        "Failed to allocate segment memory",
        "global_segment_size",
        "MOONCAKE_GLOBAL_SEGMENT_SIZE",
        "give less memory to the pool",
        is_final=False,
    ),
    Blame("Failed to set location of", *_METADATA, "check the metadata server and its address", is_final=False),
    Blame(
        "No master is available",
        "master_server_addr",
        "MOONCAKE_MASTER",
        "start mooncake_master with --enable_ha, and with the --cluster_id that MC_STORE_CLUSTER_ID gives",
        is_final=False,
    ),
)


class Causes:
    """Keeps the lines that matter. The last one rarely does: it is a stack frame, or a count of retries."""

    def __init__(self) -> None:
        self.blame: Blame | None = None
        self._blamed = self._abort = self._first_error = self._last = ""

    @property
    def line(self) -> str:
        """The line that best says what went wrong."""
        return self._blamed or self._abort or self._first_error or self._last or "the process printed nothing"

    @property
    def last_words(self) -> str:
        """The line with which the process aborted, if it did."""
        return self._abort

    def read(self, line: str) -> None:
        self._last = text = _GLOG_PREFIX.sub("", line, 1)
        if _ABORT.match(line):
            self._abort = self._abort or text
        elif _ERROR.match(line):
            self._first_error = self._first_error or text
        if line[:1] in "EF" and (blame := next((blame for blame in _BLAMES if re.search(blame.pattern, text)), None)):
            self._blamed, self.blame = text, blame
