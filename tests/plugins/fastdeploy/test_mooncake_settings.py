"""A transfer process that has only FastDeploy's own Mooncake file."""

import json

import kvconnector_mooncake
from kvconnector_mooncake.settings import MooncakeSettings
from tests.plugins.fastdeploy.test_keys import staged  # noqa: F401


def test_fastdeploys_file_alone_stores_in_mooncake(staged, monkeypatch, tmp_path):  # noqa: F811
    with kvconnector_mooncake.throwaway_cluster("64MB") as cluster:
        file = {
            "local_hostname": "127.0.0.1",
            "master_server_addr": cluster.environment["MOONCAKE_MASTER"],
            "metadata_server": "P2PHANDSHAKE",
            "global_segment_size": 0,
            "protocol": "tcp",
        }
        (tmp_path / "mooncake.json").write_text(json.dumps(file))
        monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(tmp_path / "mooncake.json"))
        monkeypatch.setenv("MOONCAKE_PROTOCOL", "rdma")  # which FastDeploy ignores once there is a file
        writer = staged()
        writer.store.batch_set(**writer.batch(3))
        assert MooncakeSettings.read(writer.store._store.settings).protocol == "tcp"
        monkeypatch.setenv("KVC_BACKEND", "mooncake")
        assert staged().query(3) == 3
