"""Infers requests from a connector's lookups, loads and saves, and writes one line of the trace for each.

A request's calls come in that order, and its loads and its saves each move forward along its chain. A call that goes
back begins the next request with the same prompt.
"""

import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from kvconnector.keys.layout import Layout
from kvconnector.keys.prefix import Prefix
from kvconnector.keys.scope import Scope
from kvconnector.recording.request_trace import Writer, model_digest
from kvconnector.settings import Settings

_MOST_REQUESTS = 1024
_MOST_KEYS = 1 << 19
_QUIET_SECONDS = 60.0  # without a call, after which a request's line is written
_QUIET_SECONDS_AFTER_SAVE = 5.0


@dataclass(eq=False)
class _Request:
    model: bytes
    keys: tuple[bytes, ...]
    prompt_blocks: int
    block_size: int
    arrived: float
    is_due: bool = False  # this process has yet to write its line
    quiet_at: float = 0.0
    loaded: dict[bytes, int] = field(default_factory=dict)  # by scope: where the last load began, plus one
    saved: dict[bytes, int] = field(default_factory=dict)  # by scope: where the last save ended


class CallTrace:
    """Records the requests of one session, whose first connector has `layouts`. All work is on the writer's thread."""

    def __init__(self, settings: Settings, layouts: Sequence[Layout], lookup_only: bool) -> None:
        self._settings, self._lookup_only = settings, lookup_only
        self._role = zlib.crc32(repr([lookup_only, settings.rank, *map(Layout.to_json, layouts)]).encode())
        self._requests: dict[tuple[bytes, bytes], _Request] = {}  # by model and prompt, the latest last
        self._keys = 0
        self._writer = Writer(settings, self._write_quiet)

    def note(self, verb: str, scope: Scope, prefix: Prefix, start: int) -> None:
        """Take note of a `lookup`, `load` or `save`. Returns at once."""
        if prefix._prompt_key and prefix.keys and not prefix._first_block:
            self._writer.submit(partial(self._follow, verb, scope, prefix, start, time.time()), len(prefix.keys))

    def close(self, seconds: float) -> None:
        self._writer.close(partial(self._write_quiet, float("inf")), seconds)

    def _follow(self, verb: str, scope: Scope, prefix: Prefix, start: int, now: float) -> None:
        name, keys = (model := model_digest(self._settings, scope.model), prefix._prompt_key), prefix.keys
        request = self._requests.get(name)
        if request and self._begins_another(request, verb, scope, prefix, start):
            self._end(name)
            request = None
        if request is None and verb == "save" and prefix._prompt_length is None:
            request = self._continued_by(model, scope, keys, start)
        if request is None:
            size = prefix.block_size
            request = self._requests[name] = _Request(model, keys, prefix._prompt_tokens // size, size, now)
            self._keys += len(keys)
            self._writer.attempt(partial(self._claim, request, b"".join(name)))
        elif len(keys) > len(request.keys):
            self._keys += len(keys) - len(request.keys)
            request.keys = keys
        if verb == "load":
            request.loaded[scope.digest] = start + 1
        elif verb == "save":
            request.saved[scope.digest] = len(keys)
        is_saved = verb == "save" and len(keys) >= request.prompt_blocks
        request.quiet_at = time.monotonic() + (_QUIET_SECONDS_AFTER_SAVE if is_saved else _QUIET_SECONDS)
        while len(self._requests) > _MOST_REQUESTS or (self._keys > _MOST_KEYS and len(self._requests) > 1):
            self._end(next(iter(self._requests)))

    def _begins_another(self, request: _Request, verb: str, scope: Scope, prefix: Prefix, start: int) -> bool:
        saved = request.saved.get(scope.digest, 0)
        if verb == "save":
            return start < min(saved, request.prompt_blocks)
        if verb == "load":
            return bool(saved) or start < request.loaded.get(scope.digest, 0)
        # A scheduler sees no load or save. It keeps a request's `Prefix`, and makes another for the next request.
        if self._lookup_only:
            return prefix.keys[0] is not request.keys[0]
        return bool(request.saved or request.loaded)

    def _continued_by(self, model: bytes, scope: Scope, keys: tuple[bytes, ...], start: int) -> _Request | None:
        """Return the request to which a save belongs whose prefix does not say where its prompt ends."""
        for request in reversed(self._requests.values()):
            last = min(len(keys), len(request.keys)) - 1
            if request.keys[last] == keys[last] and request.model == model:
                return request if request.saved.get(scope.digest, start) == start else None
        return None

    def _claim(self, request: _Request, prompt: bytes) -> None:
        request.is_due = self._writer.file.claim(prompt, self._role)

    def _end(self, name: tuple[bytes, bytes]) -> None:
        request = self._requests.pop(name)
        self._keys -= len(request.keys)
        self._write(request)

    def _write_quiet(self, now: float | None = None) -> None:
        now = now or time.monotonic()
        for request in self._requests.values():
            if request.quiet_at <= now:
                self._write(request)

    def _write(self, request: _Request) -> None:
        if request.is_due:
            request.is_due = False
            line = request.model, request.keys, request.prompt_blocks, request.block_size, request.arrived
            self._writer.attempt(partial(self._writer.file.append, *line))
