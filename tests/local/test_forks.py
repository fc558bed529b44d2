"""A child must find no lock held, wherever its parent's threads were at the fork."""

import pytest

from tests.support import run

FORK_INSIDE = """
    import importlib, threading
    module, name, method = sys.argv[1].rsplit(".", 2)
    owner, inside, forked = getattr(importlib.import_module(module), name), threading.Event(), threading.Event()
    real, parent = getattr(owner, method), os.getpid()
    def halting(*arguments):
        if os.getpid() == parent:
            inside.set()
            forked.wait()
        return real(*arguments)
    engine = Engine()
    with engine.connect(timeout=200) as connector:
        setattr(owner, method, halting)
        connector.with_cache(Engine(dtype="int8").cache).lookup_async(chain(4))
        inside.wait()
        if not (child := os.fork()):
            try:
                with engine.connect(timeout=30) as own:
                    os._exit(engine.save(own, chain(4)).blocks)
            finally:
                os._exit(1)
        forked.set()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.parametrize(
    "inside", ["kvconnector.keys.scope.Scope.stored_keys", "kvconnector.keys.layout.Layout.to_json"]
)
def test_a_child_forked_while_keys_are_derived_can_connect(inside):
    assert run(FORK_INSIDE, inside).strip() == "4"
