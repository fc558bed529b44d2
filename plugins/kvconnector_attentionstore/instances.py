"""Makes and keeps the SDK's instances, and admits calls to each as the SDK's known callers do."""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Literal

from kvconnector import ConfigError
from kvconnector_attentionstore import readiness, shapes
from kvconnector_attentionstore.settings import AttentionStoreSettings, ShapeName
from kvconnector_attentionstore.shapes import Client, Identity, Library

_MOST_INSTANCES = 256
_BUSY = "an earlier call to the AttentionStore SDK has not returned"

Verb = Literal["match", "read", "write", "report"]


class _Turn:
    """A lock that its holder loses at its timeout, so that one call that hangs does not stop all later ones."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._held_until = 0.0

    @contextmanager
    def taken(self, seconds: float) -> Iterator[None]:
        deadline = time.monotonic() + seconds
        with self._changed:
            while (now := time.monotonic()) < self._held_until:
                if now >= deadline:
                    raise TimeoutError(_BUSY)
                self._changed.wait(min(deadline, self._held_until) - now)
            until = self._held_until = now + seconds
        try:
            yield
        finally:
            with self._changed:
                if self._held_until == until:
                    self._held_until = 0.0
                    self._changed.notify_all()


@dataclass(eq=False)
class _Instance:
    setting_up: threading.Lock = field(default_factory=threading.Lock)
    turns: dict[Verb, _Turn] = field(default_factory=lambda: {"read": _Turn(), "write": _Turn()})
    client: Client | None = None
    is_ready: bool = False
    calls: int = 0
    is_retired: bool = False


class Instances:
    """Has an instance for each `Identity` in recent use. Each runs at most one read and one write at a time."""

    def __init__(self, library: Library, own: AttentionStoreSettings) -> None:
        self._library, self._own = library, own
        self._shape: ShapeName = "plain"  # until `probe` has run
        self._lock = threading.Lock()
        self._instances: OrderedDict[Identity, _Instance] = OrderedDict()
        self._is_closed = False
        self._serial = threading.Lock() if own.sdk_serial else None

    def probe(self, who: Identity) -> None:
        """Make the first instance, with the constructor that this build of the SDK has, and wait until it is ready."""
        own, present, refusals = self._own, self._library.shapes(), []
        if own.sdk_shape != "auto" and own.sdk_shape not in present:
            raise ConfigError(f"AS_SDK_SHAPE={own.sdk_shape} does not fit this SDK: use {' or '.join(present)}")
        with self._translated(own.ready_timeout), self._using(who) as instance:
            for self._shape in present if own.sdk_shape == "auto" else [own.sdk_shape]:
                try:
                    instance.client = shapes.construct(self._library, self._shape, who, own)
                except TypeError as error:
                    refusals.append(f"as {self._shape}, {error}")
                else:
                    self._ready_client(instance, who, own.ready_timeout)
                    return
        raise ConfigError(
            f"the constructor of attentionstore_sdk refused its arguments ({'; '.join(refusals)}): "
            "check AS_SDK_SHAPE, or set AS_DRIVER=embedded"
        )

    @contextmanager
    def calling(self, who: Identity, verb: Verb, timeout: float) -> Iterator[Client]:
        """Yield the instance for one call, and turn the SDK's errors into `OSError`."""
        with _held(self._serial, timeout), self._translated(timeout), self._using(who) as instance:
            client, turn = self._ready_client(instance, who, timeout), instance.turns.get(verb)
            admitted: AbstractContextManager[None] = turn.taken(timeout) if turn else nullcontext()
            with admitted:
                yield client

    def close(self) -> None:
        """Stop every instance. One that is in a call is stopped when that returns."""
        with self._lock:
            self._is_closed = True
            idle = self._retire(keep=0)
        _stop(idle)

    @contextmanager
    def _using(self, who: Identity) -> Iterator[_Instance]:
        with self._lock:
            if self._is_closed:
                raise OSError("the attentionstore backend is closed")
            if (instance := self._instances.get(who)) is None:
                instance = self._instances[who] = _Instance()
            self._instances.move_to_end(who)
            instance.calls += 1
            idle = self._retire(keep=_MOST_INSTANCES)
        try:
            yield instance
        finally:
            with self._lock:
                instance.calls -= 1
                idle += [instance] if instance.is_retired and not instance.calls else []
            _stop(idle)

    def _retire(self, keep: int) -> list[_Instance]:
        """Forget all but the `keep` instances that were used last, and return those of them that are in no call."""
        retired = [self._instances.popitem(last=False)[1] for _ in range(len(self._instances) - keep)]
        for instance in retired:
            instance.is_retired = True
        return [instance for instance in retired if not instance.calls]

    def _ready_client(self, instance: _Instance, who: Identity, timeout: float) -> Client:
        with _held(instance.setting_up, timeout):
            if instance.client is None:
                instance.client = shapes.construct(self._library, self._shape, who, self._own)
            if not instance.is_ready:
                readiness.wait_until_ready(instance.client, who.block_size, self._library.error, timeout)
                instance.is_ready = True
            return instance.client

    @contextmanager
    def _translated(self, timeout: float) -> Iterator[None]:
        deadline = time.monotonic() + timeout
        try:
            yield
        except self._library.error as error:
            kind = TimeoutError if time.monotonic() >= deadline else OSError
            raise kind(f"the AttentionStore SDK said: {error}") from error


def _stop(instances: list[_Instance]) -> None:
    for instance in instances:
        if instance.client:
            instance.client.stop()


@contextmanager
def _held(lock: "threading.Lock | None", seconds: float) -> Iterator[None]:
    if lock and not lock.acquire(timeout=seconds):
        raise TimeoutError(_BUSY)
    try:
        yield
    finally:
        if lock:
            lock.release()
