"""Renders the pods of deploy/.

The production stack's chart is not in this repository, so `engine_pod` derives what it would render. To compare the
two, give a clone's chart without its dependencies: `python -m tests.pods.manifests production-stack/helm`.
"""

import json
import subprocess
import sys

import yaml

from tests.support import ROOT, server_program

CHART = ROOT / "deploy/chart"
STACK_VALUES = ROOT / "deploy/production-stack.yaml"


def helm(*arguments, **values):
    command = [server_program("helm"), *arguments, "--values", "-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(chart=CHART, **values):
    """Return the chart's objects."""
    image = {"image": {"repository": "registry.example.com/vllm-kvconnector"}} if chart == CHART else {}
    outcome = helm("template", "kvconnector", chart, **image | values)
    assert outcome.returncode == 0, outcome.stderr
    return list(filter(None, yaml.safe_load_all(outcome.stdout)))


def agent_pod(**values):
    (daemon_set,) = render(**values)
    return daemon_set["spec"]["template"]["spec"]


def engine_pod():
    """Return those fields of the production stack's engine pod that `Kubelet` acts on."""
    engine = yaml.safe_load(STACK_VALUES.read_text())["servingEngineSpec"]
    (model,) = engine["modelSpec"]
    config = model["vllmConfig"]
    container = {
        "command": [
            *("vllm", "serve", model["modelURL"], "--host", "0.0.0.0", "--port", "8000"),
            "--enable-prefix-caching" if config["enablePrefixCaching"] else "--no-enable-prefix-caching",
            *("--tensor-parallel-size", str(config["tensorParallelSize"]), *config["extraArgs"]),
        ],
        "env": [
            {"name": "PYTHONHASHSEED", "value": "123"},
            {"name": "HF_HOME", "value": "/tmp"},
            {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
            {"name": "PROMETHEUS_MULTIPROC_DIR", "value": "/tmp"},
            *model["env"],
        ],
        "securityContext": engine["containerSecurityContext"],
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}, *model["extraVolumeMounts"]],
        "startupProbe": {"httpGet": {"path": "/health", "port": 8000}},
        "resources": {"limits": {"memory": model["limitMemory"]}},
    }
    shm = {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": model["shmSize"]}}
    volumes = [shm, *model["extraVolumes"]]
    return {"securityContext": engine["securityContext"], "containers": [container], "volumes": volumes}


def _cut_to(real, derived):
    """Return `real` with only the keys that `derived` has. Lists keep their length."""
    if isinstance(derived, dict):
        return {key: _cut_to(real.get(key), value) for key, value in derived.items()}
    if isinstance(derived, list) and len(real) == len(derived):
        return list(map(_cut_to, real, derived))
    return real


if __name__ == "__main__":
    objects = render(sys.argv[1], **yaml.safe_load(STACK_VALUES.read_text()))
    (real,) = [each for each in objects if each["metadata"]["name"].endswith("-deployment-vllm")]
    pod = _cut_to(real["spec"]["template"]["spec"], engine_pod())
    sys.exit(0 if pod == engine_pod() else f"the chart renders another pod:\n{yaml.safe_dump(pod)}")
