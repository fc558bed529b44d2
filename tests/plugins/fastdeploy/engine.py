"""The engine's side of the stand-in: starts a transfer process for each rank, and hands them tasks."""

import json
import mmap
import os
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

STAND_IN = Path(__file__).parent / "stand_in"
BLOCK = 16
BLOCKS = 64


def save_model(folder, seed=0, **config):
    folder.mkdir(exist_ok=True, parents=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "ernie4_5", **config}))
    save_file({"w": np.random.default_rng(seed).random((64, 64))}, folder / "model.safetensors")
    return folder


def tokens(blocks, name=0):
    """Full blocks, and part of another."""
    return list(range(name << 20, (name << 20) + blocks * BLOCK + 5))


def damage(store, content):
    """Flip one bit of `content` where it lies in the store."""
    (arena,) = store["dram"].rglob("arena")
    with arena.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        at = memory.find(content.tobytes()[:32])
        assert at >= 0
        memory[at] ^= 1


def options(folder, **changes):
    """The command line that FastDeploy gives a transfer process, as far as it concerns storage."""
    shape = changes.pop("shape", f"{BLOCKS},2,{BLOCK},8")
    given = {"model_path": folder, "rank": 0, "mp_num": 2, "num_layers": 3, "max_model_len": 500}
    given |= {
        "cache_dtype": "bfloat16",
        "default_dtype": "bfloat16",
        "key_cache_shape": shape,
        "value_cache_shape": shape,
    }
    given |= {"splitwise_role": "mixed", "local_data_parallel_id": 0, **changes}
    return [text for name, value in given.items() for text in (f"--{name}", str(value))]


def python(*arguments, **streams):
    """Start an interpreter in which the stand-in is `fastdeploy`."""
    path = os.pathsep.join(filter(None, [str(STAND_IN), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, **streams}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, text=True, **pipes)


def transfer_process(model, name, *flags, stderr=None, **changes):
    script = STAND_IN / "fastdeploy/cache_manager/cache_transfer_manager.py"
    return python(script, *options(model, kvcache_storage_backend=name, **changes), *flags, stderr=stderr)


class Engine:
    def __init__(self, processes):
        self.processes, self.random = processes, np.random.default_rng(os.getpid())

    def run(self, *tasks):
        """Run tasks at once on every rank, and give the smallest count of each, as FastDeploy takes the shortest."""
        halves = np.split(self.random.permutation(BLOCKS), 2)
        line = json.dumps([{**task, "id": uuid.uuid4().hex, "ids": halves.pop().tolist()} for task in tasks])
        for process in self.processes:
            print(line, file=process.stdin, flush=True)
        return np.min([json.loads(process.stdout.readline()) for process in self.processes], axis=0).tolist()

    def read(self, token_ids, start=0, **more):
        return self.run({"verb": "read", "tokens": token_ids, "start": start, **more})[0]

    def write(self, token_ids, **more):
        return self.run({"verb": "write", "tokens": token_ids, **more})[0]


@contextmanager
def serving(model, name, *flags, ranks=2, **changes):
    """An engine started with `--kvcache-storage-backend name`. It ends as FastDeploy's does, by SIGKILL."""
    with ExitStack() as stack:
        processes = []
        for rank in range(ranks):
            processes.append(
                stack.enter_context(transfer_process(model, name, *flags, rank=rank, mp_num=ranks, **changes))
            )
            stack.callback(processes[-1].kill)
        yield Engine(processes)


def main_process(model, *flags, code=None):
    """Start the server, or a program that serves. Its transfer processes log to the folder `log` beside the model."""
    os.environ["FD_LOG_DIR"] = str(model.with_name("log"))
    model.with_name("log").mkdir(exist_ok=True)
    module = "fastdeploy.entrypoints.api_server"
    start = ("-c", f"from {module} import serve; {code}") if code else ("-m", module, "--model", model)
    return python(*start, *flags, stderr=subprocess.PIPE)


def refusal(process):
    """Wait for a launch to stop by itself, and return the last line that it printed on the console."""
    with process:
        try:
            output, errors = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode != 0
    assert not output
    return errors.strip().splitlines()[-1]


@contextmanager
def server(model, *flags, name="mooncake", code=None):
    """A whole server. Gives a function that calls a method of its cache manager."""
    with main_process(model, *(() if code else ("--kvcache-storage-backend", name)), *flags, code=code) as process:

        def answer():
            line = process.stdout.readline()
            assert line, [process.stderr.read(), *map(Path.read_text, model.with_name("log").glob("*.log"))]
            return json.loads(line)

        def call(verb, **given):
            print(json.dumps({"verb": verb, **given}), file=process.stdin, flush=True)
            return answer()

        assert answer() == "ready"
        yield call
