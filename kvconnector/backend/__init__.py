"""The contract between the core and a storage backend."""

from kvconnector.backend.interface import Backend
from kvconnector.backend.inventory import BlockCount, Health, Inventory
from kvconnector.backend.request import PrefetchHint, Request, Status
from kvconnector.keys.scope import Scope
from kvconnector.memory.gate import DeadlineExceeded
from kvconnector.memory.kernel import checksum
from kvconnector.telemetry.logs import printable

__all__ = [
    "Backend",
    "BlockCount",
    "DeadlineExceeded",
    "Health",
    "Inventory",
    "PrefetchHint",
    "Request",
    "Scope",
    "Status",
    "checksum",
    "printable",
]
