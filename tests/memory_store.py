"""A `PackedBackend` called `packs` over a dict, which records its requests and can fail or wait at any of them."""

import io
from collections import Counter

import pytest

from kvconnector.keyvalue import PackedBackend
from kvconnector.keyvalue.packed import packs
from tests.testing.entry_points import register


class Store:
    def __init__(self):
        self.objects, self.requests, self.renewed = {}, [], []
        self.before = lambda verb, name: None

    def request(self, verb, name):
        self.requests.append((verb, name))
        self.before(verb, name)

    def counted(self):
        """Return how many requests of each kind there were since the last call."""
        requests, self.requests = self.requests, []
        return Counter(verb for verb, _ in requests)

    def name_of(self, connector, prefix, place):
        key = connector._model_scopes.scopes().full[0].stored_keys(prefix.keys)[place]
        return next(name for name in self.objects if name.endswith(key.hex()))


class _Stream(io.RawIOBase):
    """Cannot seek, and gives few bytes at a time, as a network does."""

    def __init__(self, data):
        self._data = io.BytesIO(data)

    def readinto(self, buffer):
        return self._data.readinto(buffer[:50_000])


class MemoryBackend(PackedBackend):
    store = Store()

    def open_object(self, name, offset, size, seconds):
        self.store.request("get", name)
        if (data := self.store.objects.get(name)) is None:
            raise FileNotFoundError(name)
        return _Stream(data[offset : offset + size])

    def write_object(self, name, data, seconds, *, replace):
        self.store.request("put", name)
        data = bytes(data)
        if replace:
            self.store.objects[name] = data
        elif self.store.objects.setdefault(name, data) is not data:
            raise FileExistsError(name)

    def delete(self, names, seconds):
        for name in names:
            self.store.request("delete", name)
            self.store.objects.pop(name, None)

    def list_folders(self, folder, seconds):
        return {name.rpartition("/")[0] + "/" for name, _ in self.list_object_sizes(folder, seconds)}

    def list_object_sizes(self, folder, seconds):
        self.store.request("list", folder)
        return [(name, len(data)) for name, data in list(self.store.objects.items()) if name.startswith(folder)]

    def renew_leases(self, groups, seconds):
        self.store.renewed += [name for group in groups for name in group]


@pytest.fixture
def far(monkeypatch, tmp_path):
    """Gives an empty store, in which a section has 8 of the default `Engine`'s blocks."""
    register(tmp_path, {"packs": "tests.memory_store:MemoryBackend"})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(packs, "_SECTION_BYTES", 8 * 16384)
    monkeypatch.setattr(MemoryBackend, "store", store := Store())
    monkeypatch.setattr("kvconnector.diagnose.near_miss._LONGEST_WAIT", 60)  # so that its listing ends in `connect`
    return store
