"""kvconnector beside vLLM's other connectors, each in a real multi-process engine on the CPU.

Run it with `make bench-vllm ARGS='...'`. The limit is the same engine with no connector, and every figure is held
against the limit's in the same round.

warm: the first token of a prompt with one token left to compute. The limit hits in vLLM's own prefix cache, which
      is emptied for the others. Each hit's length, token and log-probability are checked.
miss: prefill throughput on new prompts, until the last save has ended, with a tiny model that makes much KV from
      little compute. Some of the prompts are then sent again, to see that they were saved.
shared: the warm first token when every hit is read from a folder on a tmpfs, or from a Valkey server.
"""

import argparse
import ctypes
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from tests.benchmarks import vllm_report
from tests.benchmarks.vllm_contenders import CHUNK, CONTENDERS, LIMIT
from tests.benchmarks.vllm_engine import ENVIRONMENT
from tests.benchmarks.vllm_figures import WARM_MODEL, Miss, Warm, measure

CLONE_NEWNET = 0x40000000
PACKAGES = ["kvconnector", "vllm", "lmcache", "mooncake-transfer-engine-non-cuda", "torch"]
TABLES = {"warm": vllm_report.print_warm, "miss": vllm_report.print_miss, "shared": vllm_report.print_shared}


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, names = parser.add_argument, list(CONTENDERS)
    add("--only", nargs="+", choices=names, default=names, metavar="NAME", help=f"of {', '.join(names[1:])}")
    add("--figure", choices=list(TABLES), help="all by default")
    add("--rounds", type=int, default=7, help="after one that is not counted")
    add("--tokens", type=int, default=1024, help=f"cached in the warm prompt: a multiple of {CHUNK}")
    add("--prompts", type=int, default=24, help="in each round of misses")
    add("--json", type=Path, metavar="FILE", help="save every round")
    add("--chart", type=Path, metavar="FILE.svg", help="draw the warm first token")
    add("--from-json", type=Path, metavar="FILE", help="print and draw saved results, and measure nothing")
    options = parser.parse_args()
    if options.rounds < 1 or options.prompts < 1:
        parser.error("--rounds and --prompts must be at least 1")
    if options.tokens % CHUNK or not 0 < options.tokens < 8192:
        parser.error(f"--tokens must be a multiple of {CHUNK}, and under the model's 8192")
    if options.chart and (options.figure not in (None, "warm") or options.chart.suffix != ".svg"):
        parser.error("--chart takes the name of an .svg file, and needs the warm figure")
    for path in filter(None, (options.json, options.chart)):
        if not path.parent.is_dir():
            parser.error(f"there is no folder {str(path.parent)!r}")
    return options


def isolate():
    """Leave the caller's settings and, where that is allowed, the network: Mooncake listens on all interfaces."""
    for name in [name for name in os.environ if name.startswith(("KVC_", "LMCACHE_", "MC_", "MOONCAKE_", "VLLM_"))]:
        del os.environ[name]
    os.environ.update(ENVIRONMENT)
    if ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    else:
        print("Without a network namespace, Mooncake's clients listen on all interfaces.", file=sys.stderr)


def machine():
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{package} {version(package)}" for package in PACKAGES)
    return f"{named[1] if named else platform.machine()}, {len(os.sched_getaffinity(0))} cores; {versions}"


def run(options):
    from huggingface_hub import snapshot_download

    names = [name for name in CONTENDERS if name == LIMIT or name in options.only]
    entrants = {key: [name for name in names if not CONTENDERS[name].shared] for key in ("warm", "miss")}
    entrants["shared"] = [name for name in names if name == LIMIT or CONTENDERS[name].shared]
    chosen = [key for key in TABLES if options.figure in (None, key) and (options.figure or entrants[key][1:])]
    figures = {}
    with tempfile.TemporaryDirectory(prefix="kvc-bench-") as folder:
        for key in chosen:
            if key == "miss":
                figures[key] = Miss(folder, options.prompts)
            else:
                model = snapshot_download(WARM_MODEL, allow_patterns=["config.json", "model.safetensors"])
                figures[key] = Warm(model, options.tokens, entrants[key])
        isolate()
        results = {"machine": machine()}
        for key, figure in figures.items():
            results[key] = measure(figure, entrants[key], options.rounds)
            if options.json:
                options.json.write_text(json.dumps(results, indent=1) + "\n")
    return results


def read(path):
    try:
        results = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        sys.exit(f"{path} cannot be read: {error}")
    if not isinstance(results, dict) or "machine" not in results:
        sys.exit(f"{path} was not written by --json")
    return results


def main():
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # paused engines would outlive a plain death
    results = read(options.from_json) if options.from_json else run(options)
    print(results["machine"])
    for key, table in TABLES.items():
        if key in results:
            table(results[key])
    if options.chart:
        if "warm" not in results:
            sys.exit(f"{options.from_json} has no warm figure to draw")
        vllm_report.draw(results, options.chart)
    if any(
        one["ours"] and "failed" in one
        for key in TABLES & results.keys()
        for one in results[key]["contenders"].values()
    ):
        sys.exit("kvconnector did not run")


if __name__ == "__main__":
    main()
