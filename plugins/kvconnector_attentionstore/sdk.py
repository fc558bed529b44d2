"""Implements the SDK driver, which stores records through Baidu's `attentionstore_sdk`."""

import operator
import struct
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Literal

from kvconnector.backend import Status
from kvconnector.settings import Settings
from kvconnector_attentionstore import readiness, staging
from kvconnector_attentionstore.chain import Chain
from kvconnector_attentionstore.driver import Driver, Moved
from kvconnector_attentionstore.instances import Instances
from kvconnector_attentionstore.settings import AttentionStoreSettings
from kvconnector_attentionstore.shapes import Identity, Records
from kvconnector_attentionstore.staging import Buffer

_KEY_TOKENS = 16  # of 16 bits each: a whole key, whatever the engine's block size
_FIRST_DERIVED_TOKEN = 1 << 30  # beyond every vocabulary, and within an int32
_REPORT_SECONDS = 5.0


class SdkDriver(Driver):
    """Uses two SDK instances for each scope: one for real tokens, and one for tokens derived from keys.

    Each has its own model version. A block without real tokens is stored as a separate prompt of one block. The SDK
    could find a longer prompt only from its first block, which a window group or a request that starts in the middle of
    a chain does not know.

    The SDK's known callers register one block geometry in a namespace, so each geometry has a namespace of its own.
    With `unsplit`, all use AS_NAMESPACE itself, as release 0.1.0 did.
    """

    def __init__(
        self, core: Settings, own: AttentionStoreSettings, instances: Instances, unsplit: bool = False
    ) -> None:
        self._core, self._own, self._instances, self._unsplit = core, own, instances, unsplit
        self._overdue_report: Future[None] | None = None

    def wait_until_ready(self, chain: Chain) -> None:
        """Make the instance for `chain`, and wait for the service. Raises `ConfigError` or `OSError`."""
        probing = readiness.started(lambda: self._instances.probe(self._identity(chain)))
        readiness.result(probing, self._own.ready_timeout + readiness.PROBE_SECONDS)

    def match(self, chain: Chain, run: range, timeout: float) -> Iterator[Sequence[int]]:
        who = self._identity(chain)
        for (tokens, start, places), seconds in zip(_prompts(chain, run), _shares(timeout), strict=False):
            with self._instances.calling(who, "match", seconds) as client:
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
            with self._instances.calling(self._identity(chain), "report", _REPORT_SECONDS) as client:
                client.report(tokens, on_device)

        sending = readiness.started(send)
        try:
            readiness.result(sending, _REPORT_SECONDS)
        finally:
            if not sending.done():
                self._overdue_report = sending

    def close(self) -> None:
        self._instances.close()

    def _move(self, verb: Literal["read", "write"], chain: Chain, run: range, buffer: Buffer, timeout: float) -> Moved:
        done, k, who, deadline = 0, buffer.base, self._identity(chain), time.monotonic() + timeout
        try:
            for (tokens, start, places), seconds in zip(_prompts(chain, run), _shares(timeout), strict=False):
                # V starts half a record after K and only even ids are used, so each block is one contiguous record.
                records = Records(k, k + who.half, [2 * (buffer.first + place - run.start) for place in places])
                with self._instances.calling(who, verb, seconds) as client:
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

    def _identity(self, chain: Chain) -> Identity:
        core, own, half = self._core, self._own, staging.record_bytes(chain.block_bytes) // 2
        kind, block_size = ("keys", _KEY_TOKENS) if chain.tokens is None else ("tokens", chain.block_size)
        namespace = own.namespace if self._unsplit else f"{own.namespace}-{block_size}x{half}"
        version = f"{own.model_version}-{chain.scope[:16].hex()}-{kind}"
        return Identity(namespace, own.pod(core), version, block_size, half, own.device(core), core.dp_id)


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
