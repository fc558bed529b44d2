"""SGLang's controllers write in one process and read back in another, with every kind of host pool."""

import os
import tempfile

import pytest

import kvconnector_mooncake
from tests.plugins.sglang.harness import save_model, serving, tokens
from tests.support import run

PAGES = 7
LONG = 150  # more than SGLang passes in one call
POOLS = {
    "mha layer_first": {"layout": "layer_first"},
    "mha page_first": {"layout": "page_first"},
    "mha page_first_direct": {"layout": "page_first_direct"},
    "mha page_head": {"layout": "page_head"},
    "mha narrower values": {"v_head_dim": 4},
    "mha fp8": {"dtype": "float8_e4m3fn"},
    "mha one token a page": {"page": 1},
    "mha second of two ranks": {"rank": 1, "ranks": 2},
    "mla layer_first": {"kind": "mla", "layout": "layer_first"},
    "mla page_first": {"kind": "mla", "layout": "page_first"},
    "mla page_first_direct": {"kind": "mla", "layout": "page_first_direct"},
    "mla page_first_kv_split": {"kind": "mla", "layout": "page_first_kv_split"},
    "mla layer_first_kv_split": {"kind": "mla", "layout": "layer_first_kv_split"},
    "window and state": {"sides": ["swa", "mamba"]},
    "indexer": {"kind": "mla", "sides": ["indexer"]},
    "side pools only": {"logical": True, "sides": ["indexer", "swa"]},
}
# Each Mooncake client takes seconds to start, and a backend sees nothing of a layout but its regions.
ON_MOONCAKE = ["mha layer_first", "mla page_first", "window and state"]
CASES = [*(("local", name) for name in POOLS), *(("mooncake", name) for name in ON_MOONCAKE)]


def request(name, more=0):
    pages = LONG if name == "mha layer_first" else PAGES
    return pages, tokens(pages + more, list(POOLS).index(name), POOLS[name].get("page", 16))


def write_all(model):
    for backend, name in CASES:
        os.environ["KVC_BACKEND"] = backend
        pages, token_ids = request(name)
        with serving(model, **POOLS[name]) as rank:
            assert rank.backup(token_ids) == pages, (backend, name)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """One writer for all cases, since importing SGLang is slow. Gives the variables that lead to its stores."""
    model = save_model(tmp_path_factory.mktemp("model"))
    with (
        kvconnector_mooncake.throwaway_cluster("256MB") as cluster,
        tempfile.TemporaryDirectory(dir="/dev/shm") as dram,
    ):
        variables = {**cluster.environment, "KVC_DRAM_DIR": dram, "KVC_DISK_SIZE": "0", "KVC_TIMEOUT": "120"}
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("KVC_", "MOONCAKE_"))}
        code = "from tests.plugins.sglang.test_round_trip import write_all; write_all(sys.argv[1])"
        run(code, model, env=inherited | variables)
        yield variables


@pytest.mark.parametrize(("backend", "name"), CASES)
def test_another_process_reads_back_exactly_what_was_written(written, monkeypatch, model, backend, name):
    for variable, value in {**written, "KVC_BACKEND": backend}.items():
        monkeypatch.setenv(variable, value)
    pages, token_ids = request(name, more=2)
    with serving(model, **POOLS[name]) as rank:  # the same weights, in another folder
        assert rank.prefetch(token_ids) == pages
