"""Runs random sequences of calls from two clients, and compares the store with a model of what was saved."""

import itertools
from collections.abc import Iterator, Sequence

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from kvconnector import Prefix
from kvconnector.testing import faults
from kvconnector.testing.client import BLOCK, Client

_LONGEST = 5
_SETTINGS = settings(
    max_examples=6,
    stateful_step_count=25,
    derandomize=True,
    deadline=None,
    database=None,
    report_multiple_bugs=False,
    phases=[Phase.generate],  # shrinking against a real store takes minutes, and so few steps can be read as they are
    suppress_health_check=list(HealthCheck),
)

# Each block has one of two contents, so that prompts often share a prefix and then diverge.
_paths = st.lists(st.integers(0, 1), min_size=1, max_size=_LONGEST)
_salts = st.sampled_from([None, None, "salt"])
_actions = st.sampled_from(["load", "save", "remove", "fail a load", "fail a save", "damage"])


class StoreMachine(RuleBasedStateMachine):
    """Tracks the keys that must be stored, and those that may be, since a failed save may have stored some."""

    def __init__(self, clients: Sequence[Client], names: Iterator[int]) -> None:
        super().__init__()
        self._clients, self._names, self._name = clients, names, next(names)
        self._certain: set[bytes] = set()
        self._possible: set[bytes] = set()

    # One rule, because Hypothesis switches rules off at random, and a few short histories must hold every kind of step.
    @rule(action=_actions, who=st.integers(0, 1), path=_paths, salt=_salts, start=st.integers(0, _LONGEST - 1))
    def step(self, action: str, who: int, path: list[int], salt: str | None, start: int) -> None:
        """Have one client act, and check what the other then finds."""
        actor, onlooker = self._clients[who], self._clients[1 - who]
        prefix, start = self._prefix(path, salt), start % len(path)
        if action == "load":
            self._check(actor, prefix, start)
        elif action == "save":
            self._save(actor, prefix, start)
        elif action == "fail a load":
            with faults.injected(actor.backend, "load", faults.error):
                assert actor.load(prefix, start).blocks == 0
            self._check(actor, prefix, start)  # three failures in a row would open the breaker
        elif action == "fail a save":
            self._fail_a_save(actor, prefix)
        elif action == "damage":
            self._damage_and_repair(actor, onlooker, self._prefix([*path, next(self._names)], salt))
        elif actor.backend.can_remove:
            actor.remove(prefix, [start])
            self._certain.discard(prefix.keys[start])
            self._possible.discard(prefix.keys[start])
        self._check(onlooker, prefix, 0)

    def _fail_a_save(self, client: Client, prefix: Prefix) -> None:
        with faults.injected(client.backend, "save", faults.error):
            saved = client.save(prefix)
        self._certain.update(prefix.keys[: saved.blocks])
        self._possible.update(prefix.keys)
        self._check(client, prefix, 0)
        self._save(client, prefix.head(1), 0)  # a success, which keeps the circuit breaker closed

    def _damage_and_repair(self, writer: Client, reader: Client, prefix: Prefix) -> None:
        last = len(prefix.keys) - 1
        with faults.injected(writer.backend, "save", faults.flipped_bit(last)):
            writer.save(prefix)
        assert reader.load(prefix).blocks == last
        self._save(reader, prefix, 0)
        self._check(writer, prefix, 0)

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
    """Run seeded sequences. They share the clients, which are slow to open, but use different prompts."""
    names = itertools.count(2)

    class Bound(StoreMachine):
        def __init__(self) -> None:
            super().__init__(clients, names)

    run_state_machine_as_test(Bound, settings=_SETTINGS)
