"""kvconnector beside SGLang's own `file` and `mooncake` backends, all driven by its real cache controller.

Run it with `make bench-sglang`. In each round every backend, in a new order, stores pages that no store has seen, and
a second controller with a client of its own finds and fetches them. Every page that comes back is compared.

The rounds are run twice: on new stores, where each page of memory is touched for the first time, and again after all
the stores have been emptied, so that memory is reused as it is in a store that has been full.
"""

import argparse
import ctypes
import logging
import os
import random
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from unittest import mock

import torch

import kvconnector_mooncake
from tests.plugins.sglang.harness import kv_pools, read_page, save_model, serving, tokens

CLONE_NEWNET = 0x40000000
RATIOS = [
    ("kvconnector local", "sglang file"),
    ("kvconnector mooncake", "sglang mooncake"),
    ("kvconnector local", "sglang mooncake"),
]


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="in each pass, after one that is not counted")
    parser.add_argument("--pages", type=int, default=64, help="in each round")
    parser.add_argument("--page-size", type=int, default=16, help="tokens")
    parser.add_argument("--layers", type=int, default=32, help="each with 8 KV heads of 128, in bfloat16")
    parser.add_argument("--layout", default="page_first", choices=["page_first", "page_first_direct"])
    return parser.parse_args()


def contenders(stack, folder, total_bytes):
    """Give each backend's variables and its arguments for `serving`. No store fills up, and all are in memory."""
    size = total_bytes * 5 // 4 + (64 << 20)
    ours, theirs = (stack.enter_context(kvconnector_mooncake.throwaway_cluster(size)).environment for _ in range(2))
    local = {"KVC_DRAM_DIR": f"{folder}/dram", "KVC_DRAM_SIZE": str(size), "KVC_DISK_SIZE": "0"}
    mooncake = {
        "master_server_address": theirs["MOONCAKE_MASTER"],
        "metadata_server": theirs["MOONCAKE_METADATA_SERVER"],
        "local_hostname": theirs["MOONCAKE_LOCAL_HOSTNAME"],
        "protocol": "tcp",
        "global_segment_size": 0,
    }
    # Without this, Mooncake's client fails when a batch has more than about 2,000 pieces.
    deep_queue = {"MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535", "MC_LOG_LEVEL": "ERROR"}
    return {
        "kvconnector local": (local | {"KVC_BACKEND": "local"}, {}),
        "sglang file": (
            {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": f"{folder}/files"},
            {"backend": "file", "extra": {}},
        ),
        "kvconnector mooncake": (ours | {"KVC_BACKEND": "mooncake"}, {}),
        "sglang mooncake": (deep_queue, {"backend": "mooncake", "extra": mooncake}),
    }


def one_round(writer, reader, token_ids):
    """Return the seconds to store the pages, and to find and fetch them."""
    keys, source, target = writer.keys(token_ids), writer.hosts["kv"], reader.hosts["kv"]
    written, read = writer.slots("kv", len(keys)), reader.slots("kv", len(keys))
    target.kv_buffer.zero_()
    began = time.perf_counter()
    stored = writer.write(token_ids, keys, written)
    between = time.perf_counter()
    fetched, _ = reader.read(reader.query(token_ids), read)
    ended = time.perf_counter()
    assert stored == fetched == len(keys), f"{stored} pages were stored and {fetched} fetched, of {len(keys)}"
    for was, now in zip(written[:: writer.page].tolist(), read[:: writer.page].tolist(), strict=True):
        assert torch.equal(read_page(source, was).view(torch.int64), read_page(target, now).view(torch.int64))
    return between - began, ended - between


def one_pass(ranks, options, first):
    speeds, order = {name: [] for name in ranks}, random.Random(first)
    for number in range(options.rounds + 1):
        for name in order.sample(list(ranks), len(ranks)):
            writer, reader = ranks[name]
            seconds = one_round(writer, reader, tokens(options.pages, first + number, options.page_size))
            if number:
                speeds[name].append([writer.hosts["kv"].kv_buffer.nbytes / 1e9 / taken for taken in seconds])
    return speeds


def empty(name, storage):
    if name == "sglang mooncake":
        storage.store.remove_all(force=True)  # its own clear spares what was read in the last ten seconds
    else:
        storage.clear()


def spread(values):
    return f"{statistics.median(values):6.2f} ({min(values):.2f} to {max(values):.2f})".ljust(24)


def report(title, speeds):
    print(f"\n{title}")
    print(f"{'GB/s: median (least to most)':44}{'  store':24}{'  find and fetch':24}")
    for name, rounds in speeds.items():
        print(f"{name:44}", *map(spread, zip(*rounds, strict=True)), sep="")
    print("Ratios, taken round by round")
    for ours, theirs in RATIOS:
        ratios = torch.tensor(speeds[ours]) / torch.tensor(speeds[theirs])
        print(f"{ours + ' / ' + theirs:44}", *map(spread, ratios.T.tolist()), sep="")


def main():
    options = parse()
    logging.basicConfig(level=logging.WARNING)
    if ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0:  # Mooncake's clients listen on all interfaces
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for name in [name for name in os.environ if name.startswith("MOONCAKE_")]:
        del os.environ[name]
    form = {"layout": options.layout, "pages": options.pages, "page": options.page_size, "layers": options.layers}
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm", prefix="kvconnector-bench-"))
        model = save_model(f"{folder}/model")
        stack.enter_context(serving(model, backend=None))  # pools can be made only under a server's arguments
        sides = [kv_pools(heads=8, dim=128, **form) for _ in ("writer", "reader")]
        source = sides[0][1].kv_buffer
        source.view(torch.int64).random_(-(1 << 63), (1 << 63) - 1)
        ranks = {}
        for name, (variables, storage) in contenders(stack, folder, source.nbytes * (options.rounds + 1)).items():
            with mock.patch.dict(os.environ, variables):
                ranks[name] = [stack.enter_context(serving(model, made=pools, **storage)) for pools in sides]
        print(f"{options.pages} pages of {source.nbytes / options.pages / 2**20:g} MiB, {options.layout}, ", end="")
        print(f"{options.rounds} rounds, {len(os.sched_getaffinity(0))} cores")
        report("New stores", one_pass(ranks, options, 0))
        for name, (writer, _) in ranks.items():
            empty(name, writer.storage)
        report("Stores that reuse their memory", one_pass(ranks, options, options.rounds + 1))


if __name__ == "__main__":
    main()
