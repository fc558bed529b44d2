"""What the fork server imports, so that no new process of the campaign has to."""

import importlib

from tests.soak import scheduler

scheduler.divert_clocks()
for name in ("tests.soak.command", "tests.soak.objects", "kvconnector.local.backend", "kvconnector_mooncake"):
    importlib.import_module(name)
for name in ("kvconnector_files", "kvconnector_s3", "kvconnector_redis.objects"):
    importlib.import_module(name)
importlib.import_module("tests.soak.sizes").shorten_sections()
