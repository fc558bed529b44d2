"""A state machine that holds two clients of one store to a model of what has been saved."""

import itertools
from collections.abc import Iterator, Sequence

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from kvconnector import Prefix
from kvconnector.testing import faults
from kvconnector.testing.client import BLOCK, Client

_LONGEST = 5
_SETTINGS = settings(
    max_examples=15,
    stateful_step_count=20,
    derandomize=True,
    deadline=None,
    database=None,
    report_multiple_bugs=False,
    phases=[Phase.generate],  # shrinking against a real store takes minutes, and twenty steps can be read as they are
    suppress_health_check=list(HealthCheck),
)

# Each block is one of two, so that prompts often share a head and then part.
_paths = st.lists(st.integers(0, 1), min_size=1, max_size=_LONGEST)
_salts = st.sampled_from([None, None, "salt"])
_clients = st.integers(0, 1)
_places = st.integers(0, _LONGEST - 1)


class StoreMachine(RuleBasedStateMachine):
    """Keeps the keys that must be stored, and those that may be: a save that failed can go either way."""

    def __init__(self, clients: Sequence[Client], names: Iterator[int]) -> None:
        super().__init__()
        self._clients, self._names, self._name = clients, names, next(names)
        self._certain: set[bytes] = set()
        self._possible: set[bytes] = set()

    @rule(client=_clients, path=_paths, salt=_salts, start=_places)
    def save(self, client: int, path: list[int], salt: str | None, start: int) -> None:
        self._save(self._clients[client], self._prefix(path, salt), start % len(path))

    @rule(client=_clients, path=_paths, salt=_salts, start=_places)
    def look_up_and_load(self, client: int, path: list[int], salt: str | None, start: int) -> None:
        self._check(self._clients[client], self._prefix(path, salt), start % len(path))

    @rule(client=_clients, path=_paths, salt=_salts)
    def fail_a_save(self, client: int, path: list[int], salt: str | None) -> None:
        writer, prefix = self._clients[client], self._prefix(path, salt)
        with faults.injected(writer.backend, "save", faults.error):
            saved = writer.save(prefix)
        self._certain.update(prefix.keys[: saved.blocks])
        self._possible.update(prefix.keys)
        self._check(writer, prefix, 0)
        self._save(writer, prefix.head(1), 0)  # three failures in a row would open the breaker

    @rule(client=_clients, path=_paths, salt=_salts)
    def fail_a_load(self, client: int, path: list[int], salt: str | None) -> None:
        reader, prefix = self._clients[client], self._prefix(path, salt)
        with faults.injected(reader.backend, "load", faults.error):
            assert reader.load(prefix).blocks == 0
        self._check(reader, prefix, 0)

    @rule(client=_clients, path=_paths, salt=_salts)
    def damage_and_repair_a_new_block(self, client: int, path: list[int], salt: str | None) -> None:
        writer, reader = self._clients[client], self._clients[1 - client]
        prefix = self._prefix([*path, next(self._names)], salt)
        with faults.injected(writer.backend, "save", faults.flipped_bit(len(path))):
            writer.save(prefix)
        assert reader.load(prefix).blocks == len(path)
        self._save(reader, prefix, 0)
        self._check(writer, prefix, 0)

    @precondition(lambda self: self._clients[0].backend.can_remove)
    @rule(client=_clients, path=_paths, salt=_salts, start=_places)
    def remove(self, client: int, path: list[int], salt: str | None, start: int) -> None:
        prefix, start = self._prefix(path, salt), start % len(path)
        self._clients[client].remove(prefix, [start])
        self._certain.discard(prefix.keys[start])
        self._possible.discard(prefix.keys[start])
        self._check(self._clients[1 - client], prefix, 0)

    def _prefix(self, path: list[int], salt: str | None) -> Prefix:
        tokens = [token for choice in path for token in [self._name, *[choice] * (BLOCK - 1)]]
        return Prefix.from_tokens(tokens, BLOCK, salt=salt)

    def _save(self, client: Client, prefix: Prefix, start: int) -> None:
        assert client.save(prefix, start).blocks == len(prefix.keys) - start
        self._certain.update(prefix.keys[start:])
        self._possible.update(prefix.keys[start:])

    def _check(self, client: Client, prefix: Prefix, start: int) -> None:
        least, most = (
            len(list(itertools.takewhile(known.__contains__, prefix.keys[start:])))
            for known in (self._certain, self._possible)
        )
        assert least <= client.lookup(prefix, start) <= most
        assert least <= client.load(prefix, start).blocks <= most


def run(clients: Sequence[Client]) -> None:
    """Run seeded histories. They share the clients, which are slow to open, and no prompt."""
    names = itertools.count(2)

    class Bound(StoreMachine):
        def __init__(self) -> None:
            super().__init__(clients, names)

    run_state_machine_as_test(Bound, settings=_SETTINGS)
