"""Ways to look into a cluster, and to hurt it."""

import os
import signal
import subprocess
import sys
import textwrap
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support import eventually

RAW_CLIENT = """
import os, sys
from mooncake.store import MooncakeDistributedStore
client = MooncakeDistributedStore()
assert client.setup("127.0.0.1", "P2PHANDSHAKE", 0, 64 << 20, "tcp", "", os.environ["MOONCAKE_MASTER"]) == 0
names = sys.argv[1:]
{}
os._exit(0)
"""


def raw_client(code, *names):
    """Run `code` in a process that has Mooncake's own `client`, and ends without closing it."""
    subprocess.run([sys.executable, "-c", RAW_CLIENT.format(textwrap.dedent(code)), *names], check=True, timeout=120)


def stored_names(cluster):
    """What the master lists."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with eventually(lambda: _open(opener, f"http://127.0.0.1:{cluster._metrics_port}/get_all_keys")) as page:
        return set(page.read().decode().split())


def _open(opener, url):
    with suppress(OSError):
        return opener.open(url, timeout=30)


def rewrite(names, expression):
    """Replace each object by an expression of its `value`."""
    code = f"""
        for name in names:
            value = client.get(name)
            assert value and client.remove(name, True) == 0 and client.put(name, {expression}) == 0
    """
    raw_client(code, *names)


def _status(pid):
    """The state and the parent of a process, or None once it is gone."""
    with suppress(OSError):
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
        return state, int(parent)


def is_running(pid):
    return (_status(pid) or "Z")[0] != "Z"


def children(parent=None, cluster=None):
    """The Mooncake processes that `parent` started, without the cluster's."""
    others = (cluster.master.pid, cluster.holder.pid) if cluster else ()
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit() and int(name) not in others]
    return {pid for pid in pids if (_status(pid) or "??")[1] == (parent or os.getpid()) and _is_ours(pid)}


def _is_ours(pid):
    with suppress(OSError):
        return b"kvconnector_mooncake" in Path(f"/proc/{pid}/cmdline").read_bytes()


@contextmanager
def paused(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        eventually(lambda: all((_status(thread) or "T")[0] == "T" for thread in os.listdir(f"/proc/{pid}/task")))
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def kill(process):
    process.kill()
    process.wait()


def hits_resume(engine, connector, prefix):
    blocks = len(prefix.keys)
    eventually(lambda: engine.save(connector, prefix).blocks == engine.load(connector, prefix).blocks == blocks, 90)
