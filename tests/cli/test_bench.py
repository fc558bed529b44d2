import json
import subprocess
import sys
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


@pytest.mark.parametrize(
    "arguments", [("--size", "lots"), ("--shape", "\x1b[2J"), ("--device", "tpu"), ("--size", "9T")]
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
