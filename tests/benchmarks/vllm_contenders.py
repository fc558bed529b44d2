"""Each contender's servers and settings. All keep their blocks in memory, in a store of the same size.

kvconnector's `local` backend also writes them to the disk, as it does by default.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from kvconnector_mooncake import throwaway_cluster
from tests.benchmarks.vllm_engine import SECONDS_TO_START, Failed, first_error
from tests.plugins.valkey import server as valkey

HOST = "127.0.0.1"
LIMIT = "limit"
CHUNK = 256
"""LMCache stores this many tokens at a time, which is two of the CPU engine's blocks."""
# A paused engine sends no heartbeat, and must not lose its segment for that.
MASTER_FLAGS = ["--client_ttl=3600"]


@dataclass(frozen=True)
class Setup:
    """`transfer` is the engine's `kv_transfer_config`. `make_room` stands in for eviction, and is not timed."""

    transfer: dict | None
    variables: dict = field(default_factory=dict)
    make_room: Callable = lambda: None


@dataclass(frozen=True)
class Contender:
    """`start(folder, size)` is a context that gives a `Setup`. A hit leaves `left` tokens to compute."""

    label: str
    start: Callable
    ours: bool = False
    left: int = 1
    shared: str | None = None  # the shared store that every hit is read from


def _transfer(connector, extra=None, **more):
    return {"kv_connector": connector, "kv_role": "kv_both", "kv_connector_extra_config": extra or {}, **more}


@contextmanager
def _no_connector(folder, size):
    yield Setup(None)


@contextmanager
def _local(folder, size):
    """The settings are the defaults, with the disk tier on. Only the folders and the size of DRAM are chosen."""
    # `folder` is in memory, and /tmp may be too. The disk tier belongs where it is by default.
    (cache := Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="kvc-bench-", dir=cache) as disk:
        store = {"KVC_DRAM_DIR": str(folder / "dram"), "KVC_DRAM_SIZE": str(size), "KVC_DISK_DIR": disk}
        yield Setup(_transfer("kvconnector"), store)


@contextmanager
def _mooncake(folder, size):
    with throwaway_cluster(size, master_flags=MASTER_FLAGS) as cluster:
        yield Setup(_transfer("kvconnector"), cluster.environment | {"KVC_BACKEND": "mooncake"})


@contextmanager
def _mooncake_store(folder, size, embedded=False):
    """Embedded, the engine holds the segment: a transfer is a plain copy, and the cache ends with the engine."""
    with throwaway_cluster(0 if embedded else size, master_flags=MASTER_FLAGS) as cluster:
        config = {
            "mode": "embedded" if embedded else "standalone-store",
            "global_segment_size": size if embedded else 0,
            "local_buffer_size": 64 << 20,
            "master_server_address": cluster.environment["MOONCAKE_MASTER"],
            "metadata_server": "P2PHANDSHAKE",
            "protocol": "tcp",
        }
        (folder / "mooncake.json").write_text(json.dumps(config))
        variables = {
            "MOONCAKE_CONFIG_PATH": str(folder / "mooncake.json"),
            "MC_LOG_LEVEL": "ERROR",
            "MC_STORE_MEMCPY": "1",
            "MC_TCP_BIND_ADDRESS": HOST,
            "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",  # the client fails when this queue overflows
        }
        yield Setup(_transfer("MooncakeStoreConnector"), variables)


@contextmanager
def _files(folder, size):
    variables = {"KVC_BACKEND": "files", "KVC_FILES_DIR": str(folder / "files"), "KVC_FILES_SIZE": str(size)}
    yield Setup(_transfer("kvconnector"), variables)


@contextmanager
def _valkey(folder, size):
    with valkey.running(folder) as server:
        yield Setup(_transfer("kvconnector"), server.environment | {"KVC_BACKEND": "valkey"})


@contextmanager
def _lmcache_on_files(folder, size, kind):
    with _lmcache(folder, size, adapter={"type": kind, "base_path": str(folder / "files")}) as setup:
        yield setup


@contextmanager
def _lmcache_on_valkey(folder, size):
    """Its `resp` adapter is the one that is written in C++."""
    with valkey.running(folder) as server:
        adapter = {"type": "resp", "host": HOST, "port": server.port}
        with _lmcache(folder, size, adapter=adapter) as setup:
            yield setup


@contextmanager
def _lmcache(folder, size, mode="engine_driven", adapter=None):
    """With an `adapter`, its memory is only a buffer for that store."""
    with socket.create_server((HOST, 0)) as first, socket.create_server((HOST, 0)) as second:
        port, http_port = first.getsockname()[1], second.getsockname()[1]
    command = [Path(sys.executable).with_name("lmcache"), "server", "--disable-observability"]
    command += [f"--host={HOST}", f"--port={port}", f"--http-host={HOST}", f"--http-port={http_port}"]
    command += [f"--l1-size-gb={size / 2**30}", "--no-l1-use-lazy", f"--chunk-size={CHUNK}"]
    # It evicts once a second and drops what does not fit till then, so it is told to leave room for a whole turn.
    command += ["--eviction-policy=LRU", "--eviction-trigger-watermark=0.7", "--eviction-ratio=0.3"]
    command += [f"--supported-transfer-mode={mode}", f"--shm-name={folder.name}"]
    command += ["--l2-adapter", json.dumps(adapter), "--l2-store-policy=skip_l1"] if adapter else []
    extra = {"host": f"tcp://{HOST}", "port": port, "mp_transfer_mode": mode, "eager_prefetch": True}
    extra["heartbeat_interval"] = 30  # also how long a reply may take, and the engine may be paused meanwhile
    log = folder / "server.log"
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            _wait_for_port(server, http_port, log)
            yield Setup(
                _transfer(
                    "LMCacheMPConnector",
                    {f"lmcache.mp.{name}": value for name, value in extra.items()},
                    kv_connector_module_path="lmcache.integration.vllm.lmcache_mp_connector",
                )
            )
        finally:
            server.kill()
            for segment in Path("/dev/shm").glob(f"lmcache*{folder.name}"):
                segment.unlink()


def _wait_for_port(server, port, log):
    deadline = time.monotonic() + SECONDS_TO_START
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((HOST, port), 1):
            return
        time.sleep(0.1)
    raise Failed(f"its server did not start: {first_error(log)}")


@contextmanager
def _example(folder, size):
    files = folder / "files"
    transfer = _transfer("ExampleConnector", {"shared_storage_path": str(files)})
    yield Setup(transfer, make_room=lambda: shutil.rmtree(files, ignore_errors=True))


CONTENDERS = {
    LIMIT: Contender("vLLM without a connector", _no_connector),
    "local": Contender("kvconnector, local", _local, ours=True),
    "mooncake": Contender("kvconnector, mooncake", _mooncake, ours=True),
    "mooncake-store": Contender("MooncakeStoreConnector", _mooncake_store),
    "mooncake-store-embedded": Contender("MooncakeStoreConnector, embedded", partial(_mooncake_store, embedded=True)),
    "lmcache": Contender("LMCacheMPConnector", _lmcache),
    "lmcache-driven": Contender("LMCacheMPConnector, server copies", partial(_lmcache, mode="lmcache_driven")),
    # With one token after the last full block, it looks under another key than it saved, and never hits.
    "example": Contender("ExampleConnector", _example, left=2),
    "files": Contender("kvconnector, files", _files, ours=True, shared="files"),
    "lmcache-fs": Contender("LMCache, fs", partial(_lmcache_on_files, kind="fs"), shared="files"),
    "lmcache-fs-native": Contender("LMCache, fs_native", partial(_lmcache_on_files, kind="fs_native"), shared="files"),
    "valkey": Contender("kvconnector, valkey", _valkey, ours=True, shared="valkey"),
    "lmcache-resp": Contender("LMCache, resp", _lmcache_on_valkey, shared="valkey"),
}
