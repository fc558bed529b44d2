"""What the fork server imports, so that no new process of the campaign has to."""

import importlib

from tests.soak import scheduler

scheduler.divert_clocks()
for name in ("tests.soak.command", "tests.soak.objects", "kvconnector.local.backend", "kvconnector_mooncake"):
    importlib.import_module(name)
