"""Runs a pod of one container from its manifest, in namespaces of its own, as the kubelet and a runtime would."""

import ctypes
import os
import signal
import stat
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support import eventually

POD_IP = "192.0.2.10"  # it exists only inside each pod's network namespace
_FIELDS = {"status.podIP": POD_IP}
_UNSHARE = [
    *("--net", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-ec", f'ip link set lo up; ip address add {POD_IP}/32 dev lo; exec "$@"', "sh"),
    *(
        "setpriv",
        "--no-new-privs",
    ),  # the change of user id drops every capability, and this keeps them from coming back
]
_RESTRICTED = {"allowPrivilegeEscalation": False, "readOnlyRootFilesystem": True, "capabilities": {"drop": ["ALL"]}}


def quantity(text):
    return int(text[:-2]) << {"Mi": 20, "Gi": 30}[text[-2:]]


class Pod:
    def __init__(self, process, container, cgroup, log):
        self.process, self.container, self._cgroup, self._log = process, container, cgroup, log

    @property
    def log(self):
        return self._log.read_text()

    @property
    def warnings(self):
        return [line for line in self.log.splitlines() if "WARNING" in line]

    @property
    def shared_memory(self):
        """The bytes on any tmpfs that count against this pod's limit."""
        return int(dict(map(str.split, (self._cgroup / "memory.stat").read_text().splitlines()))["shmem"])

    @property
    def pid(self):
        """The container's first process."""

        def started():
            assert self.process.poll() is None, self.log
            return (self._cgroup / "cgroup.procs").read_text().split()

        eventually(started)
        return int(Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text())

    def request(self, port, path, body=None):
        """Ask the pod's address from inside its network namespace, which a thread enters for that."""

        def ask(namespace):
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
            request = urllib.request.Request(
                f"http://{POD_IP}:{port}{path}", body, {"Content-Type": "application/json"}
            )
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
                return response.read().decode()

        with open(f"/proc/{self.pid}/ns/net") as namespace, ThreadPoolExecutor(1) as thread:
            return thread.submit(ask, namespace).result()

    def probe(self, name):
        """Return the answer to one of the container's probes. Raises `OSError` if it fails."""
        target = self.container[name]["httpGet"]
        named = {port["name"]: port["containerPort"] for port in self.container.get("ports", ())}
        return self.request(named.get(target["port"], target["port"]), target["path"])

    def wait_until_started(self):
        def passes():
            with suppress(OSError):
                return self.probe("startupProbe") is not None
            time.sleep(0.05)
            return False

        eventually(passes, 600)
        return self

    def metric(self, port, name, **labels):
        families = text_string_to_metric_families(self.request(port, "/metrics"))
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait(self):
        return self.process.wait(120)

    def stop(self):
        os.kill(self.pid, signal.SIGTERM)
        return self.wait()


class Kubelet:
    """`host` has the folder that stands for each of the node's paths."""

    def __init__(self, node, host):
        self._node, self.host = node, host

    def run(self, pod, programs=None, image_variables=None, folder="/"):
        """Start `pod`, whose image has this Python's programs and, before them, those in the folder `programs`."""
        (container,) = pod["containers"]
        security = pod["securityContext"] | container["securityContext"]
        assert _RESTRICTED.items() <= security.items() and security["runAsNonRoot"] and security["runAsUser"]
        volumes, shm = ({"/image:ro": programs} if programs else {}), 64 << 20
        for mount in container["volumeMounts"]:
            (volume,) = [each for each in pod["volumes"] if each["name"] == mount["name"]]
            if mount["mountPath"] == "/dev/shm":
                shm = quantity(volume["emptyDir"]["sizeLimit"])
            else:
                volumes[mount["mountPath"]] = self._source(volume, mount.get("subPath"))
        variables = {"PATH": f"/image:{Path(sys.executable).parent}:/usr/bin:/bin", **(image_variables or {})}
        for variable in container["env"]:
            variables[variable["name"]] = (
                variable.get("value") or _FIELDS[variable["valueFrom"]["fieldRef"]["fieldPath"]]
            )
        cgroup = self._node.cgroup(quantity(container["resources"]["limits"]["memory"]))
        with open(log := self._node.volume() / "log", "w") as output:
            process = self._node.launch(
                container["command"],
                variables,
                unshare=_UNSHARE,
                folder=folder,
                output=output,
                user=security["runAsUser"],
                group=security["runAsGroup"],
                groups=[*security.get("supplementalGroups", ()), *filter(None, [security.get("fsGroup")])],
                volumes=volumes,
                shm=shm,
                cgroup=cgroup,
            )
        return Pod(process, container, cgroup, log)

    def _source(self, volume, sub_path):
        if "emptyDir" in volume:
            return self._node.volume()
        assert volume["hostPath"]["type"] == "Directory"
        folder = self.host[volume["hostPath"]["path"]]
        if not (inside := folder / sub_path).exists():
            # The kubelet's makeMounts gives a missing subPath to root, with the mode of the volume's top folder.
            inside.mkdir()
            inside.chmod(stat.S_IMODE(folder.stat().st_mode))
        return inside
