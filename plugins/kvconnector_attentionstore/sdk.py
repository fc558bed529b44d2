"""Implements the SDK driver, which stores records through Baidu's `attentionstore_sdk`."""

import functools
import operator
import struct
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from kvconnector import ConfigError
from kvconnector.backend import Status
from kvconnector.settings import Settings
from kvconnector_attentionstore import readiness, shapes, staging
from kvconnector_attentionstore.chain import Chain
from kvconnector_attentionstore.driver import Driver, Moved
from kvconnector_attentionstore.settings import AttentionStoreSettings, ShapeName
from kvconnector_attentionstore.shapes import Client, Identity, Library, Records
from kvconnector_attentionstore.staging import Buffer

_KEY_TOKENS = 16  # of 16 bits each: a whole key, whatever the engine's block size
_FIRST_DERIVED_TOKEN = 1 << 30  # beyond every vocabulary, and within an int32
_MOST_INSTANCES = 256
_REPORT_SECONDS = 5.0


@dataclass(eq=False)
class _Instance:
    lock: threading.Lock = field(default_factory=threading.Lock)
    client: Client | None = None
    is_ready: bool = False


class SdkDriver(Driver):
    """Uses two SDK instances for each scope: one for real tokens, and one for tokens derived from keys.

    Each has its own model version. A block without real tokens is stored as a separate prompt of one block. The SDK
    could find a longer prompt only from its first block, which a window group or a request that starts in the middle of
    a chain does not know.
    """

    def __init__(self, core: Settings, own: AttentionStoreSettings, library: Library) -> None:
        self._core, self._own, self._library = core, own, library
        self._instance = functools.lru_cache(_MOST_INSTANCES)(lambda _: _Instance())
        self._instances_lock = threading.Lock()
        self._serial = threading.Lock() if own.sdk_serial else None
        self._overdue_report: Future[None] | None = None
        self._shape = readiness.result(readiness.started(self._probe), own.ready_timeout + readiness.PROBE_SECONDS)

    def match(self, chain: Chain, run: range, timeout: float) -> Iterator[Sequence[int]]:
        for (tokens, start, places), seconds in zip(_prompts(chain, run), _shares(timeout), strict=False):
            with self._calling(chain, seconds) as client:
                count = _count(client.match(tokens, start, seconds), len(places))
            yield places[:count]
            if count < len(places) and not chain.windowed:
                return

    def read(self, chain: Chain, run: range, buffer: Buffer, timeout: float) -> Moved:
        return self._move("read", chain, run, buffer, timeout)

    def write(self, chain: Chain, run: range, buffer: Buffer, timeout: float) -> Moved:
        return self._move("write", chain, run, buffer, timeout)

    def report(self, chain: Chain, end: int, on_device: bool) -> None:
        """The SDK's call has no timeout. If it hangs it is abandoned, and no other report is sent until it returns."""
        if chain.tokens is None or self._core.rank:
            return
        if self._overdue_report and not self._overdue_report.done():
            raise TimeoutError("an earlier report has not returned")
        tokens = chain.tokens[: end * chain.block_size]

        def send() -> None:
            with self._calling(chain, _REPORT_SECONDS) as client:
                client.report(tokens, on_device)

        sending = readiness.started(send)
        try:
            readiness.result(sending, _REPORT_SECONDS)
        finally:
            if not sending.done():
                self._overdue_report = sending

    def close(self) -> None:
        self._instance.cache_clear()  # the SDK has no known way to close but to drop it

    def _move(self, verb: Literal["read", "write"], chain: Chain, run: range, buffer: Buffer, timeout: float) -> Moved:
        done, k, deadline = 0, buffer.address, time.monotonic() + timeout
        try:
            for (tokens, start, places), seconds in zip(_prompts(chain, run), _shares(timeout), strict=False):
                # V starts half a record after K and only even ids are used, so each block is one contiguous record.
                records = Records(k, k + buffer.stride // 2, [2 * (place - run.start) for place in places])
                with self._calling(chain, seconds) as client:
                    buffer.suspect = True
                    done += _count(client.move(verb, tokens, start, records, seconds), len(places))
                if run.start + done < places.stop:  # possibly a timeout, so the buffer stays suspect
                    if time.monotonic() >= deadline:
                        return Moved(done, _late(timeout))
                    return Moved(done, Status.MISS if verb == "read" else Status.FULL)
                buffer.suspect = False
        except OSError as error:
            return Moved(done, error)
        return Moved(done, Status.OK)

    @contextmanager
    def _calling(self, chain: Chain, timeout: float) -> Iterator[Client]:
        """Yield the chain's SDK instance for one call, and turn the SDK's errors into `OSError`."""
        with _held(self._serial, timeout), self._translated(timeout):
            yield self._client(chain, timeout)

    @contextmanager
    def _translated(self, timeout: float) -> Iterator[None]:
        deadline = time.monotonic() + timeout
        try:
            yield
        except self._library.error as error:
            kind = TimeoutError if time.monotonic() >= deadline else OSError
            raise kind(f"the AttentionStore SDK said: {error}") from error

    def _client(self, chain: Chain, timeout: float) -> Client:
        kind, block_size = ("keys", _KEY_TOKENS) if chain.tokens is None else ("tokens", chain.block_size)
        who = self._identity(f"{chain.scope[:16].hex()}-{kind}", block_size, chain.block_bytes)
        with self._instances_lock:
            instance = self._instance(who)
        with _held(instance.lock, timeout):
            if instance.client is None:
                instance.client = shapes.construct(self._library, self._shape, who, self._own.sdk_refuses_none)
            if not instance.is_ready:
                readiness.wait_until_ready(instance.client, block_size, self._library.error, timeout)
                instance.is_ready = True
            return instance.client

    def _identity(self, tag: str, block_size: int, block_bytes: int) -> Identity:
        core, own, half = self._core, self._own, staging.record_bytes(block_bytes) // 2
        version = f"{own.model_version}-{tag}"
        return Identity(own.namespace, own.pod(core), version, block_size, half, own.device(core), core.dp_id)

    def _probe(self) -> ShapeName:
        """Find out which constructor this build of the SDK has, and wait until the service is ready."""
        own, who, refusals = self._own, self._identity("probe", _KEY_TOKENS, 1), []
        present = self._library.shapes()
        if own.sdk_shape != "auto" and own.sdk_shape not in present:
            raise ConfigError(f"AS_SDK_SHAPE={own.sdk_shape} does not fit this SDK: use {' or '.join(present)}")
        for shape in present if own.sdk_shape == "auto" else [own.sdk_shape]:
            with self._translated(own.ready_timeout):
                try:
                    client = shapes.construct(self._library, shape, who, own.sdk_refuses_none)
                except TypeError as error:
                    refusals.append(f"as {shape}, {error}")
                    continue
                readiness.wait_until_ready(client, _KEY_TOKENS, self._library.error, own.ready_timeout)
                return shape
        raise ConfigError(
            f"the constructor of attentionstore_sdk refused its arguments ({'; '.join(refusals)}): "
            "check AS_SDK_SHAPE, or set AS_DRIVER=embedded"
        )


def _prompts(chain: Chain, run: range) -> Iterator[tuple[Sequence[int], int, range]]:
    """Yield the tokens and the start index of each SDK call, and the places that it covers."""
    if chain.tokens is not None:
        yield chain.tokens[: run.stop * chain.block_size], run.start, run
        return
    for place in run:
        words = struct.unpack(f"<{_KEY_TOKENS}H", chain.keys[place])
        yield [_FIRST_DERIVED_TOKEN + word for word in words], 0, range(place, place + 1)


def _count(answer: Any, most: int) -> int:
    if hasattr(answer, "__index__") and 0 <= answer <= most:
        return operator.index(answer)
    raise OSError(f"the AttentionStore SDK answered {answer!r} when asked about {most} blocks")


def _shares(timeout: float) -> Iterator[float]:
    """Yield the timeout for each of several consecutive calls, which is the time left. Then raise `TimeoutError`."""
    deadline = time.monotonic() + timeout
    yield timeout
    while (left := deadline - time.monotonic()) > 0:
        yield left
    raise _late(timeout)


def _late(timeout: float) -> TimeoutError:
    return TimeoutError(f"the AttentionStore SDK did not finish in {timeout:.3g} s")


@contextmanager
def _held(lock: "threading.Lock | None", seconds: float) -> Iterator[None]:
    if lock and not lock.acquire(timeout=seconds):
        raise TimeoutError("an earlier call to the AttentionStore SDK has not returned")
    try:
        yield
    finally:
        if lock:
            lock.release()
