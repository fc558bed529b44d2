"""Sends pipelines of commands over a connection that redis-py has opened, and moves values without copying them.

redis-py would copy each value several times while it holds the GIL. Here the kernel moves a value between the socket
and its staging buffer in one system call. hiredis packs the commands, and parses the replies that are not such values.
"""

import select
import socket
import ssl
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

import hiredis
import redis

from kvconnector_redis.settings import Address, Url

Command = tuple[str | bytes | int, ...]

# A server builds all the replies to a pipeline before it serves anyone else, in memory that counts against maxmemory.
# So only two rounds of this size are unanswered at a time.
_ROUND_BYTES = 2 << 20
_SMALL = 16 << 10  # copying this much costs less than another system call

_pack = cast("Callable[[Command], bytes]", hiredis.pack_command)  # its stub allows only one argument


@dataclass(frozen=True)
class Pipeline:
    """Commands, each perhaps with a buffer. The reply to one that `fills` its buffer is the value's size, or None."""

    commands: Sequence[Command]
    buffers: Sequence[memoryview] = ()
    fills: bool = False  # otherwise a buffer is its command's last argument

    def select(self, indexes: Sequence[int]) -> "Pipeline":
        buffers = [self.buffers[at] for at in indexes] if self.buffers else ()
        return Pipeline([self.commands[at] for at in indexes], buffers, self.fills)

    def rounds(self) -> Iterator["Pipeline"]:
        first = size = 0
        for at, buffer in enumerate(self.buffers):
            if size and size + len(buffer) > _ROUND_BYTES:
                yield self.select(range(first, at))
                first, size = at, 0
            size += len(buffer)
        yield self.select(range(first, len(self.commands))) if first else self


def time_left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError("the deadline has passed")
    return seconds


def client_class(url: Url, address: Address) -> Any:
    """Return redis-py's class for connections to `address`."""
    if address.port is None:
        return redis.UnixDomainSocketConnection
    return redis.SSLConnection if url.uses_tls else redis.Connection


def place_of(address: Address) -> dict[str, Any]:
    """Return that class's arguments for `address`."""
    if address.port is None:
        return {"path": address.host}
    return {"host": address.host, "port": address.port, "socket_keepalive": True}


def _log_in_over_tls(client: Any) -> None:
    """In TLS 1.3 a server refuses a client's certificate after the handshake. Only a read gets its reason."""
    with suppress(OSError):
        client._sock.sendall(_pack(("PING",)))
    client._sock.recv(_SMALL)
    client.on_connect()


class Connection:
    """One thread's connection to one server. It raises `OSError` or `redis.RedisError`, and must then be closed."""

    def __init__(self, url: Url, address: Address, deadline: float) -> None:
        seconds = time_left(deadline)
        options = {**url.options, "protocol": 2, "socket_timeout": seconds, "socket_connect_timeout": seconds}
        if url.uses_tls:
            options["redis_connect_func"] = _log_in_over_tls
        self._client = client_class(url, address)(**place_of(address), **options)
        self._client.connect()
        self._socket: socket.socket = self._client._sock
        self._is_plain = not isinstance(self._socket, ssl.SSLSocket)
        if self._is_plain:
            self._socket.settimeout(None)
        self._parser = hiredis.Reader(protocolError=redis.InvalidResponse)
        self._unread = bytearray()
        self._deadline = deadline

    def exchange(self, pipeline: Pipeline, replies: list[Any], deadline: float, asking: bool = False) -> Iterator[None]:
        """Run `pipeline` and add its replies to `replies`. This yields before each wait, to give other nodes a turn.

        With `asking`, each command follows an ASKING, as a node demands for a slot that it is still importing.
        """
        self._deadline = deadline
        rounds = pipeline.rounds()
        if current := next(rounds, None):
            self._send_round(current, asking)
        while current:
            if following := next(rounds, None):
                self._send_round(following, asking)
            yield
            if current.fills:
                for buffer in current.buffers:
                    if asking:
                        self._read_line()
                    replies.append(self._read_value(buffer))
            else:
                step = 2 if asking else 1
                replies += self._read_replies(step * len(current.commands))[step - 1 :: step]
            current = following

    def is_usable(self) -> bool:
        """Say whether an idle connection is still open. A server closes them when it restarts, or after a timeout."""
        poll = select.poll()
        poll.register(self._socket, select.POLLRDHUP)
        return not poll.poll(0)

    def close(self) -> None:
        self._client.disconnect()

    def _send_round(self, pipeline: Pipeline, asking: bool) -> None:
        before = _pack(("ASKING",)) if asking else b""
        if pipeline.fills or not pipeline.buffers:
            self._send(before + before.join(map(_pack, pipeline.commands)))
            return
        unsent = bytearray()
        for command, buffer in zip(pipeline.commands, pipeline.buffers, strict=True):
            head = _pack((*command, b"")).removesuffix(b"$0\r\n\r\n")
            unsent += b"%b%b$%d\r\n" % (before, head, len(buffer))
            if len(buffer) <= _SMALL:
                unsent += buffer
            else:
                self._send(unsent)
                self._send(buffer)
                unsent = bytearray()
            unsent += b"\r\n"
        self._send(unsent)

    def _send(self, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            self._limit(socket.SO_SNDTIMEO)
            rest = rest[self._socket.send(rest) :]

    def _read_replies(self, count: int) -> list[Any]:
        replies: list[Any] = []
        for _ in range(count):  # and no more: the parser may also have those of the next round
            while (reply := self._parser.gets()) is False:
                self._parser.feed(self._receive())
            replies.append(reply)
        return replies

    def _read_value(self, buffer: memoryview) -> int | hiredis.ReplyError | None:
        """Read one reply into `buffer` if it is a value of that size, and discard it if it has another."""
        if (line := self._read_line()) == b"$-1":
            return None
        if line.startswith(b"-"):
            return hiredis.ReplyError(line[1:].decode(errors="replace"))
        if not (line.startswith(b"$") and line[1:].isdigit()):
            raise ConnectionError("the reply is not a value")
        if (size := int(line[1:])) == len(buffer):
            self._read_into(buffer)
        else:
            scrap = memoryview(bytearray(min(size, _ROUND_BYTES)))
            for first in range(0, size, _ROUND_BYTES):
                self._read_into(scrap[: size - first])
        if self._read_line():
            raise ConnectionError("the value is longer than announced")
        return size

    def _read_line(self) -> bytearray:
        while (end := self._unread.find(b"\r\n")) < 0:
            self._unread += self._receive()
        line = self._unread[:end]
        del self._unread[: end + 2]
        return line

    def _read_into(self, buffer: memoryview) -> None:
        filled = min(len(buffer), len(self._unread))
        buffer[:filled] = self._unread[:filled]
        del self._unread[:filled]
        while filled < len(buffer):
            self._limit(socket.SO_RCVTIMEO)
            if not (count := self._socket.recv_into(buffer[filled:], 0, socket.MSG_WAITALL if self._is_plain else 0)):
                raise ConnectionError("the server closed it")
            filled += count

    def _receive(self) -> bytes:
        self._limit(socket.SO_RCVTIMEO)
        if not (data := self._socket.recv(_SMALL)):
            raise ConnectionError("the server closed it")
        return data

    def _limit(self, option: int) -> None:
        """End the next call at the deadline. With Python's own timeout, it would retake the GIL for every packet."""
        seconds = time_left(self._deadline)
        if self._is_plain:
            microseconds = int(seconds * 1e6) + 1  # 0 would mean no limit
            self._socket.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", *divmod(microseconds, 10**6)))
        else:
            self._socket.settimeout(seconds)
