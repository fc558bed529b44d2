"""Implements the `attentionstore` backend in terms of a driver's match, read and write."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from kvconnector import BackendUnavailable, ConfigError
from kvconnector.backend import Backend, Inventory, Request, Status, printable
from kvconnector.settings import Settings
from kvconnector_attentionstore import old_namespace, staging
from kvconnector_attentionstore.chain import Chain, runs
from kvconnector_attentionstore.damage import Damage
from kvconnector_attentionstore.driver import Driver, Moved
from kvconnector_attentionstore.embedded import EmbeddedDriver
from kvconnector_attentionstore.instances import Instances
from kvconnector_attentionstore.inventory import EmbeddedInventory, SdkInventory
from kvconnector_attentionstore.sdk import SdkDriver
from kvconnector_attentionstore.settings import AttentionStoreSettings
from kvconnector_attentionstore.shapes import Library

logger = logging.getLogger("kvconnector")

_ONLY = range(1)  # the place of the block in the one-block chain of a spare name


class AttentionStoreBackend(Backend):
    """Stores blocks through the SDK driver or the embedded driver.

    The SDK cannot delete, so a corrupt block is stored again under a spare name: another key, derived from the block's,
    that a reader tries after the first copy fails.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._own = AttentionStoreSettings.load(settings.env_file)
        self._driver = _open_driver(settings, self._own)
        self._staging = staging.Staging()
        self._damage = Damage()

    def lookup(self, request: Request) -> None:
        chain = Chain.of(request)
        for found in self._matching(request, chain, request.wanted):
            # A block known to be corrupt is a miss, or an engine that saves only its misses would never repair it.
            request.report([place for place in found if self._usable(request, chain, place)], Status.OK)

    def load(self, request: Request) -> None:
        chain = Chain.of(request)
        if not (stored := self._match(request, chain, request.wanted)):
            return
        with self._reporting(request, chain, stored[-1] + 1, on_device=True):
            # Damage does not end the load: only a block that was read can be found corrupt, and so be repaired.
            for run in runs(stored, staging.capacity(chain.block_bytes)):
                failed, moved = self._read(request, chain, run, run)
                for place in failed:
                    self._read_spares(request, chain, place)
                if moved.obstacle is Status.MISS:
                    return

    def save(self, request: Request) -> None:
        chain = Chain.of(request)
        wanted = list(itertools.takewhile(lambda place: self._repair(request, chain, place), request.wanted))
        stored = set(self._match(request, chain, wanted))
        request.report(sorted(stored), Status.OK)
        if not (lacking := [place for place in wanted if place not in stored]):
            return
        with self._reporting(request, chain, wanted[-1] + 1, on_device=False):
            for run in runs(lacking, min(self._own.write_slice_block_num, staging.capacity(chain.block_bytes))):
                moved = self._write(request, chain, run, run)
                request.report(run[: moved.count], Status.OK)
                _report_obstacle(request, run, moved)
                if moved.count < len(run):
                    return  # later blocks are useless without this one

    def time_limit(self, operation: str) -> float | None:
        return self._own.save_limit(self.settings) if operation == "save" else None

    def clear(self) -> bool:
        return self._driver.clear()

    @classmethod
    def open_inventories(cls, settings: Settings, open_backend: Callable[[], Backend]) -> Sequence[Inventory]:
        try:
            own = AttentionStoreSettings.load(settings.env_file)
            if isinstance(_find_sdk(own), Library):
                return [SdkInventory(settings.backend)]
            return EmbeddedInventory.of_each_tier(settings, own, open_backend)
        except ConfigError as error:  # as when it fails to open, so that a command still covers the other backends
            raise BackendUnavailable(str(error)) from error

    def drain(self, seconds: float) -> bool:
        return self._driver.drain(seconds)

    def close(self) -> None:
        self._driver.close()
        self._staging.close()

    def _matching(self, request: Request, chain: Chain, places: Sequence[int]) -> Iterator[Sequence[int]]:
        for run in runs(places):
            count = 0
            for found in self._driver.match(chain, run, _remaining(request)):
                count += len(found)
                yield found
            if count < len(run) and not chain.windowed:
                return

    def _match(self, request: Request, chain: Chain, places: Sequence[int]) -> list[int]:
        return [place for found in self._matching(request, chain, places) for place in found]

    def _read(self, request: Request, chain: Chain, run: range, places: range) -> tuple[list[int], Moved]:
        """Load `run` of `chain` into the request's `places`. Returns the corrupt places, and the driver's result."""
        with self._staging.buffer(chain.block_bytes) as buffer:
            moved = self._driver.read(chain, run, buffer, _remaining(request))
            verdicts = dict(zip(places, buffer.deliver(request, places[: moved.count]), strict=False))
        good = [place for place in verdicts if verdicts[place]]
        request.report(good, Status.OK)
        for place in good:
            self._damage.forget(request.keys[place])
        _report_obstacle(request, places, moved)
        return [place for place in verdicts if not verdicts[place]], moved

    def _write(self, request: Request, chain: Chain, run: range, places: range) -> Moved:
        """Store the request's `places` as `run` of `chain`. A slice keeps its own timeout past the save's deadline."""
        with self._staging.buffer(chain.block_bytes) as buffer:
            buffer.fill(request, places)
            return self._driver.write(chain, run, buffer, self._own.write_slice_timeout)

    def _read_spares(self, request: Request, chain: Chain, place: int) -> None:
        """Try a corrupt block's spare names in order, until one has an intact copy or is unused."""
        request.report([place], Status.CORRUPT)
        for number in itertools.count(1):
            self._damage.note(request.keys[place], number)
            spare = chain.spare(place, number)
            if (
                not self._match(request, spare, _ONLY)
                or not self._read(request, spare, _ONLY, range(place, place + 1))[0]
            ):
                return

    def _usable(self, request: Request, chain: Chain, place: int) -> bool:
        """Say whether the block at `place` is not known to be corrupt, or has been repaired since."""
        number = self._damage.spare_for(request.keys[place])
        return number is None or bool(self._match(request, chain.spare(place, number), _ONLY))

    def _repair(self, request: Request, chain: Chain, place: int) -> bool:
        """If the block is known to be corrupt, store it under a spare name. Returns False if there was no room."""
        if (number := self._damage.spare_for(request.keys[place])) is None:
            return True
        spare, places = chain.spare(place, number), range(place, place + 1)
        if not self._match(request, spare, _ONLY):
            # This alone does not save the block: readers try a spare name only if the first name is stored.
            moved = self._write(request, spare, _ONLY, places)
            _report_obstacle(request, places, moved)
            if not moved.count:
                return False
        self._damage.forget(request.keys[place])
        return True

    @contextmanager
    def _reporting(self, request: Request, chain: Chain, end: int, on_device: bool) -> Iterator[None]:
        """Tell the routing index after a transfer. Even if it failed, the engine will have computed those blocks."""
        try:
            yield
        finally:
            try:
                if not request.transient:
                    self._driver.report(chain, end, on_device)
            except Exception as error:  # noqa: BLE001 - foreign code, whose failure costs only a routing hint
                self.count_fault("index", f"an index report failed: {error}; check the router's index service")


def _open_driver(core: Settings, own: AttentionStoreSettings) -> Driver:
    if isinstance(sdk := _find_sdk(own), Library):
        return _open_sdk(core, own, Instances(sdk, own))
    if sdk:
        logger.warning("%s, so blocks stay in this machine's DRAM and disk; set AS_DRIVER=embedded to choose that", sdk)
    return EmbeddedDriver(core, own)


def _open_sdk(core: Settings, own: AttentionStoreSettings, instances: Instances) -> Driver:
    current, old = SdkDriver(core, own, instances), SdkDriver(core, own, instances, unsplit=True)
    warm_up = old_namespace.warm_up_block(core.namespace)
    with ExitStack() as undo:
        undo.callback(current.close)
        current.wait_until_ready(warm_up)
        undo.pop_all()
    reads_old = own.sdk_read_old_namespace
    if reads_old is None:
        reads_old = old_namespace.was_used(old, warm_up)
    return old_namespace.TwoNamespaces(current, old) if reads_old else current


def _find_sdk(own: AttentionStoreSettings) -> Library | str | None:
    """Return the SDK, or why AS_DRIVER=auto goes without it, or None for AS_DRIVER=embedded."""
    if own.driver == "embedded":
        return None
    try:
        return Library.load()
    except Exception as error:  # foreign code: the wrong protobuf, for one, gives a TypeError
        problem = f"attentionstore_sdk cannot be imported ({printable(error)})"
        if own.driver == "sdk":
            raise ConfigError(
                f"AS_DRIVER=sdk, but {problem}: install the wheel that Baidu supplies, or set AS_DRIVER=embedded"
            ) from error
        return problem


def _report_obstacle(request: Request, places: range, moved: Moved) -> None:
    if isinstance(moved.obstacle, OSError):
        raise moved.obstacle
    request.report(places[moved.count :][:1], moved.obstacle)


def _remaining(request: Request) -> float:
    if not (seconds := request.remaining):
        raise TimeoutError("the deadline has passed")
    return seconds
