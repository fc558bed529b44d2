"""Random histories of saves, loads, ageing, erasures, pins and resizes, compared with a model after each step."""

import itertools
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from tests.cli import LLAMA
from tests.local import SLOT, check_arena, query
from tests.support import Engine, chain
from tests.tenants import HOUR, KEYS, by_tenant, content_of, digest, traces

SETTINGS = settings(
    max_examples=5,
    stateful_step_count=30,
    phases=[Phase.generate],
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
LONGEST, MAX_AGE, QUOTA, SALT_QUOTA = 6, 2.5 * HOUR, 14, 8
NAMESPACES = {"free": {}, "capped": {"quota": QUOTA * SLOT, "salt_quota": SALT_QUOTA * SLOT}}
SALTS = [None, "alice", "bob"]
ACTIONS = ["save"] * 5 + ["load", "wait", "wait", "expire", "clear salt", "clear namespace", "pin", "resize", "restart"]


class Tenants(RuleBasedStateMachine):
    """The tiers have room for all, so only a quota evicts: `free` has exactly the model's blocks, and `capped` some."""

    def __init__(self, cli, later, store, names):
        super().__init__()
        self.cli, self.later, self.store = cli, later, store
        self.names, self.now, self.engine = [next(names), next(names)], 0, Engine()
        self.born = {}  # by namespace, salt and name: when each leading block was last computed
        self.open = ExitStack()
        self.connect()
        for connector in self.connectors.values():
            assert connector.clear()

    def connect(self):
        self.open.close()
        self.connectors = {
            name: self.open.enter_context(self.engine.connect(LLAMA, namespace=name, **quotas))
            for name, quotas in NAMESPACES.items()
        }

    def teardown(self):
        self.open.close()
        check_arena(self.store["dram"])

    @rule(
        action=st.sampled_from(ACTIONS),
        namespace=st.sampled_from(list(NAMESPACES)),
        salt=st.sampled_from(SALTS),
        which=st.integers(0, 1),
        blocks=st.integers(1, LONGEST),
    )
    def step(self, action, namespace, salt, which, blocks):
        prompt = namespace, salt, self.names[which]
        if action == "save":
            self.save(prompt, blocks)
        elif action == "load":
            self.check(prompt, lambda connector, prefix: self.engine.load(connector, prefix).blocks)
        elif action == "wait":
            self.later(HOUR)
            self.now += HOUR
        elif action == "expire":
            self.expire(namespace)
        elif action.startswith("clear"):
            self.clear(namespace, salt or "alice" if action == "clear salt" else None)
        elif action == "pin" and namespace == "free" and self.live(prompt):
            tokens = list(self.prefix(prompt).head(1).token_ids)
            assert self.cli("pin", "llama", "--token-ids", tokens, *["--salt", salt] * bool(salt)).status == 0
        elif action == "resize":
            assert self.cli("resize", "--dram", f"{1 + blocks}m", "--disk", f"{8 + blocks}m").status == 0
        elif action == "restart":
            self.connect()
        for each in self.born:
            self.check(each, lambda connector, prefix: connector.lookup(prefix))
        self.check_quotas()

    def prefix(self, prompt):
        return chain(LONGEST, prompt[2] + 100 * (prompt[0] == "free"), salt=prompt[1])

    def live(self, prompt):
        return len(list(itertools.takewhile(lambda born: self.now - born < MAX_AGE, self.born.get(prompt, ()))))

    def save(self, prompt, blocks):
        saved = self.engine.save(self.connectors[prompt[0]], self.prefix(prompt).head(blocks))
        assert saved.blocks == blocks or prompt[0] == "capped"
        times = self.born.setdefault(prompt, [])
        times += [self.now] * (blocks - len(times))
        for place in range(blocks):
            if prompt[0] == "capped" or self.now - times[place] >= MAX_AGE:  # it may have been evicted
                times[place] = self.now

    def check(self, prompt, ask):
        found = ask(self.connectors[prompt[0]], self.prefix(prompt))
        assert found == self.live(prompt) if prompt[0] == "free" else found <= self.live(prompt)

    def check_quotas(self):
        for tier in self.store:
            counts = {salt: count for (space, salt), count in by_tenant(self.cli, tier).items() if space == "capped"}
            assert sum(counts.values()) <= QUOTA and all(
                counts.get(digest(salt), 0) <= SALT_QUOTA for salt in SALTS[1:]
            )
            counted = "SELECT total(bytes), (SELECT total(count * slot) FROM runs) FROM tenants"
            assert len(set(*query(self.store[tier], counted))) == 1

    def expire(self, namespace):
        assert self.cli("expire", "--namespace", namespace).status == 0
        self.check_gone(
            [each for each, times in self.born.items() if each[0] == namespace and self.now - max(times) > MAX_AGE]
        )

    def clear(self, namespace, salt):
        if salt:
            assert self.cli("clear", "--namespace", namespace, "--salt", salt, "--yes").status == 0
        else:
            assert self.connectors[namespace].clear()
        self.check_gone([each for each in self.born if each[0] == namespace and salt in (None, each[1])])

    def check_gone(self, prompts):
        content = content_of(*self.store.values())
        for prompt in prompts:
            del self.born[prompt]
            assert traces(content, self.prefix(prompt)) == self.connectors[prompt[0]].lookup(self.prefix(prompt)) == 0


@pytest.mark.parametrize("keys", [[], KEYS[:1]], ids=["plain", "encrypted"])
def test_random_histories_of_tenants_match_the_model(cli, later, store, use_keys, monkeypatch, keys):
    use_keys(*keys)
    monkeypatch.setenv("KVC_MAX_AGE", str(MAX_AGE))
    monkeypatch.setenv("KVC_NAMESPACE", "free")
    names = itertools.count(1)
    run_state_machine_as_test(lambda: Tenants(cli, later, store, names), settings=SETTINGS)
