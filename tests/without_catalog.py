"""Import `without_catalog` into a test module that counts a store's calls or objects one by one."""

import pytest

from kvconnector.dispatch.catalog import CatalogWriter


@pytest.fixture(autouse=True)
def without_catalog(monkeypatch):
    """Keeps the core from writing its catalog of scopes, which it does in the background."""
    monkeypatch.setattr(CatalogWriter, "is_due", lambda writer, scope: False)
