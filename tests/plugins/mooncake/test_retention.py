import pytest

from tests.cli.conftest import cli
from tests.plugins.mooncake.support import raw_client, stored_names
from tests.tenants.suite import Retention

__all__ = ["cli"]


class TestMooncake(Retention):
    tier = "mooncake"

    @pytest.fixture(autouse=True)
    def content(self, cluster, tmp_path):
        def read():
            code = "with open(names[0], 'wb') as file: file.writelines(n.encode() + client.get(n) for n in names[1:])"
            raw_client(code, tmp_path / "content", *stored_names(cluster))
            return (tmp_path / "content").read_bytes()

        return read
