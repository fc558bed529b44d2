"""The fake's store, its record of calls, and the hooks through which tests make it misbehave."""

import ctypes
import hashlib
import os
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from attentionstore_sdk.utils.err import AttentionStoreSDKError

calls = []
hooks = {}
"""By verb: `hook(call, proceed)` runs in place of the call, and `proceed()` does its work."""
misuses = []
"""The backend turns exceptions into misses, so tests look here too."""


def shape():
    return os.environ.get("FAKE_AS_SHAPE", "cuda")


def folder():
    return Path(os.environ["FAKE_AS_DIR"])


def require(condition, complaint):
    if not condition:
        misuses.append(complaint)
        raise ValueError(complaint)


def is_strict():
    """A lenient service also accepts what release 0.1.0 did, and no known caller does."""
    return not os.environ.get("FAKE_AS_LENIENT")


def whole_numbers(values, limit):
    return type(values) is list and all(type(value) is int and 0 <= value < limit for value in values)


@dataclass(frozen=True)
class Instance:
    namespace: str
    pod_name: str
    model_version: str
    shard_id: int
    shard_num: int
    layer_num: int
    block_size: int
    k_bytes: int
    v_bytes: int
    device_id: int
    dp_id: int
    gpu_count: int = 0
    state: dict = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self):
        names, numbers = list(vars(self).values())[:3], list(vars(self).values())[3:-1]
        require(all(type(name) is str and name for name in names), "names must be strings")
        require(whole_numbers(numbers, 1 << 31) and all(numbers[1:6]), "sizes must be positive integers")
        require(self.shard_id < self.shard_num, "no such shard")
        run(Call("construct", self), self._register)

    def _register(self):
        """A namespace keeps the geometry of its first instance, in whichever process that was."""
        geometry = repr((self.shard_num, self.layer_num, self.block_size, self.k_bytes, self.v_bytes))
        link = folder().with_name(f"{folder().name}-{hashlib.sha256(self.namespace.encode()).hexdigest()}")
        with suppress(FileExistsError):
            link.symlink_to(geometry)
        require(os.readlink(link) == geometry or not is_strict(), "this namespace has another geometry")

    def file(self, hash_id):
        """Neither the pod nor any size is part of the name, so only what a caller passes keeps entries apart."""
        name = repr((self.namespace, self.model_version, self.shard_id, hash_id))
        return folder() / f"{hashlib.sha256(name.encode()).hexdigest()}.block"


@dataclass
class Call:
    verb: str
    instance: Instance
    tokens: list = None
    start: int = None
    timeout: float = None
    hash_ids: list = None
    pieces: list = None  # for each block, the address and size of each layer's K and V
    options: dict = None


def run(call, proceed):
    require(not call.instance.state.get("stopped"), "this instance was stopped")
    calls.append(call)
    if (folder() / "down").exists():
        raise AttentionStoreSDKError("connection refused")
    return hooks[call.verb](call, proceed) if call.verb in hooks else proceed()


def match(call):
    require(type(call.timeout) is float and call.timeout > 0, "a timeout is a positive number of seconds")
    stored = (call.instance.file(hash_id).exists() for hash_id in call.hash_ids)
    return run(call, lambda: next((at for at, found in enumerate(stored) if not found), len(call.hash_ids)))


def stop(who):
    require(not any(who.state.get(verb) for verb in ("read", "write")), "stopped during a call")
    calls.append(Call("stop", who))
    who.state["stopped"] = True


def require_host_copy(h2h_copy):
    """All addresses here are the host's. FAKE_AS_NO_H2H stands for a build that wants the option off even so."""
    wanted = not os.environ.get("FAKE_AS_NO_H2H")
    require(h2h_copy is wanted or not is_strict(), f"h2h_copy must be {wanted}")


@contextmanager
def _alone(call):
    """Known callers have one reader and one writer for an instance. A call near or past its timeout does not count."""
    running, due = call.instance.state.setdefault(call.verb, []), time.monotonic() + call.timeout - 5
    require(max(running, default=0) < time.monotonic() or not is_strict(), f"another {call.verb} is running")
    running.append(due)
    try:
        yield
    finally:
        running.remove(due)


def move(call, layer_ids, k, v, ids):
    who = call.instance
    require(who.state.setdefault("bases", (k, v)) == (k, v) or not is_strict(), "the base addresses have changed")
    require(type(call.timeout) is float and call.timeout > 0, "a timeout is a positive number of seconds")
    require(layer_ids == list(range(who.layer_num)), "layer_ids must list every layer")
    require(all(whole_numbers(bases, 1 << 63) and len(bases) == who.layer_num for bases in (k, v)), "one base a layer")
    require(whole_numbers(ids, 1 << 31) and 0 < len(ids) == len(set(ids)), "block ids must be distinct integers")
    require(len(ids) == len(call.hash_ids), "the tokens must end with the last block that has an id")
    sides = [(base, size) for bases, size in ((k, who.k_bytes), (v, who.v_bytes)) for base in bases]
    call.pieces = [[(base + block * size, size) for base, size in sides] for block in ids]
    with _alone(call):
        return run(call, lambda: {"read": _read, "write": _write}[call.verb](call))


def _read(call):
    for done, (hash_id, pieces) in enumerate(zip(call.hash_ids, call.pieces, strict=True)):
        try:
            content = call.instance.file(hash_id).read_bytes()
        except FileNotFoundError:
            return done
        require(len(content) == sum(size for _, size in pieces), "this entry was written with another size")
        for address, size in pieces:
            ctypes.memmove(address, content[:size], size)
            content = content[size:]
    return len(call.pieces)


def _write(call):
    """An entry is never overwritten, which is the harder case for a caller."""
    for hash_id, pieces in zip(call.hash_ids, call.pieces, strict=True):
        if not (file := call.instance.file(hash_id)).exists():
            draft = file.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
            draft.write_bytes(b"".join(ctypes.string_at(address, size) for address, size in pieces))
            draft.rename(file)
    return len(call.pieces)
