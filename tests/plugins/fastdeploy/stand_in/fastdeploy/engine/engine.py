"""Starts the other data-parallel ranks, the workers and the cache manager, with FastDeploy's waits."""

import atexit
import multiprocessing
import os
import subprocess
import time
from pathlib import Path

from fastdeploy.engine.expert_service import ExpertService, start_data_parallel_service


class LLMEngine:
    def __init__(self, cfg):
        self.cfg, self.dp_processed = cfg, []
        self.manager = ExpertService(cfg, 0).manager

    def start(self):
        """Return False if a worker ends before it has loaded the model."""
        for rank in range(1, self.cfg.data_parallel_size):
            fork = multiprocessing.get_context("fork")
            self.dp_processed.append(fork.Process(target=start_data_parallel_service, args=(self.cfg, rank)))
            self.dp_processed[-1].start()
            atexit.register(self.dp_processed[-1].join)
        if worker := os.environ.get("STAND_IN_WORKER"):
            # The command has the words of Paddle's launcher, which starts each worker in a session of its own.
            logs = os.environ["FD_LOG_DIR"]
            command = (
                f": -m paddle.distributed.launch --log_dir {logs} ; setsid -w sh -c '{worker}' >>{logs}/workerlog.0"
            )
            self.worker_proc = subprocess.Popen(f"{command} 2>{logs}/launch_worker.log", shell=True, cwd=logs)
            while not Path(logs, "loaded").exists():
                time.sleep(0.02)
                if self.worker_proc.poll() is not None:
                    return False
        self.manager.launch_cache_manager()
        return True
