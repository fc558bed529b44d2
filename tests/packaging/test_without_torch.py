"""An install with no extra has neither torch nor safetensors. What needs them says so, and the rest works."""

import json
import shutil

import numpy as np
import pytest
import torch

from kvconnector import ModelIdentity
from kvconnector.dispatch import audit
from tests.format.golden import MODEL_FOLDER
from tests.support import ROOT


def last_line_of_error(environment, code):
    done = environment.run("python", "-c", f"import numpy as np, kvconnector as kvc\n{code}")
    assert done.returncode == 1
    return done.stderr.splitlines()[-1]


@pytest.mark.parametrize("package", ["torch", "safetensors"])
def test_the_package_is_not_brought_in(from_wheel, package):
    assert last_line_of_error(from_wheel, f"import {package}") == f"ModuleNotFoundError: No module named {package!r}"


def test_doctor_passes(from_wheel):
    done = from_wheel.run("kvconnector", "doctor")
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stdout + done.stderr


def test_the_example_of_backends_runs(from_wheel):
    done = from_wheel.run("python", ROOT / "examples/backends.py")
    assert "The loaded blocks equal the saved ones." in done.stdout, done.stderr


def test_a_safetensors_checkpoint_has_the_same_identity_as_with_torch(from_wheel, tmp_path):
    folder = shutil.copytree(MODEL_FOLDER, tmp_path / "model")
    code = "import sys, kvconnector as kvc; print(kvc.ModelIdentity.from_pretrained(sys.argv[1]).weights)"
    assert from_wheel.run("python", "-c", code, folder).stdout.strip() == ModelIdentity.from_pretrained(folder).weights


def test_bench_names_what_it_lacks(from_wheel):
    done = from_wheel.run("kvconnector", "bench")
    assert done.returncode == 1
    assert done.stderr == "kvconnector: bench needs torch and safetensors: run pip install torch safetensors\n"


@pytest.mark.parametrize(
    "code",
    [
        "kvc.PagedCache.from_addresses([(4096, 64, 64)], 16, num_blocks=2, dtype='uint8', device='cuda:0')",
        "kvc.ModelIdentity.from_tensors({'weight': np.zeros(4)})",
        "kvc.ModelIdentity.from_pretrained({folder}).weights",
    ],
    ids=["gpu", "arrays", "pytorch file"],
)
def test_a_call_that_needs_torch_names_the_remedy(from_wheel, code, tmp_path):
    torch.save({"weight": torch.zeros(4)}, tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text("{}")
    line = last_line_of_error(from_wheel, code.replace("{folder}", json.dumps(str(tmp_path))))
    assert "ConfigError: " in line and line.endswith("needs torch: run pip install torch")


def test_the_transformers_plugin_names_its_extra(from_wheel):
    line = last_line_of_error(from_wheel, "from kvconnector_transformers import CachedModel")
    assert line.startswith("ModuleNotFoundError: ") and line.endswith("run pip install torch transformers")


@pytest.mark.parametrize("dtype", [name for name in audit.TOLERANCES if name.startswith("float8")])
def test_an_audit_reads_fp8_as_torch_does(dtype):
    expected = torch.arange(256, dtype=torch.uint8).view(getattr(torch, dtype)).float().numpy()
    np.testing.assert_array_equal(audit._fp8_table(dtype), expected)
