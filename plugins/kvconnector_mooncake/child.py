"""Runs Mooncake's client in a separate process, which may crash, hang or be killed without harm to the engine.

It is run by path and imports only the standard library and Mooncake, so that it starts fast and stays small. The parent
imports it for the result codes and for `send` and `receive`. A link is a socket between the two processes.
"""

import ctypes
import hashlib
import json
import mmap
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

NO_SPACE = -200
BAD_PARAMETER = -600  # also: the object is larger than its buffer
OTHER_WRITER = -601
NO_REPLICA = -702
NOT_READY = -703
MISSING = -704
LEASE_EXPIRED = -707
TRANSFER_FAILED = -800
OVER_QUOTA = -1700
UNKNOWN_TENANT = -1701
AVOIDED = -9000  # not one of Mooncake's: the object's holder has just failed, and was not asked

# Seconds. A transfer to a dead holder fails at once or at the next reconnection, 1 s later, and is then over. A failure
# that takes longer than this is a timeout, after which bytes may still move.
LATEST_REFUSAL = 5.0

_PR_SET_PDEATHSIG = 1
_EVICTION_WAIT = 0.25  # the master makes room only after it has refused a put
_PLACEMENTS = 64
_TO_REPLICATE, _TO_PLACE = 2.0, 12.0  # seconds of retrying a put: with all its replicas, and in all
_WRITER_WAIT = 1.0  # another writer of the same key is presumed dead after this many seconds
_FILE_WAIT = 0.1  # with --root_fs_dir, a put returns before its file is written
_SCRATCH_BYTES = 4096
_CONTESTED = (OTHER_WRITER, NOT_READY, MISSING)
# Mooncake spins while it waits for a transfer. At this niceness that leaves a core to the threads that move the bytes.
_WAITING_NICENESS = 10

Pieces = tuple[list[int], list[int]]  # addresses and sizes


def send(link: socket.socket, message: Any, descriptors: Sequence[int] = ()) -> None:
    """Send one line of JSON."""
    line = json.dumps(message).encode() + b"\n"
    if rest := line[link.sendmsg([line], _rights(descriptors), socket.MSG_NOSIGNAL) :]:
        link.sendall(rest, socket.MSG_NOSIGNAL)


def send_descriptor(control: socket.socket, descriptor: int) -> None:
    """Send the descriptor of a new link over the control socket."""
    control.sendmsg([b"+"], _rights([descriptor]), socket.MSG_NOSIGNAL)


def _rights(descriptors: Sequence[int]) -> list[tuple[int, int, bytes]]:
    return [(socket.SOL_SOCKET, socket.SCM_RIGHTS, bytes(ctypes.c_int(number))) for number in descriptors]


def receive(link: socket.socket) -> tuple[Any, list[int]]:
    """Return the next message and the descriptors that came with it. A link carries one message at a time."""
    line, descriptors = b"", []
    while not line.endswith(b"\n"):
        more, passed, _, _ = socket.recv_fds(link, 1 << 16, 1)
        if not more:
            raise ConnectionResetError("the other process has gone")
        line += more
        descriptors += passed
    return json.loads(line), descriptors


class Calls:
    """What the parent can ask for. Results are Mooncake's own codes, one for each name."""

    def __init__(self, store: Any, piece_bytes: int, configure: Callable[..., Any]) -> None:
        """`configure(**changes)` returns the user's `ReplicateConfig`, with `changes` to its attributes."""
        self._store, self._piece_bytes = store, piece_bytes
        self._as_asked, self._anywhere = configure(), configure(preferred_segment="")
        self._once = configure(preferred_segment="", replica_num=1)
        self._lock = threading.Lock()
        self._staging: dict[int, tuple[mmap.mmap, int]] = {}  # never unmapped, as a failed get may write late
        self._scratch = ctypes.create_string_buffer(_SCRATCH_BYTES)
        self._register(ctypes.addressof(self._scratch), _SCRATCH_BYTES)

    def attach(self, serial: int, descriptor: int) -> None:
        """Map and register the parent's staging memory, the first time it comes."""
        with self._lock:
            if serial not in self._staging:
                memory = mmap.mmap(descriptor, 0)
                self._register(base := ctypes.addressof(ctypes.c_char.from_buffer(memory)), len(memory))
                self._staging[serial] = memory, base

    def exists(self, names: list[str]) -> Any:
        return self._store.batch_is_exist(names)

    def renew(self, groups: list[list[str]]) -> None:
        """Lease each group in turn. Within one call, the master takes the names in a random order."""
        for names in groups:
            if min(self.exists(names)) < 0:
                return

    def delete(self, names: list[str], patience: float) -> list[int]:
        """Remove objects, waiting up to `patience` for those that are being written."""
        codes = self._remove(names)
        for _ in _polls(patience, codes, (NOT_READY,)):
            codes |= self._remove(_having(codes, (NOT_READY,)))
        return [codes[name] for name in names]

    def clear(self, prefix: str, patience: float) -> int:
        """Remove the objects whose names have `prefix`, and the files that a master with --root_fs_dir keeps of them.

        Mooncake itself leaves the files, and silently skips an object whose file is still being written.
        """
        pattern = f"^{prefix}[0-9a-f]+$"
        if (code := self._store.remove_by_regex(pattern, True)) < 0:
            return int(code)
        marker, end = prefix + os.urandom(8).hex(), time.monotonic() + patience
        content = [ctypes.addressof(self._scratch)], [_SCRATCH_BYTES]
        if refusal := self._write([marker], {marker: content}, end)[marker]:
            if code:  # removing objects has freed no memory, so they were in files, which cannot be found
                return refusal
        elif folder := self._find_folder(marker, end):
            files = {path.name: path for path in folder.glob(f"?/?/{prefix}*")}
            for name, code in zip(files, self.delete(list(files), patience) if files else (), strict=True):
                if code not in (0, MISSING):
                    return int(code)
                files[name].unlink(missing_ok=True)
        return int(self._store.remove_by_regex(pattern, True))

    def reserve(self, name: str) -> Any:
        """Try to reserve one byte and release it, to learn whether the pool has any memory."""
        (code,) = self._store.batch_put_session_start([name], [1])
        return code or self._store.batch_put_session_revoke([name])[0]

    def get(self, names: list[str], serial: int, offsets: list[int], size: int, avoid: list[str]) -> list[int]:
        """Read objects, except from the holders in `avoid`."""
        targets = {name: self._pieces(serial, offset, size) for name, offset in zip(names, offsets, strict=True)}
        holders = self.holders(names) if avoid else {}
        codes = {name: AVOIDED for name, holder in holders.items() if holder in avoid}
        codes |= self._read([name for name in names if name not in codes], targets, size)
        # Files are read through the local buffer, which all threads share and which may hold less than a batch.
        while waiting := _having(codes, (NO_SPACE,)):
            for _ in _polls(_WRITER_WAIT, codes, (NO_SPACE,)):
                codes |= self._read(waiting, targets, size)
                if _having(codes, (NO_SPACE,)) != waiting:
                    break
            else:
                break
        return [codes[name] for name in names]

    def holders(self, names: list[str]) -> dict[str, str]:
        """Return the address from which each of `names` would be read: that of its first replica in memory."""
        return {
            name: replica.get_memory_descriptor().buffer_descriptor.transport_endpoint
            for name, replicas in self._store.batch_get_replica_desc(names).items()
            for replica in reversed(replicas)
            if replica.is_memory_replica()
        }

    def silent_holders(self, names: list[str], patience: float) -> list[str]:
        """Read one byte from each holder of `names`, and return those that do not give it within `patience`."""
        samples = {holder: name for name, holder in self.holders(names).items()}
        silent, end = set(samples), time.monotonic() + patience

        def probe(holder: str) -> None:
            _lower_priority()
            place = [ctypes.addressof(self._scratch)]
            if self._store.get_into_ranges(place, [[samples[holder]]], [[[0]]], [[[0]]], [[[1]]]) == [[[1]]]:
                silent.discard(holder)

        for thread in [_start(probe, holder) for holder in samples]:
            thread.join(max(0.0, end - time.monotonic()))
        return list(silent)

    def put(self, names: list[str], serial: int, offsets: list[int], size: int, patience: float) -> list[int]:
        """Store objects, and return 0 only for those that can now be read. Retries end after about `patience`."""
        sources = {name: self._pieces(serial, offset, size) for name, offset in zip(names, offsets, strict=True)}
        end = time.monotonic() + patience
        codes = self._write(names, sources, end)
        for _ in _polls(min(_EVICTION_WAIT, patience / 3), codes, (NO_SPACE,)):
            codes |= self._write(_having(codes, (NO_SPACE,)), sources, end)
        for _ in _polls(min(_WRITER_WAIT, patience / 3), codes, _CONTESTED):
            codes |= self._write(_having(codes, _CONTESTED), sources, end)
        if stuck := _having(codes, _CONTESTED):  # a killed writer's claim blocks every put for 30 s, but no upsert
            addresses = [sources[name][0][0] for name in stuck]
            taken = self._store.batch_upsert_from(stuck, addresses, [size] * len(stuck), self._as_asked)
            codes.update(zip(stuck, taken, strict=True))
        return [codes[name] for name in names]

    def _register(self, base: int, size: int) -> None:
        for offset in range(0, size, self._piece_bytes):
            if code := self._store.register_buffer(base + offset, min(self._piece_bytes, size - offset)):
                raise RuntimeError(f"registering staging memory gave {code}; RDMA needs `ulimit -l unlimited`")

    def _remove(self, names: list[str]) -> dict[str, int]:
        """Remove objects, though they are leased, and their files, which Mooncake leaves."""
        files = self._files(names)
        codes = dict(zip(names, self._store.batch_remove(names, True), strict=True))
        for name in files.keys() & _having(codes, (0,)):
            with suppress(OSError):
                files[name].unlink()
        return codes

    def _files(self, names: list[str]) -> dict[str, Path]:
        return {
            name: path
            for name, replicas in self._store.batch_get_replica_desc(names).items()
            for replica in replicas
            if replica.is_disk_replica() and (path := Path(replica.get_disk_descriptor().file_path)).name == name
        }

    def _find_folder(self, marker: str, end: float) -> Path | None:
        """See in which folder the new object `marker` gets a file, if any. By then, earlier puts have theirs too."""
        while time.monotonic() < end:
            time.sleep(_FILE_WAIT)
            if file := self._files([marker]).get(marker):
                return file.parents[2]
            if self._store.batch_remove([marker], True) != [NOT_READY]:
                return None
        raise TimeoutError("files are still being written to the master's --root_fs_dir")

    def _read(self, names: list[str], targets: dict[str, Pieces], size: int) -> dict[str, int]:
        if not names:
            return {}
        addresses, sizes = zip(*(targets[name] for name in names), strict=True)
        if all(len(pieces) == 1 for pieces in addresses):  # only this call reports an object that is too short
            codes = self._store.batch_get_into(names, [pieces[0] for pieces in addresses], [size] * len(names))
        else:
            codes = self._store.batch_get_into_multi_buffers(names, addresses, sizes)
        return dict(zip(names, codes, strict=True))

    def _write(self, names: list[str], sources: dict[str, Pieces], end: float) -> dict[str, int]:
        """Put objects and lease them. These are plain puts, since the session calls write no file and no SSD replica.

        The master offers a killed holder's memory for 10 s, but chooses anew each time. So failed puts are repeated:
        first without a preferred holder, which may be the dead one, and then with one replica, as too few may be alive.
        """
        codes: dict[str, int] = {}
        failed, replication, first = names, self._as_asked, time.monotonic()
        for attempt in range(_PLACEMENTS):
            began = time.monotonic()
            addresses, sizes = zip(*(sources[name] for name in failed), strict=True)
            written = self._store.batch_put_from_multi_buffers(failed, addresses, sizes, replication)
            codes.update(zip(failed, written, strict=True))
            failed, now = _having(codes, (TRANSFER_FAILED,)), time.monotonic()
            if not failed or now > min(began + LATEST_REFUSAL, first + _TO_PLACE, end):
                break
            replication = self._anywhere if now < first + _TO_REPLICATE and attempt < _PLACEMENTS // 2 else self._once
        # A put also gives 0 for a name that someone else has only claimed. And without the lease that this takes, the
        # later blocks of a chain could evict the earlier ones.
        if accepted := _having(codes, (0,)):
            for name, found in zip(accepted, self.exists(accepted), strict=True):
                codes[name] = NOT_READY if found == 0 else min(found, 0)
        return codes

    def _pieces(self, serial: int, offset: int, size: int) -> Pieces:
        """Cut an object wherever it crosses from one registered piece into the next."""
        base, step = self._staging[serial][1], self._piece_bytes
        starts = [offset, *range((offset // step + 1) * step, offset + size, step)]
        ends = [*starts[1:], offset + size]
        return [base + start for start in starts], [end - start for start, end in zip(starts, ends, strict=True)]


def _having(codes: dict[str, int], wanted: Sequence[int]) -> list[str]:
    return [name for name, code in codes.items() if code in wanted]


def _polls(seconds: float, codes: dict[str, int], wanted: Sequence[int]) -> Iterator[None]:
    """Yield after ever longer pauses, while there is time and some name has a `wanted` code."""
    end, pause = time.monotonic() + seconds, 0.002
    while _having(codes, wanted) and (left := end - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause = min(2 * pause, 0.05)
        yield


def _start(function: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _lower_priority() -> None:
    """Lower the priority of this thread alone, for good."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, os.getpid()) + _WAITING_NICENESS)


def _serve(link: socket.socket, calls: Calls, busy: set[socket.socket]) -> None:
    with link:
        try:
            while True:
                (verb, arguments), descriptors = receive(link)
                busy.add(link)
                try:
                    for descriptor in descriptors:  # the parent keeps the links of transfers apart from the others
                        _lower_priority()
                        calls.attach(arguments["serial"], descriptor)
                    answer = {"result": getattr(calls, verb)(**arguments)}
                except Exception as error:  # noqa: BLE001 - Mooncake's; the parent raises it
                    answer = {"error": f"{type(error).__name__}: {error}"}
                finally:
                    busy.discard(link)
                    for descriptor in descriptors:
                        os.close(descriptor)
                send(link, answer)
        except ConnectionError:
            return


def _adopt(descriptor: int) -> socket.socket:
    link = socket.socket(fileno=descriptor)
    link.setblocking(True)
    return link


def _join(new_store: Callable[[], Any], arguments: dict[str, Any], host: str) -> tuple[Any, int]:
    """Return a client and the code of its setup. If its name is taken, Mooncake picks a free port on `host`.

    The port in a name only tells clients apart. An HTTP metadata server keeps a killed client's name for good, and etcd
    would let the workers that share one settings file overwrite each other's.
    """
    name = arguments["local_hostname"]
    if name != host and _claim(name) and (store := new_store()).setup(**arguments) == 0:
        return store, 0
    store = new_store()
    return store, store.setup(**arguments | {"local_hostname": host})


def _claim(name: str) -> bool:
    """Say whether no other process in this network namespace has `name`, and keep it until this one ends."""
    with socket.socket(socket.AF_UNIX) as claim:
        try:
            claim.bind(b"\0kvconnector-mooncake-" + hashlib.sha256(name.encode()).hexdigest().encode())
        except OSError:
            return False
        claim.detach()
    return True


def _main(parent: int, descriptor: int) -> None:
    # The kernel kills us when the parent ends. A thread could not, while we are paused or Mooncake holds the GIL.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        return
    control = _adopt(descriptor)
    orders, _ = receive(control)
    if "command" in orders:
        os.execv(orders["command"][0], orders["command"])
    sys.path[:] = orders["path"]
    try:
        from mooncake.store import MooncakeDistributedStore, ReplicateConfig
    except ImportError as error:
        send(control, {"import_error": str(error)})
        signal.pause()  # the parent ends this process, once it has read why
        return
    send(control, {})
    receive(control)

    def configure(**changes: Any) -> Any:
        replication = ReplicateConfig()
        for name, value in (orders["replication"] | changes).items():
            setattr(replication, name, type(getattr(replication, name))(value))  # an enum comes as its number
        return replication

    store, code = _join(MooncakeDistributedStore, orders["setup"], orders["host"])
    if code:
        send(control, {"code": code})
        signal.pause()
        return
    calls = Calls(store, orders["piece_bytes"], configure)
    send(control, {"code": 0})
    busy: set[socket.socket] = set()
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        _start(_serve, _adopt(descriptors[0]), calls, busy)
    if not busy:  # closing during a call crashes
        store.close()
    os._exit(0)  # an ordinary exit also crashes if a thread is inside a call


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
