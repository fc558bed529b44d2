"""The keys that each engine's plugin gave in format 1. A change to one orphans the stores of that engine's users."""

import json
import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from kvconnector.local.backend import LocalBackend

V1 = Path(__file__).parent / "v1"
MODEL_FOLDER = V1 / "model"
MODEL_CONFIG = json.loads((MODEL_FOLDER / "config.json").read_text())


def check(engine, case, found):
    assert found == json.loads((V1 / "keys" / f"{engine}.json").read_text())[case]


@contextmanager
def saving_golden_keys(engine, case):
    """Check the keys that are saved meanwhile. Their scopes are compared too, to show what has changed."""
    scopes, save = {}, LocalBackend.save

    def note_and_save(backend, request):
        if not request.transient:
            described = json.loads(request.description)
            del described["name"]  # a path, and no part of a key
            scope = scopes.setdefault(request.scope, described | {"keys": []})
            scope["keys"] = sorted({*scope["keys"], *(request.keys[place].hex() for place in request.wanted)})
        save(backend, request)

    with mock.patch.object(LocalBackend, "save", note_and_save), mock.patch.dict(os.environ, KVC_FINGERPRINT="sampled"):
        yield
    check(engine, case, sorted(scopes.values(), key=lambda scope: scope["layout"]))
