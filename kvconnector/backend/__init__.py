"""The contract between the core and a storage backend."""

from kvconnector.backend.interface import Backend
from kvconnector.backend.inventory import BlockCount, Health, Inventory
from kvconnector.backend.request import PrefetchHint, Request, Status
from kvconnector.backend.store_metrics import StoreMetrics
from kvconnector.keys.scope import Scope
from kvconnector.memory.gate import DeadlineExceeded
from kvconnector.memory.kernel import checksum
from kvconnector.telemetry.logs import printable
from kvconnector.telemetry.occupancy import Occupancy

__all__ = [
    "Backend",
    "BlockCount",
    "DeadlineExceeded",
    "Health",
    "Inventory",
    "Occupancy",
    "PrefetchHint",
    "Request",
    "Scope",
    "Status",
    "StoreMetrics",
    "checksum",
    "printable",
]
