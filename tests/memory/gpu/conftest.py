import os

import pytest
import torch

from kvconnector.memory.gpu import fragments, paths, pipeline, registration
from tests.memory.gpu.hardware import Gpu, Simulated


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    if item.get_closest_marker("triton") and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.fail("this needs TRITON_INTERPRET=1: run make test-triton")


@pytest.fixture
def simulate(monkeypatch):
    """Gives a function that makes a simulated device. Chunks are small, as the interpreter is slow."""
    monkeypatch.setattr(pipeline, "CHUNK_BYTES", 20_000)
    monkeypatch.setattr(fragments, "SLOT_BYTES", 8192)
    monkeypatch.setattr(paths, "PROOF_SECONDS", 200)
    made = []
    yield lambda path="direct": made.append(Simulated(path)) or made[-1]
    assert not [problem for each in made if each.fake for problem in each.fake.misuse]


@pytest.fixture(autouse=True)
def quick_registration(monkeypatch):
    for name, value in (("PIECE_BYTES", 12 << 10), ("PAUSE_SECONDS", 0), ("LOOK_SECONDS", 0)):
        monkeypatch.setattr(registration, name, value)


@pytest.fixture(
    params=[
        "simulated-torch",
        *(pytest.param(f"simulated-{path}", marks=pytest.mark.triton) for path in ("ring", "direct")),
        *(pytest.param(f"gpu-{path}", marks=pytest.mark.gpu) for path in ("torch", "ring", "direct")),
    ]
)
def hardware(request, monkeypatch):
    kind, path = request.param.split("-")
    if kind == "simulated":
        return request.getfixturevalue("simulate")(path)
    monkeypatch.setattr(registration, "PIECE_BYTES", 1 << 20)
    return Gpu(path)
