"""The commands, on a bucket."""

import numpy as np

from kvconnector_s3 import bench
from tests.cli import QWEN, held, put
from tests.plugins.s3.server import ACCESS_KEY, SECRET_KEY
from tests.support import chain


def test_doctor_makes_a_round_trip_and_shows_no_secret(server, cli, monkeypatch):
    outcome = cli("doctor", "--json")
    assert (outcome.status, [each["tier"] for each in outcome.json["round_trips"]]) == (0, ["s3"])
    assert {"name": "AWS_ENDPOINT_URL", "value": server.proxy.url, "source": "environment"} in outcome.json["settings"]
    assert ACCESS_KEY not in outcome.out and SECRET_KEY not in outcome.out
    assert server.names() == []
    monkeypatch.setenv("KVC_S3_URL", "s3://absent")
    assert "create the bucket" in cli("doctor", "--json").json["problems"][-1]["message"]


def test_stats_verify_and_clear_keep_to_their_own_blocks(server, cli):
    put(chain(5))
    (name,) = server.names()
    put(chain(3), QWEN)
    put(chain(2), namespace="other")
    report = cli("stats", "--json").json
    assert [(tier["tier"], tier["blocks"]) for tier in report["tiers"]] == [("s3", 8)]
    assert sorted(row["model"] for row in report["identities"]) == ["llama", "qwen"]
    pack = bytearray(server.read(name))
    pack[len(pack) // 2] ^= 1
    server.write(name, pack)
    assert cli("verify").fails_with("1 bad block,")
    assert (cli("verify", "--drop").status, cli("verify").status, held(chain(5))) == (0, 0, 2)
    assert cli("clear", "--yes", "--model", "qwen").status == 0
    assert (held(chain(5)), held(chain(3), QWEN)) == (2, 0)
    assert cli("clear", "--yes").status == 0
    assert (held(chain(5)), held(chain(2), namespace="other")) == (0, 2)


def test_the_benchmarks_baseline_reads_every_byte_and_leaves_nothing(server, proxy):
    memory = np.zeros((5, 4096), np.uint8)
    with bench.contenders([(memory.ctypes.data, 4096, 4096)], range(5)) as contenders:
        ((name,), (read,)) = server.names(), contenders.values()
        assert len(server.read(name)) == memory.nbytes
        proxy.take()
        read()
        assert [(each.path, each.status) for each in proxy.take()] == [(f"/{server.bucket}/{name}", 200)]
    assert server.names() == []
