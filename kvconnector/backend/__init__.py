"""The contract between the core and a storage backend."""

from kvconnector.backend.interface import Backend
from kvconnector.backend.request import Request, Status
from kvconnector.telemetry.logs import printable

__all__ = ["Backend", "Request", "Status", "printable"]
