"""Runs a command as a container runtime would: in a read-only root of its own, with volumes and another user id.

It needs root, and is started by `unshare --mount python pod.py SPECIFICATION COMMAND...`. See `conftest.Node.start`.
"""

import json
import os
import subprocess
import sys
from pathlib import Path


def mount(root, target, *arguments):
    (point := root / target.lstrip("/")).mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", *arguments, point], check=True)


def enter(root, image, volumes, shm, user, groups, cgroup, environment):
    os.umask(0o022)
    root = Path(root)
    mount(root, "/", "-t", "tmpfs", "-o", "mode=755", "root")
    for folder in filter(os.path.isdir, ("/usr", "/bin", "/lib", "/lib64", "/etc", *image)):
        mount(root, folder, "--bind", "-o", "ro", folder)
    for folder in ("/proc", "/sys", "/dev"):
        mount(root, folder, "--rbind", folder)
    mount(root, "/dev/shm", "-t", "tmpfs", "-o", f"size={shm},mode=1777", "shm")
    for target, source in volumes.items():
        mount(root, target.removesuffix(":ro"), "--bind", "-o", "ro" if target.endswith(":ro") else "rw", source)
    mount(root, "/", "-o", "remount,ro")
    if cgroup:
        Path(cgroup, "cgroup.procs").write_text(str(os.getpid()))
    os.chroot(root)
    os.chdir("/")
    os.setgroups(groups)
    os.setgid(user)
    os.setuid(user)
    os.execve(sys.argv[2], sys.argv[2:], environment)


if __name__ == "__main__":
    enter(**json.loads(sys.argv[1]))
