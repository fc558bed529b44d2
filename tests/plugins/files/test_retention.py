import pytest

from tests.tenants import content_of
from tests.tenants.suite import Retention


class TestFiles(Retention):
    tier, knows_salts = "files", True

    @pytest.fixture(autouse=True)
    def content(self, folder):
        return lambda: content_of(folder.data)
