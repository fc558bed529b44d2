import json
import subprocess
import sys
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kvconnector.cli import app


def kvconnector(*arguments):
    return subprocess.run([Path(sys.executable).with_name("kvconnector"), *arguments], capture_output=True, text=True)


def test_bench_compares_with_memmove_and_the_plain_ways_and_leaves_nothing(store):
    done = kvconnector("bench", "--size", "8m", "--rounds", "2", "--shape", "deepseek-mla", "--json")
    figures = json.loads(done.stdout)["results"]
    ways = ("local", "torch indexing", "safetensors on tmpfs")
    assert [figure["name"] for figure in figures] == [f"{verb}, {way}" for way in ways for verb in ("save", "load")]
    assert all(0 < figure["low"] <= figure["median"] <= figure["high"] for figure in figures)
    assert {figure["ratio_of"] for figure in figures} == {"speed of memmove"}
    assert not list(store["dram"].iterdir())


def test_the_host_benchmark_gives_cpu_and_wall_time_for_each_call(store, monkeypatch):
    for name, value in {"_SETTLE_SECONDS": 0, "_STEP_SECONDS": 0, "_FEW": 2000, "_MANY": 4000}.items():
        monkeypatch.setattr(import_module("kvconnector.cli.bench.host"), name, value)
    figures = json.loads(CliRunner().invoke(app, ["bench", "--host", "--rounds", "1", "--json"]).stdout)["results"]
    clocks = [figure["name"].rpartition(", ")[2] for figure in figures if figure["seconds"] > 0]
    assert clocks == ["wall", "CPU"] * 7 + ["CPU", "user CPU"]
    assert not list(store["dram"].iterdir())


@pytest.mark.parametrize(
    "arguments",
    [("--size", "lots"), ("--shape", "\x1b[2J"), ("--device", "tpu"), ("--size", "9T"), ("--host", "--full")],
)
def test_a_mistake_is_one_sentence_with_the_remedy(arguments):
    done = kvconnector("bench", *arguments)
    assert done.returncode == 1
    (sentence,) = done.stderr.splitlines()
    assert arguments[0] in sentence
    assert ": use " in sentence
    assert sentence.isprintable()


def test_the_version_is_printed():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"{version('kvconnector')}\n"
