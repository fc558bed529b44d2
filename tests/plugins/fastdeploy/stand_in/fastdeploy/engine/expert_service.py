"""The engine of a further data-parallel rank, in a forked process. Its errors reach no other process."""

import os
import time
from contextlib import suppress

from fastdeploy.cache_manager.prefix_cache_manager import PrefixCacheManager


class ExpertService:
    def __init__(self, cfg, rank):
        self.cfg, self.rank = cfg, rank
        self.manager = PrefixCacheManager(cfg, cfg.tensor_parallel_size)

    def start(self):
        os.environ["FD_LOG_DIR"] += f"/rank_{self.rank}"
        os.mkdir(os.environ["FD_LOG_DIR"])
        os.environ["KVC_BACKEND"] = os.environ.get("STAND_IN_OTHER_BACKEND", "local")
        self.manager.launch_cache_manager()


def start_data_parallel_service(cfg, rank):
    service = ExpertService(cfg, rank)
    with suppress(Exception):
        service.start()
        time.sleep(600)
