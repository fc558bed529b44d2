"""Runs a command as a container runtime would: in a read-only root of its own, with volumes and another user id.

It needs root, and is started by `unshare --mount python pod.py SPECIFICATION COMMAND...`. See `conftest.Node.launch`.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

PR_SET_PDEATHSIG = 1


def mount(root, target, *arguments):
    (point := root / target.lstrip("/")).mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", *arguments, point], check=True)


def enter(root, image, volumes, shm, user, group, groups, cgroup, environment, folder):
    os.umask(0o022)
    root = Path(root)
    mount(root, "/", "-t", "tmpfs", "-o", "mode=755", "root")
    for each in ("/proc", "/sys", "/dev"):
        mount(root, each, "--rbind", each)
    mount(root, "/dev/shm", "-t", "tmpfs", "-o", f"size={shm},mode=1777", "shm")
    for target, source in volumes.items():
        mount(root, target.removesuffix(":ro"), "--bind", "-o", "ro" if target.endswith(":ro") else "rw", source)
    # After the volumes, since the checkout may be under /tmp.
    for each in filter(os.path.isdir, ("/usr", "/bin", "/lib", "/lib64", "/etc", *image)):
        mount(root, each, "--bind", "-o", "ro", each)
    mount(root, "/", "-o", "remount,ro")
    if cgroup:
        Path(cgroup, "cgroup.procs").write_text(str(os.getpid()))
    os.chroot(root)
    os.chdir(folder)
    os.setgroups(groups)
    os.setgid(group)
    os.setuid(user)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # for `unshare --fork`; a change of user id clears it
    os.execvpe(sys.argv[2], sys.argv[2:], environment)


if __name__ == "__main__":
    enter(**json.loads(sys.argv[1]))
