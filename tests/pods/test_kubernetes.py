"""The pods of deploy/, run with their own commands, variables, user ids, mounts, limits and probes."""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

from tests.pods.kubelet import quantity
from tests.pods.manifests import agent_pod, engine_pod
from tests.support import eventually

DRAM, PORT = 512 << 20, 9464
SIZES = {"dram": {"size": "512Mi"}, "disk": {"size": "1Gi"}}
HIT = {"dram": 32}  # of 1 MiB each
INDEX = 4 << 20  # whoever writes to the index is charged for its pages


class EnginePod:
    def __init__(self, pod):
        self.pod, self._asked = pod, 0

    def ask(self, line):
        print(line, file=self.pod.process.stdin, flush=True)
        pattern, self._asked = rf"answer {self._asked}: (.*)\n", self._asked + 1
        answer = eventually(lambda: self.pod.process.poll() is not None or re.search(pattern, self.pod.log))
        assert answer is not True, self.pod.log
        return json.loads(answer[1])


@pytest.fixture
def start_engine(node, kubelet):
    program = node.volume(0o755) / "vllm"
    program.write_text(f'#!/bin/sh\nexec {sys.executable} -m tests.pods.stand_in_vllm "$@"\n')
    program.chmod(0o755)
    return lambda pod=None: EnginePod(kubelet.run(pod or engine_pod(), program.parent))


def arena_bytes(kubelet):
    return sum(path.stat().st_blocks * 512 for path in kubelet.host["/dev/shm"].glob("kvconnector/*/v*/arena"))


def test_two_engines_share_a_hit_in_memory_that_counts_against_the_daemon_set(kubelet, start_engine):
    agent = kubelet.run(agent_pod(**SIZES)).wait_until_started()
    assert arena_bytes(kubelet) == DRAM
    status = Path(f"/proc/{agent.pid}/status").read_text()
    assert "Uid:\t2000\t" in status and f"CapPrm:\t{0:016}" in status and re.search(r"NSpid:.*\t1\n", status)
    assert os.statvfs(f"/proc/{agent.pid}/root").f_flag & os.ST_RDONLY

    first, second = start_engine(), start_engine()
    assert second.ask("load 1") == {}
    assert first.ask("save 1") == second.ask("load 1") == HIT
    assert "dram 512.0 MiB in '/kv/dram/dram', disk 1.0 GiB in '/kv/disk/disk'" in first.pod.log
    assert first.pod.shared_memory < INDEX and second.pod.shared_memory < INDEX
    own = int(re.search(r"RssAnon:\s*(\d+)", status)[1]) << 10
    assert DRAM <= agent.shared_memory < quantity(agent.container["resources"]["requests"]["memory"]) - 2 * own
    assert "kvconnector_tokens_asked_total" in agent.probe("livenessProbe")

    # Engines do not depend on it, whether it is frozen or gone. Its successor finds the store as it was.
    os.kill(agent.pid, signal.SIGSTOP)
    assert first.ask("save 2") == second.ask("load 2") == HIT
    os.kill(agent.pid, signal.SIGCONT)
    assert agent.stop() == 0
    assert second.ask("save 3") == first.ask("load 3") == HIT
    successor = kubelet.run(agent_pod(**SIZES)).wait_until_started()
    assert second.ask("load 1") == HIT and arena_bytes(kubelet) == DRAM
    assert successor.shared_memory < INDEX  # the pages stay with the cgroup that allocated them
    assert [pod.warnings for pod in (agent, successor, first.pod, second.pod)] == [[]] * 4


def test_it_takes_over_an_engines_store_and_allocates_a_wiped_one_again(kubelet, start_engine):
    engine = start_engine()
    assert engine.ask("save 1") == HIT
    agent = kubelet.run(agent_pod(**SIZES)).wait_until_started()
    assert engine.ask("load 1") == HIT and arena_bytes(kubelet) == DRAM

    for folder in kubelet.host.values():
        (tier,) = (folder / "kvconnector").iterdir()
        shutil.rmtree(tier.rename(folder / "wiped"))
    eventually(lambda: agent.metric(PORT, "kvconnector_backend_faults_total", kind="damaged"))
    eventually(lambda: arena_bytes(kubelet) == DRAM)
    assert engine.ask("load 1") == {} and engine.ask("save 1") == HIT
    eventually(lambda: engine.pod.shared_memory < INDEX)
    assert agent.shared_memory >= DRAM and "stays at" not in agent.log


def test_a_smaller_size_frees_memory_and_a_group_shares_the_store_between_user_ids(kubelet, start_engine):
    values = {"sharedGroup": 1000680000, "runAsUser": 1000680001, "disk": {"size": 0}}
    assert kubelet.run(agent_pod(dram={"size": "384Mi"}, **values)).wait_until_started().stop() == 0
    agent = kubelet.run(agent_pod(dram={"size": "256Mi"}, **values)).wait_until_started()
    assert arena_bytes(kubelet) == 256 << 20 and agent.warnings == []
    pod = engine_pod()
    pod["securityContext"]["supplementalGroups"] = [1000680000]
    pod["containers"][0]["env"] += [
        {"name": "KVC_GROUP", "value": "1000680000"},
        {"name": "KVC_DISK_SIZE", "value": "0"},
    ]
    engine = start_engine(pod)
    assert engine.ask("save 1") == HIT and engine.pod.shared_memory < INDEX and engine.pod.warnings == []


def test_it_says_what_is_wrong_with_its_node(node, kubelet):
    """The cases run side by side, since two of them take the agent's five seconds of patience."""
    kubelet.host |= {"/closed": node.volume(0o755), "/doomed": (doomed := kubelet.host["/dev/shm"] / "doomed")}
    doomed.mkdir()
    doomed.chmod(0o1777)
    no_disk = {"disk": {"size": "0"}}
    tight = agent_pod(dram={"size": "512Mi"}, **no_disk)
    tight["containers"][0]["resources"]["limits"]["memory"] = "256Mi"
    short = kubelet.run(tight)
    deleted = kubelet.run(agent_pod(dram={"size": "16Mi", "hostPath": "/doomed"}, **no_disk)).wait_until_started()
    eventually(lambda: shutil.rmtree(doomed / "kvconnector", ignore_errors=True) or not any(doomed.iterdir()))
    closed = kubelet.run(agent_pod(dram={"size": "16Mi", "hostPath": "/closed"}, **no_disk))

    assert closed.wait() == 1 and "cannot be made a folder of user 2000 (Permission denied)" in closed.log
    assert deleted.wait() == 1 and "'/kv/dram/dram' cannot be made" in deleted.log.splitlines()[-1]
    (warning,) = eventually(lambda: short.warnings)
    assert "memory limit: raise the limit" in warning and 64 << 20 < arena_bytes(kubelet) < 256 << 20
    assert short.probe("livenessProbe") and short.stop() == 0
