"""Gives a `node`, which makes volumes and runs programs in pods: real mounts, user ids and cgroups."""

import json
import os
import subprocess
import sys
import tempfile
import textwrap
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest

import kvconnector
from kvconnector.base import cgroups
from tests.pods.kubelet import Kubelet
from tests.support import ROOT, eventually

PRELUDE = """
import logging, os, sys
import kvconnector as kvc
from tests.support import *
logging.basicConfig(level="INFO", format="%(levelname)s %(message)s")
engine = Engine()
"""


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str

    def logged(self, level):
        return [line.removeprefix(f"{level} ") for line in self.err.splitlines() if line.startswith(f"{level} ")]

    @property
    def json(self):
        return json.loads(self.out)


class Node:
    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack

    def volume(self, mode=0o777, group=0):
        """Make a folder that belongs to root, as an emptyDir or a hostPath does."""
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        os.chown(folder, 0, group)
        folder.chmod(mode)
        return folder

    def apply_fs_group(self, volume, group):
        """Do what the kubelet does to a persistent volume each time that it mounts it for a pod with `fsGroup`."""
        for path in (volume, *volume.rglob("*")):
            os.chown(path, -1, group)
            path.chmod(path.stat().st_mode | (0o2770 if path.is_dir() else 0o660))

    def cgroup(self, limit):
        """Make a memory cgroup, and return one without a limit below it: a pod's, and its container's."""
        parent = next(folder for folder in cgroups.folders() if _can_have_children(folder))
        outer = Path(tempfile.mkdtemp(prefix="kvconnector-test-", dir=parent))
        outer.chmod(0o755)
        (inner := outer / "container").mkdir()
        for folder in (outer, inner):
            self._stack.callback(eventually, lambda folder=folder: _removed(folder))
        next(filter(Path.exists, (outer / "memory.max", outer / "memory.limit_in_bytes"))).write_text(str(limit))
        return inner

    def start(self, *arguments, user=54321, groups=(), volumes=None, shm="1g", cgroup=None, **variables):
        """Start Python in a pod, with no variables but these."""
        settings = {"user": user, "group": user, "groups": groups, "volumes": volumes or {}, "shm": shm}
        return self.launch([sys.executable, "-u", *arguments], variables, cgroup=cgroup, **settings)

    def launch(self, command, variables, *, unshare=(), folder="/", output=subprocess.PIPE, **settings):
        """Start any command in a pod. `settings` go to `pod.enter`, and `unshare` is more of that program's words."""
        image = sorted({sys.base_prefix, sys.prefix, str(ROOT), str(Path(kvconnector.__file__).parents[1])})
        specification = {
            "root": tempfile.mkdtemp(dir=self._folder),
            "image": image,
            "folder": folder,
            **settings,
            "environment": {"PYTHONPATH": f"{ROOT}:{ROOT}/plugins", "KVC_TIMEOUT": "120", **variables},
        }
        launcher = [sys.executable, Path(__file__).with_name("pod.py"), json.dumps(specification, default=str)]
        pipes = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
        pod = subprocess.Popen(["unshare", "--mount", *unshare, *launcher, *command], text=True, **pipes)
        self._stack.enter_context(pod)
        self._stack.callback(pod.kill)
        return pod

    def spawn(self, code, **options):
        return self.start("-c", PRELUDE + textwrap.dedent(code), **options)

    def run(self, code, **options):
        """Run `code`, which has an `engine`, and insist that it succeeds."""
        outcome = self.finish(self.spawn(code, **options))
        assert outcome.status == 0, outcome.err
        return outcome

    def command(self, *arguments, **options):
        return self.finish(self.start("-c", "from kvconnector.cli import main; main()", *arguments, **options))

    def finish(self, pod):
        out, err = pod.communicate(timeout=240)
        return Outcome(pod.returncode, out.strip(), err)


def _can_have_children(folder):
    delegated = folder / "cgroup.subtree_control"
    return (folder / "memory.limit_in_bytes").exists() or (delegated.exists() and "memory" in delegated.read_text())


def _removed(folder):
    try:
        folder.rmdir()
    except OSError:
        return False
    return True


@pytest.fixture
def node(tmp_path):
    with ExitStack() as stack:
        yield Node(tmp_path, stack)


@pytest.fixture
def kubelet(node, store):
    """Runs pods from manifests, on a node whose /dev/shm and /var/tmp are folders of this test."""
    store["dram"].chmod(0o1777)
    return Kubelet(node, {"/dev/shm": store["dram"], "/var/tmp": node.volume(0o1777)})
