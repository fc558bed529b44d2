"""Runs the Dockerfile's RUN command on its build context, with a virtual environment in place of the image."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow


def build(folder, **variables):
    rules = (ROOT / "deploy/Dockerfile.dockerignore").read_text().split()
    left_out = shutil.ignore_patterns(*(rule.removeprefix("**/") for rule in rules if rule.startswith("**/")))
    (context := folder / "src").mkdir()
    for path in (ROOT / rule[1:] for rule in rules if rule.startswith("!")):
        if path.is_dir():
            shutil.copytree(path, context / path.name, ignore=left_out)
        else:
            shutil.copy(path, context)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "system"], check=True)
    text = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "")
    (command,) = re.findall(r"^RUN --mount=type=bind,target=/src,rw (.*)", text, re.MULTILINE)
    (folder / "system/bin/uv").symlink_to(Path(sys.executable).with_name("uv"))
    variables |= dict(re.findall(r"^ARG (\w+)=(.*)", text, re.MULTILINE))
    variables |= {"PATH": f"{folder}/system/bin:/usr/bin:/bin", "UV_PYTHON": f"{folder}/system/bin/python3"}
    environment = os.environ | variables | {"PYTHONPATH": ""}
    command = command.replace("/src", str(context))
    return subprocess.run(command, shell=True, cwd=folder, env=environment, capture_output=True, text=True)


def test_it_installs_the_plugin_the_clients_and_the_node_agent(tmp_path):
    built = build(tmp_path)
    assert built.returncode == 0, built.stderr
    shutil.rmtree(tmp_path / "src")
    code = "import kvconnector_vllm, kvconnector.cli.node_agent, obstore, redis"
    subprocess.run([tmp_path / "system/bin/python3", "-I", "-c", code], check=True)


def test_it_fails_over_an_image_without_a_compiler(tmp_path):
    built = build(tmp_path, CC="false")
    assert built.returncode == 1 and "No module named 'kvconnector.memory._kernel'" in built.stderr
