"""Reads and writes objects, each of which is one value or is split into parts."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from kvconnector.backend import Status
from kvconnector_redis import parts
from kvconnector_redis.connection import Command, Pipeline
from kvconnector_redis.parts import LARGEST_VALUE, Manifest, manifest_name
from kvconnector_redis.servers import FULL, Servers

_SCAN_COUNT = 1000
_DAMAGED = 1  # a size that no object has, so that `verify` calls it bad


class Objects:
    """The objects on `servers`. A call's `deadline` is a `time.monotonic`, and its buffers have one size."""

    def __init__(self, servers: Servers) -> None:
        self._servers = servers
        self._has_met_parts = False

    def exist_whole(self, names: Sequence[str], deadline: float) -> list[bool]:
        """Say which objects exist, where none can be split. This takes one round trip."""
        return list(map(bool, self._servers.each("EXISTS", names, deadline)))

    def exist(self, names: Sequence[str], deadline: float) -> list[bool]:
        """Say which objects exist, as one value or with all their parts."""
        counts, manifests = self._with_manifests("EXISTS", names, deadline)
        found = self._on_parts("EXISTS", names, manifests, deadline)
        return [bool(count or (some and all(some))) for count, some in zip(counts, found, strict=True)]

    def get(self, names: Sequence[str], buffers: Sequence[memoryview], deadline: float) -> list[Status]:
        if len(buffers[0]) > LARGEST_VALUE:
            return self._get_large(names, buffers, deadline)
        sizes = self._servers.run(Pipeline([("GET", name) for name in names], buffers, fills=True), deadline)
        return list(map(_status, sizes, buffers))

    def put(self, names: Sequence[str], buffers: Sequence[memoryview], deadline: float) -> Iterable[Status]:
        if len(buffers[0]) > LARGEST_VALUE:
            return map(self._put_large, names, buffers, itertools.repeat(deadline))
        return [Status.FULL if reply is FULL else Status.OK for reply in self._set(names, buffers, deadline)]

    def delete(self, names: Sequence[str], deadline: float) -> None:
        _, manifests = self._with_manifests("UNLINK", names, deadline)
        self._servers.each("UNLINK", _split_names(names, manifests), deadline)

    def touch(self, names: Sequence[str], deadline: float) -> None:
        """Mark objects as used."""
        if self._has_met_parts:
            _, manifests = self._with_manifests("TOUCH", names, deadline)
            names = _split_names(names, manifests)
        self._servers.each("TOUCH", names, deadline)

    def sizes(self, prefix: str, seconds: float) -> Iterator[tuple[str, int]]:
        """Yield the name and size of each object that begins with `prefix`, unless it lacks a part."""
        seen: set[str | None] = {None}  # SCAN may give a name twice
        for page in self._scan(prefix, seconds):
            names = [name for name in dict.fromkeys(map(parts.object_name, page)) if name and name not in seen]
            seen.update(names)
            deadline = time.monotonic() + seconds
            wholes, manifests = self._with_manifests("STRLEN", names, deadline)
            lengths = self._on_parts("STRLEN", names, manifests, deadline)
            sizes = map(_size, wholes, manifests, lengths)
            yield from ((name, size) for name, size in zip(names, sizes, strict=True) if size)

    def clear(self, prefix: str, seconds: float) -> None:
        """Delete every key that begins with `prefix`, including parts that have no manifest."""
        for page in self._scan(prefix, seconds):
            self._servers.each("UNLINK", page, time.monotonic() + seconds)

    def _scan(self, prefix: str, seconds: float) -> Iterator[list[str]]:
        for address in self._servers.primaries(time.monotonic() + seconds):
            cursor = None
            while cursor != b"0":
                command = ("SCAN", cursor or b"0", "MATCH", f"{prefix}*", "COUNT", _SCAN_COUNT)
                cursor, page = self._servers.ask(address, command, time.monotonic() + seconds)
                yield [name.decode() for name in page if name.isascii()]

    def _get_large(self, names: Sequence[str], buffers: Sequence[memoryview], deadline: float) -> list[Status]:
        wholes, manifests = self._with_manifests("STRLEN", names, deadline)
        statuses, owners, pieces = [], [], []
        commands: list[Command] = []
        for name, buffer, whole, reply in zip(names, buffers, wholes, manifests, strict=True):
            spans, manifest = parts.spans(len(buffer)), Manifest.parse(reply)
            if whole == len(buffer):  # from a client that does not split
                commands += [("GETRANGE", name, span.start, span.stop - 1) for span in spans]
            elif not whole and manifest and manifest.size == len(buffer):
                commands += [("GET", part) for part in manifest.part_names(name)]
            else:
                statuses.append(Status.CORRUPT if whole or reply is not None else Status.MISS)
                continue
            owners += [len(statuses)] * len(spans)
            pieces += [buffer[span] for span in spans]
            statuses.append(Status.OK)
        sizes = self._servers.run(Pipeline(commands, pieces, fills=True), deadline)
        for owner, command, size, piece in zip(owners, commands, sizes, pieces, strict=True):
            was_evicted = size == 0 and command[0] == "GETRANGE"
            if statuses[owner] is Status.OK:
                statuses[owner] = Status.MISS if was_evicted else _status(size, piece)
        return statuses

    def _put_large(self, name: str, value: memoryview, deadline: float) -> Status:
        self._has_met_parts = True
        manifest = Manifest.of(value)
        names = manifest.part_names(name)
        if FULL not in self._set(names, [value[span] for span in parts.spans(len(value))], deadline):
            (before,) = self._servers.run(Pipeline([("SET", manifest_name(name), manifest.text(), "GET")]), deadline)
            if before == -1:
                self.delete([name], deadline)
                raise ConnectionError("a key of another type had a block's name, and has been deleted")
            if before is not FULL:
                if (replaced := Manifest.parse(before)) and replaced.version != manifest.version:
                    self._servers.each("UNLINK", replaced.part_names(name), deadline)
                return Status.OK
        self._servers.each("UNLINK", names, deadline)
        return Status.FULL

    def _set(self, names: Sequence[str], values: Sequence[memoryview], deadline: float) -> list[Any]:
        return self._servers.run(Pipeline([("SET", name) for name in names], values), deadline)

    def _with_manifests(self, verb: str, names: Sequence[str], deadline: float) -> tuple[list[Any], list[Any]]:
        """In one round trip, run `verb` on each whole value and get each manifest."""
        commands = [(verb, name) for name in names] + [("GET", manifest_name(name)) for name in names]
        replies = self._servers.run(Pipeline(commands), deadline)
        self._has_met_parts |= any(replies[len(names) :])
        return replies[: len(names)], replies[len(names) :]

    def _on_parts(self, verb: str, names: Sequence[str], manifests: Sequence[Any], deadline: float) -> list[list[Any]]:
        """Run `verb` on the parts that the manifests name, and return the replies for each object."""
        listed = list(map(_part_names, names, manifests))
        replies = iter(self._servers.each(verb, list(itertools.chain.from_iterable(listed)), deadline))
        return [list(itertools.islice(replies, len(some))) for some in listed]


def _status(size: int | None, buffer: memoryview) -> Status:
    return Status.MISS if size is None else Status.OK if size == len(buffer) else Status.CORRUPT


def _size(whole: int, reply: object, lengths: list[int]) -> int:
    """Return an object's size from the replies about its whole value, its manifest and its parts. 0 means absent."""
    if whole or reply is None:
        return _DAMAGED if whole < 0 else whole
    if not all(lengths):
        return 0
    manifest = Manifest.parse(reply)
    return manifest.size if manifest and manifest.size == sum(lengths) else _DAMAGED


def _part_names(name: str, reply: object) -> list[str]:
    return manifest.part_names(name) if (manifest := Manifest.parse(reply)) else []


def _split_names(names: Sequence[str], manifests: Sequence[object]) -> list[str]:
    """Return the names of the manifests that exist, and of their parts."""
    found = [(name, reply) for name, reply in zip(names, manifests, strict=True) if reply is not None]
    return [stored for name, reply in found for stored in (manifest_name(name), *_part_names(name, reply))]
