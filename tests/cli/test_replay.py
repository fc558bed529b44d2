import gzip
import json
import re
import sys

import pytest
from typer.testing import CliRunner

from kvconnector.cli import app
from tests.eviction.workloads import as_lines, chat

TRACE = [[1, 2, 3], [4], [1, 2, 5], [4, 6]]  # LRU hits 1 of 9 blocks in a cache of 2, and 3 in a cache of 5
PLAIN = as_lines(TRACE)


@pytest.fixture
def replay(tmp_path):
    def replay(content, *flags):
        path = tmp_path / "a [b]$trace$"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return CliRunner().invoke(app, ["replay", str(path), *map(str, flags)], catch_exceptions=False).stdout

    return replay


def rates(output):
    return [(row["policy"], row["capacity_blocks"], row["hit_rate"]) for row in json.loads(output)["results"]]


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        gzip.compress(PLAIN.encode(), mtime=0),
        "\ufeff" + PLAIN.replace("\n", "\r\n \r\n").rstrip(),
        re.sub(r"([0-9]+)", r'"\1"', PLAIN, count=5),
        re.sub(r"([0-9]+)", r"\1.0", PLAIN, count=5),
        as_lines([[f"id-{block}" for block in ids] for ids in TRACE]),
        as_lines([[1, 2, 3], [2], [1, 2, 5], [2, 2]]),
        PLAIN.replace('1536, "hash_ids": [1, 2, 3', '1600, "hash_ids": [1, 2, 3, 99')
        + '{"input_length": 9, "hash_ids": [7]}',
    ],
    ids=["plain", "gzip", "windows", "quotes", "floats", "texts", "unchained", "part blocks"],
)
def test_a_trace_is_read_however_it_was_saved(replay, content):
    output = replay(content, "--capacity-blocks", 2, "--capacity-blocks", 5, "--policy", "LRU", "--json")
    assert rates(output) == [("lru", 2, 1 / 9), ("lru", 5, 3 / 9)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"{", "not a JSON object"),
        (b"[" * 100_000, "not a JSON object"),
        (b'{"hash_ids": []}', "input_length"),
        (b'{"input_length": true, "hash_ids": []}', "input_length"),
        (b'{"input_length": -1, "hash_ids": []}', "input_length"),
        (b'{"input_length": 512}', "hash_ids"),
        (b'{"input_length": 512, "hash_ids": [null]}', "neither a whole number"),
        (b'{"input_length": 512, "hash_ids": [1e30]}', "neither a whole number"),
        (b'{"input_length": 2048, "hash_ids": [1]}', "--block-tokens"),
        (b'{"input_length": 64, "hash_ids": [1, 2, 3, 4]}', "--block-tokens"),
        ("{}".encode("utf-16"), "UTF-8"),
        (b" " * (17 << 20), "16 MiB"),
    ],
    ids=range(12),
)
def test_a_bad_line_is_named_by_number(replay, line, cause):
    with pytest.raises(ValueError, match=f"line 6 of .*{cause}"):
        replay(f"{PLAIN}\n".encode() + line)


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        ("", [], "no request"),
        (gzip.compress(PLAIN.encode(), mtime=0)[:-9], [], "cut short"),
        (PLAIN, ["--policy", "best"], "use one of default, lru"),
        (PLAIN, ["--capacity", "1GB"], "add --model"),
        (PLAIN, ["--capacity", "1MB", "--model", "llama3-8b"], "less than one block"),
        (PLAIN, ["--bytes-per-token", "lots"], "--bytes-per-token 'lots'"),
        (PLAIN, ["--disk-blocks", 5], "add --queue"),
        (PLAIN, ["--plot", "chart.txt"], ".png"),
    ],
    ids=range(8),
)
def test_a_mistake_is_named(replay, content, flags, cause):
    with pytest.raises(ValueError, match=cause):
        replay(content, *flags)


@pytest.mark.parametrize(
    ("config", "size"),
    [
        ({"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096}, 131072),
        ({"text_config": {"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}}, 70272),
        ({"n_layer": 12, "n_head": 12, "n_embd": 768}, 36864),
    ],
)
def test_a_model_turns_blocks_into_gib_and_back(replay, tmp_path, config, size):
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = json.loads(replay(PLAIN, "--model", tmp_path, "--capacity", size * 512 * 5 + 1, "--json"))
    gib = size * 512 * 5 / 2**30
    assert report["results"] == [{"policy": "default", "capacity_blocks": 5, "hit_rate": 3 / 9, "capacity_gib": gib}]


def test_a_configuration_without_sizes_is_refused(replay, tmp_path):
    (tmp_path / "config.json").write_text('{"num_layers": "2", "n_head": 1, "head_dim": 8}')
    with pytest.raises(ValueError, match="use --bytes-per-token"):
        replay(PLAIN, "--model", tmp_path)


def test_the_table_and_the_chart_cover_a_range_of_capacities(replay, tmp_path):
    flags = ["--policy", "lru", "--policy", "clairvoyant", "--model", "llama3-8b", "--queue", 4]
    output = replay(as_lines(chat(60)), *flags, "--plot", tmp_path / "chart.svg")
    assert re.findall(r"clairvoyant +([0-9]+) +([0-9.]+)", output)[-2:] == [("100", "6.2"), ("300", "18.8")]
    assert re.search(r"lru +300 .*% +100\.0%", output)
    assert all(text in (tmp_path / "chart.svg").read_text() for text in ("GiB", "clairvoyant", "a [b]$trace$"))


def test_a_chart_without_matplotlib_says_what_to_install(replay, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ValueError, match="pip install matplotlib"):
        replay(PLAIN, "--plot", "chart.png")
