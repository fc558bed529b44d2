"""Runs Mooncake's client in a separate process, which may crash, hang or be killed without harm to the engine.

It is run by path and imports only the standard library and Mooncake, so that it starts fast and stays small. The parent
imports it for the result codes and for `send` and `receive`. A link is a socket between the two processes.
"""

import ctypes
import json
import mmap
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

NO_SPACE = -200
BAD_PARAMETER = -600  # also: the object is larger than its buffer
OTHER_WRITER = -601
NOT_READY = -703
MISSING = -704
EXISTS = -705
LEASE_EXPIRED = -707
TRANSFER_FAILED = -800

_PR_SET_PDEATHSIG = 1
_EVICTION_WAIT = 0.25  # the master makes room only after it has refused a put
_AT_ONCE = 0.9  # seconds: a write that fails sooner went to a dead memory holder, and not to a slow one
_PLACEMENTS = 24
_WRITER_WAIT = 1.0  # another writer of the same key is presumed dead after this many seconds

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

    def __init__(self, store: Any, piece_bytes: int) -> None:
        self._store, self._piece_bytes = store, piece_bytes
        self._lock = threading.Lock()
        self._staging: dict[int, tuple[mmap.mmap, int]] = {}  # never unmapped, as a failed get may write late

    def attach(self, serial: int, descriptor: int) -> None:
        """Map and register the parent's staging memory, the first time it comes."""
        with self._lock:
            if serial not in self._staging:
                memory = mmap.mmap(descriptor, 0)
                base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
                for offset in range(0, len(memory), self._piece_bytes):
                    if code := self._store.register_buffer(base + offset, min(self._piece_bytes, len(memory) - offset)):
                        raise RuntimeError(f"registering staging memory gave {code}; RDMA needs `ulimit -l unlimited`")
                self._staging[serial] = memory, base

    def exists(self, names: list[str]) -> Any:
        return self._store.batch_is_exist(names)

    def delete(self, names: list[str]) -> Any:
        return self._store.batch_remove(names, True)  # forced, since reading an object has just leased it

    def clear(self, prefix: str) -> Any:
        return self._store.remove_by_regex(f"^{prefix}[0-9a-f]+$", True)

    def reserve(self, name: str) -> Any:
        """Try to reserve one byte and release it, to learn whether the pool has any memory."""
        (code,) = self._store.batch_put_session_start([name], [1])
        return code or self._store.batch_put_session_revoke([name])[0]

    def get(self, names: list[str], serial: int, offsets: list[int], size: int) -> Any:
        addresses, sizes = zip(*(self._pieces(serial, offset, size) for offset in offsets), strict=True)
        if all(len(pieces) == 1 for pieces in addresses):  # only this call reports an object that is too short
            return self._store.batch_get_into(names, [pieces[0] for pieces in addresses], [size] * len(names))
        return self._store.batch_get_into_multi_buffers(names, addresses, sizes)

    def put(self, names: list[str], serial: int, offsets: list[int], size: int, patience: float) -> list[int]:
        """Store objects, and return 0 only for those that can now be read. Each retry loop lasts at most `patience`."""
        sources = {name: self._pieces(serial, offset, size) for name, offset in zip(names, offsets, strict=True)}
        began = time.monotonic()
        codes = self._write(names, sources, size)
        if time.monotonic() - began < _AT_ONCE:
            codes |= self._write_elsewhere(_having(codes, (TRANSFER_FAILED,)), sources, size, began + patience)
        for _ in _polls(min(_EVICTION_WAIT, patience), codes, (NO_SPACE,)):
            codes |= self._write(_having(codes, (NO_SPACE,)), sources, size)
        contested = (EXISTS, OTHER_WRITER, BAD_PARAMETER)  # the last: another thread here has a session on the name
        for _ in _polls(min(_WRITER_WAIT, patience), codes, contested):
            waiting = _having(codes, contested)
            codes |= {name: 0 for name, found in zip(waiting, self.exists(waiting), strict=True) if found == 1}
        if stuck := _having(codes, contested):  # a killed writer's claim blocks every put for 30 s, but no upsert
            taken = self._store.batch_upsert_from(stuck, [sources[name][0][0] for name in stuck], [size] * len(stuck))
            codes.update(zip(stuck, taken, strict=True))
        return [codes[name] for name in names]

    def _write(self, names: list[str], sources: dict[str, Pieces], size: int) -> dict[str, int]:
        # Not batch_put_from, which gives 0 for a name that someone else has only claimed. Checking with `exists`
        # afterwards would lease each new object, and a pool full of leased objects cannot evict.
        codes = dict(zip(names, self._store.batch_put_session_start(names, [size] * len(names)), strict=True))
        if claimed := _having(codes, (0,)):
            addresses, sizes = zip(*(sources[name] for name in claimed), strict=True)
            places = [[address - pieces[0] for address in pieces] for pieces in addresses]
            written = self._store.batch_put_from_multi_buffer_ranges(claimed, addresses, sizes, places)
            # Whatever the code: a holder that cannot be reached gives BAD_PARAMETER here.
            failed = {name: TRANSFER_FAILED for name, code in zip(claimed, written, strict=True) if code != size}
            if failed:
                self._store.batch_put_session_revoke(list(failed))
            if complete := [name for name in claimed if name not in failed]:
                codes.update(zip(complete, self._store.batch_put_session_end(complete), strict=True))
            codes |= failed
        return codes

    def _write_elsewhere(self, names: list[str], sources: dict[str, Pieces], size: int, end: float) -> dict[str, int]:
        """Retry failed writes. The master offers a killed holder's memory for 10 s, but chooses anew each time.

        The names are written one at a time, as in some versions one failure fails the whole batch.
        """
        codes: dict[str, int] = {}
        for name in names:
            for _ in range(_PLACEMENTS):
                if codes.get(name, TRANSFER_FAILED) == TRANSFER_FAILED and time.monotonic() < end:
                    codes |= self._write([name], sources, size)
            if codes.get(name, TRANSFER_FAILED) == TRANSFER_FAILED:
                break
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


def _serve(link: socket.socket, calls: Calls, busy: set[socket.socket]) -> None:
    with link:
        try:
            while True:
                (verb, arguments), descriptors = receive(link)
                busy.add(link)
                try:
                    for descriptor in descriptors:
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
        from mooncake.store import MooncakeDistributedStore
    except ImportError as error:
        send(control, {"import_error": str(error)})
        signal.pause()  # the parent ends this process, once it has read why
        return
    send(control, {})
    receive(control)
    store = MooncakeDistributedStore()
    code = store.setup(**orders["setup"])
    send(control, {"code": code})
    if code:
        signal.pause()
        return
    calls = Calls(store, orders["piece_bytes"])
    busy: set[socket.socket] = set()
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        threading.Thread(target=_serve, args=(_adopt(descriptors[0]), calls, busy), daemon=True).start()
    if not busy:  # closing during a call crashes
        store.close()
    os._exit(0)  # an ordinary exit also crashes if a thread is inside a call


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
