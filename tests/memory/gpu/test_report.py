"""The parts of `make test-gpu` that can run without a GPU."""

import pytest
import torch

from kvconnector.cli.bench import copies, timing
from kvconnector.cli.bench.rig import Rig
from kvconnector.memory.gpu import fragments, registration
from tests.memory.gpu import report

pytestmark = pytest.mark.triton


def test_without_a_gpu_there_is_no_report(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="sees no GPU, so nothing was tested or measured"):
        report.main()
    assert not capsys.readouterr().out


def test_the_report_counts_the_tests_and_names_those_that_did_not_pass(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "def test_good(record_property): record_property('report', '64 MiB')\ndef test_bad(): assert 1 == 2\n"
    )
    expected = ["Tests: 1 passed, 1 failure (NOT PASSED)", "  64 MiB", "  failure: test_bad: assert 1 == 2"]
    assert report.run_tests(str(tmp_path)) == (False, expected)


def test_the_benchmark_measures_both_directions_alone_and_beside_a_busy_thread(simulate, monkeypatch):
    hardware, rig = simulate(), Rig("llama3-70b-tp8", 4 << 20)
    monkeypatch.setattr(fragments, "SLOT_BYTES", 1 << 20)
    monkeypatch.setattr(registration, "PIECE_BYTES", 1 << 20)
    monkeypatch.setattr(copies, "_pinned_copies", lambda _: dict.fromkeys("ab", timing.Contender(rig.memmove)))
    rig.cache = hardware.cache(rig.tensors)
    names = {figure.name for figure in copies.measure(rig, 1, 1)}
    assert {"save, local", "load, local", *(f"{verb} beside a busy Python thread" for verb in ("save", "load"))} < names
    assert hardware.fake.direct_bytes > 4 * rig.size
