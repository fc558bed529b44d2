"""An HTTP proxy on loopback that records every request to a store, and adds delay and faults."""

import os
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from fcntl import F_SETPIPE_SZ, fcntl
from urllib.parse import unquote

_PIPE_BYTES = 1 << 20


@dataclass
class Request:
    """`headers` have their names in lower case. `status` is that of the answer, once there is one."""

    method: str
    path: str
    query: str
    headers: dict
    status: int | None = None

    @property
    def is_listing(self):
        return "list-type" in self.query


@dataclass(frozen=True)
class Refuse:
    """Answer with an S3 error, and do not ask the store."""

    status: int = 503
    code: str = "SlowDown"
    message: str = "Please reduce your request rate."


@dataclass(frozen=True)
class Cut:
    """Pass on `after` bytes of the answer's body, or with None not even its head. Then close, or hang."""

    after: int | None = None
    hangs: bool = False


@dataclass(frozen=True)
class CutUpload:
    """Pass on `after` bytes of the request's body, set `reached`, and close once the client does."""

    after: int
    reached: threading.Event


HANG = "hang"  # until the client gives up; the store never sees the request


class Proxy:
    """Set `delay` (seconds), `busy_share` (of requests, which get a 503) or `fault` at any time.

    `fault(request)` returns `Refuse`, `Cut`, `CutUpload`, `HANG`, or something false for no fault.
    Bodies go from socket to socket within the kernel, so a benchmark can run through the proxy.
    """

    def __init__(self, upstream):
        self._upstream, self._lock, self._open = upstream, threading.Lock(), set()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.reset()
        threading.Thread(target=self._accept, daemon=True).start()

    def reset(self):
        self.delay, self.busy_share, self.fault = 0.0, 0.0, lambda request: None
        self.requests, self._owed = [], 0.0

    def take(self):
        """Return the requests since the last call."""
        with self._lock:
            taken, self.requests = self.requests, []
        return taken

    def close(self):
        with self._lock:
            for each in (self._listener, *self._open):
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        pipe = os.pipe()
        try:
            with suppress(PermissionError):  # a user's pipes have a limit in all
                fcntl(pipe[1], F_SETPIPE_SZ, _PIPE_BYTES)
            with suppress(OSError), client, socket.create_connection(self._upstream) as store:
                for each in (client, store):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                with self._lock:
                    self._open |= (both := {client, store})
                try:
                    while self._exchange(client, store, pipe):
                        pass
                finally:
                    with self._lock:
                        self._open -= both
        finally:
            for end in pipe:
                os.close(end)

    def _exchange(self, client, store, pipe):
        """Handle one request, and say whether the connection goes on."""
        line, headers = _parse(head := _through(client, b"\r\n\r\n"))
        method, target, _ = line.split()
        path, _, query = target.partition("?")
        request, size = Request(method, unquote(path), query, headers), int(headers.get("content-length", 0))
        with self._lock:
            self.requests.append(request)
            is_busy, self._owed = divmod(self._owed + self.busy_share, 1)
            fault = Refuse() if is_busy else self.fault(request)
        if self.delay:
            time.sleep(self.delay)
        if fault == HANG:
            return _wait_for_close(client)
        if isinstance(fault, Refuse):
            _discard(client, size)
            body = f"<Error><Code>{fault.code}</Code><Message>{fault.message}</Message></Error>".encode()
            request.status = fault.status
            head = b"HTTP/1.1 %d Refused\r\nContent-Length: %d\r\n\r\n" % (fault.status, len(body))
            client.sendall(head if method == "HEAD" else head + body)
            return True
        store.sendall(head)
        if isinstance(fault, CutUpload):
            _splice(client, store, pipe, min(size, fault.after))
            fault.reached.set()
            return _wait_for_close(client)
        is_whole = _splice(client, store, pipe, size)  # the store may answer and close without reading it all
        return self._answer(request, client, store, pipe, fault) and is_whole

    def _answer(self, request, client, store, pipe, cut):
        line, headers = _parse(head := _through(store, b"\r\n\r\n"))
        request.status = int(line.split()[1])
        size = 0 if request.method == "HEAD" else int(headers.get("content-length", 0))
        if cut:
            if cut.after is not None:
                client.sendall(head)
                _splice(store, client, pipe, min(size, cut.after))
            return cut.hangs and _wait_for_close(client)
        client.sendall(head)
        is_chunked = headers.get("transfer-encoding") == "chunked"
        while is_chunked:
            client.sendall(start := _through(store, b"\r\n"))
            is_chunked = _splice(store, client, pipe, int(start, 16) + 2) and int(start, 16)
        return _splice(store, client, pipe, size) and headers.get("connection") != "close"


def _through(source, end):
    """Read up to and with `end`, and nothing after it."""
    data = b""
    while not data.endswith(end):
        if not (seen := source.recv(8192, socket.MSG_PEEK)):
            raise ConnectionResetError
        before, found, _ = (data + seen).partition(end)
        data += source.recv(len(before + found) - len(data))
    return data


def _parse(head):
    line, *fields = head.decode("latin-1").strip().split("\r\n")
    return line, {name.lower(): value.strip() for name, _, value in (field.partition(":") for field in fields)}


def _splice(source, target, pipe, size):
    """Move `size` bytes. If `target` has closed, drop the rest and return False."""
    while size:
        if not (held := os.splice(source.fileno(), pipe[1], min(size, _PIPE_BYTES))):
            raise ConnectionResetError
        size -= held
        try:
            while held:
                held -= os.splice(pipe[0], target.fileno(), held)
        except ConnectionError:
            os.read(pipe[0], held)
            _discard(source, size)
            return False
    return True


def _discard(source, size):
    while size and (data := source.recv(min(size, _PIPE_BYTES))):
        size -= len(data)


def _wait_for_close(client):
    _discard(client, 1 << 60)
    return False
