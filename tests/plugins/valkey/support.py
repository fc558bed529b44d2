"""What the tests of the valkey backend share."""

from contextlib import contextmanager

from kvconnector.backend import Scope
from kvconnector.keyvalue.objects import name_prefix
from tests.support import MODEL, Engine

MIB = 1 << 20


def large(blocks=2, mib=5):
    """An engine whose blocks have to be split."""
    return Engine(blocks, 1, mib * MIB)


def names_of(prefix, engine, model=MODEL):
    """The names of a chain's objects, from head to tail."""
    scope = Scope("default", model, None, engine.cache.layout)
    return [name_prefix("default") + key.hex() for key in scope.stored_keys(prefix.keys)]


def calls(server):
    """How often the server has run each command."""
    return {name.removeprefix("cmdstat_"): row["calls"] for name, row in server.client.info("commandstats").items()}


@contextmanager
def paused(servers):
    servers.pause()
    try:
        yield
    finally:
        servers.resume()
