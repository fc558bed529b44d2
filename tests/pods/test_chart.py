"""What Helm and a schema validator make of deploy/."""

import re
from importlib import metadata

import kubernetes_validate
import pytest
import yaml

from kvconnector.base.cgroups import _RESERVE_SHARE
from tests.pods.kubelet import quantity
from tests.pods.manifests import CHART, STACK_VALUES, agent_pod, helm, render
from tests.support import ROOT

TERM = {"matchExpressions": [{"key": "gpu", "operator": "Exists"}]}
SCHEDULING = {
    "imagePullSecrets": [{"name": "registry"}],
    "nodeSelector": {"nvidia.com/gpu.present": "true"},
    "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [TERM]}}},
    "tolerations": [{"operator": "Exists"}],
    "priorityClassName": "high",
}
EVERYTHING = SCHEDULING | {
    "image": {"repository": "engine", "tag": "1.0", "pullPolicy": "Always"},
    "dram": {"size": "2Ti", "hostPath": "/mnt/a b: #c"},
    "disk": {"size": "0"},
    "sharedGroup": 1000680000,
    "cpuRequest": 0.5,
    "podAnnotations": {"note": "yes: 1"},
    "metrics": {"port": 9000, "ipv6": True, "podMonitor": {"enabled": True, "labels": {"release": "prometheus"}}},
}


@pytest.mark.parametrize(("values", "version"), [({"image": {"repository": "engine"}}, "1.25"), (EVERYTHING, "1.37")])
def test_the_chart_passes_helms_lint_and_the_strict_schema(values, version):
    linted = helm("lint", "--strict", CHART, **values)
    assert linted.returncode == 0, linted.stdout
    daemon_set = render(**values)[0]
    assert kubernetes_validate.validate(daemon_set, version, strict=True) == version
    daemon_set["spec"]["template"]["spec"]["containers"][0]["securityContext"]["readOnlyRoot"] = True
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(daemon_set, version, strict=True)


def test_values_reach_the_pod_and_the_pod_monitor_finds_it():
    daemon_set, monitor = render(**EVERYTHING)
    template = daemon_set["spec"]["template"]
    (container,) = template["spec"]["containers"]
    assert SCHEDULING.items() <= template["spec"].items() and container["image"] == "engine:1.0"
    assert [volume["hostPath"]["path"] for volume in template["spec"]["volumes"]] == ["/mnt/a b: #c"]
    assert {"name": "KVC_METRICS_ADDRESS", "value": "[::]:9000"} in container["env"]
    assert monitor["spec"]["selector"]["matchLabels"].items() <= template["metadata"]["labels"].items()
    assert container["ports"] == [{"name": monitor["spec"]["podMetricsEndpoints"][0]["port"], "containerPort": 9000}]
    assert monitor["metadata"]["labels"]["release"] == "prometheus"


@pytest.mark.parametrize(("size", "arena"), [("64Gi", 64 << 30), ("2Ti", 2 << 40)])
def test_the_memory_limit_lets_a_large_arena_grow_to_its_size(size, arena):
    resources = agent_pod(dram={"size": size})["containers"][0]["resources"]
    request, limit = (quantity(resources[kind]["memory"]) for kind in ("requests", "limits"))
    assert arena + arena // 64 + (128 << 20) < min(request, limit - limit // _RESERVE_SHARE) < arena * 1.05


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"image": {"repository": ""}}, "set image.repository"),
        ({"dram": {"size": "64G"}}, "dram.size.*Mi.Gi.Ti"),
        ({"dram": {"size": "0"}}, "dram.size"),
        ({"dram": {"sise": "1Gi"}}, "sise"),
        ({"disk": {"size": 500}}, "disk.size"),
        ({"disk": {"hostPath": "nvme"}}, "disk.hostPath"),
        ({"runAsUser": 0}, "runAsUser"),
        ({"metrics": {"port": 80}}, "metrics.port"),
        ({"nodeSelector": {"gpu": True}}, "nodeSelector.gpu.*string"),
    ],
    ids=str,
)
def test_a_wrong_value_is_refused_with_its_cause(values, cause):
    outcome = helm("template", CHART, **{"image": {"repository": "engine"}} | values)
    assert outcome.returncode == 1 and re.search(cause, outcome.stderr)


def test_every_file_names_this_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    (model,) = yaml.safe_load(STACK_VALUES.read_text())["servingEngineSpec"]["modelSpec"]
    texts = [(ROOT / path).read_text() for path in ("deploy/Dockerfile", "docs/kubernetes.md")]
    tags = [tag for text in texts for tag in re.findall(r"vllm-kvconnector:(\S+)", text)]
    assert {chart["version"], chart["appVersion"], model["tag"], *tags} == {metadata.version("kvconnector")}
