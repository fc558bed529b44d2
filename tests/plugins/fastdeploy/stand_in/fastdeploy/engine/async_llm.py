"""With FD_ENABLE_ASYNC_LLM, the engine is built and started in a forked process. Its errors reach no other process."""

import multiprocessing
from contextlib import suppress

from fastdeploy.engine.engine import LLMEngine


class EngineServiceClient:
    def __init__(self, cfg):
        self.cfg = cfg

    def _start_engine_process(self):
        def run_engine():
            with suppress(Exception):
                LLMEngine(self.cfg).start()

        multiprocessing.get_context("fork").Process(target=run_engine).start()
