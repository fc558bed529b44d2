"""Implements a packed backend over a shared file system."""

import errno
import io
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from kvconnector import BackendUnavailable, ConfigError
from kvconnector.backend import Health, Occupancy, Request
from kvconnector.keyvalue import PackedBackend
from kvconnector.settings import Settings
from kvconnector_files import drafts, occupancy, packs, renewal
from kvconnector_files.background import in_background
from kvconnector_files.errors import translated, unusable
from kvconnector_files.ledger import Ledger
from kvconnector_files.quota import Quota, in_units
from kvconnector_files.saves import Save, Saves
from kvconnector_files.scanner import Scanner
from kvconnector_files.store import Store
from kvconnector_files.writer import Writer

_NO_FOLDER = "the files backend needs KVC_FILES_DIR: set it to a folder that every host mounts"
_LEAST_TO_OPEN = 5.0  # seconds
_TO_FINISH_SCAN = 1.0
# Packs that are written at once get their room in any order, so a small store could keep a tail without its head.
_LIMIT_FOR_EACH_PUT = 512 << 20


class FilesBackend(PackedBackend):
    """Keeps packs as files in KVC_FILES_DIR, which many hosts may mount, and holds them within KVC_FILES_SIZE."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if settings.files_dir is None:
            raise ConfigError(_NO_FOLDER)
        if settings.files_size == 0:
            raise ConfigError("KVC_FILES_SIZE=0 leaves no room: give a size, or take files out of KVC_BACKEND")
        self._store, self._saves = Store(settings.files_dir, settings.group), Saves()
        self._ledger = Ledger(self._store)
        seconds = max(settings.timeout, _LEAST_TO_OPEN)
        if not wait([opening := in_background(lambda: self._open(seconds))], seconds).done:
            raise BackendUnavailable(f"the file system of {str(settings.files_dir)!r} gave no answer in {seconds:g} s")
        self._quota = Quota(self._ledger, settings, opening.result())
        self._scanner = Scanner(self._store, self._ledger, settings.timeout, self._count_failed_scan)
        self._writer = Writer(self._store, self._ledger, self._quota, self._scanner, self._count_full_volume)
        # Reading is mostly copying, and more threads than cores push each other's buffers out of the CPU's cache.
        self.gets_in_flight = max(2, min(self.gets_in_flight, len(os.sched_getaffinity(0))))
        self.puts_in_flight = max(1, min(self.puts_in_flight, self._limit // _LIMIT_FOR_EACH_PUT))

    def describe(self) -> str:
        return f"{in_units(self._limit)} in {self._store.path}"

    def save(self, request: Request) -> None:
        with self._saves.running(Save(request.keys, request.transient)):
            super().save(request)

    def open_object(self, name: str, offset: int, size: int, seconds: float) -> io.RawIOBase:
        with self._entered() as root:
            file = _PackFile(os.open(packs.path_of(name), os.O_RDONLY | os.O_NOFOLLOW, dir_fd=root), self._store.volume)
            if offset:
                file.seek(offset)
            return file

    def write_object(self, name: str, data: memoryview, seconds: float, *, replace: bool) -> None:
        with self._entered(create=True) as root:
            self._writer.write(root, name, data, self._saves.of(packs.key_of(name)), seconds, replace)

    def delete(self, names: Sequence[str], seconds: float) -> None:
        with suppress(FileNotFoundError), self._entered() as root:
            if not (names := [name for name in names if packs.status(root, name)]):
                return
            seen, freed = self._ledger.read(root, time.monotonic() + seconds), 0
            try:
                for name in names:
                    freed += packs.delete(root, name)
            finally:
                self._quota.release(root, freed, seen, time.monotonic() + seconds)
            for folder in {packs.path_of(name).rpartition("/")[0] for name in names}:
                packs.delete_if_empty(root, folder)

    def list_folders(self, folder: str, seconds: float) -> list[str]:
        with suppress(FileNotFoundError), self._entered() as root:
            return packs.folders_in(root, folder)
        return []

    def list_object_sizes(self, folder: str, seconds: float) -> Iterator[tuple[str, int]]:
        for each in self.list_folders(folder, seconds):
            sizes = []
            with suppress(FileNotFoundError), self._entered() as root:
                sizes = [(name, seen.st_size) for name, seen in packs.packs_in(root, each)]
            yield from sizes

    def renew_leases(self, groups: Sequence[Sequence[str]], seconds: float) -> None:
        with self._entered() as root:
            renewal.renew(root, groups, seconds)

    def discard_drafts(self, seconds: float) -> None:
        with suppress(FileNotFoundError), self._entered() as root:
            drafts.delete_all(root)  # the next scan finds their room

    def health(self) -> Health:
        with self._entered(create=True) as root:
            used, volume = self._ledger.read(root, time.monotonic() + self.settings.timeout).used, os.statvfs(root)
            neighbours = self._store.neighbours()
        where, free, warnings = repr(str(self._store.volume)), volume.f_bavail * volume.f_frsize, []
        if volume.f_blocks and self._limit > used + free:
            warnings.append(
                f"{where} has room for {in_units(used + free)} of blocks, and the limit is {in_units(self._limit)}: "
                "lower KVC_FILES_SIZE, or the store will fill the volume"
            )
        if neighbours:
            warnings.append(
                f"{where} also holds {', '.join(neighbours)}, whose blocks and limit {self._store.path.name} does not "
                "share: give every host and command the same KVC_GROUP, and delete the stores that are not in use"
            )
        return Health(used, self._limit, free if volume.f_blocks else None, warnings)

    @classmethod
    def occupancy_readers(cls, settings: Settings) -> dict[str, Callable[[], list[Occupancy]]]:
        if settings.files_dir is None:
            raise ConfigError(_NO_FOLDER)
        return {"files": partial(occupancy.read, Store(settings.files_dir, settings.group), settings)}

    def drain(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        super().drain(seconds)
        if self._quota.has_credit:
            with suppress(OSError, ConfigError), self._entered() as root:  # or the next scan finds that room
                self._quota.return_credit(root, deadline)
        self._scanner.finish(min(deadline - time.monotonic(), _TO_FINISH_SCAN))
        return False

    def close(self) -> None:
        self._scanner.close()
        super().close()

    @property
    def _limit(self) -> int:
        return self._quota.limit(self._ledger.last)

    @contextmanager
    def _entered(self, *, create: bool = False) -> Iterator[int]:
        with translated(self._store.volume), self._store.entered(create=create) as root:
            yield root

    def _open(self, seconds: float) -> os.statvfs_result:
        try:
            with self._entered(create=True) as root:
                self._store.close_to_strangers(root)
                self._ledger.read(root, time.monotonic() + seconds)
                return os.statvfs(root)
        except FileNotFoundError as error:
            if isinstance(error.__cause__, OSError) and error.__cause__.errno == errno.ESTALE:
                raise ConnectionError(f"the mount of {str(self._store.volume)!r} is stale: mount it again") from error
            raise unusable(self._store.volume, str(error.strerror)) from error

    def _count_failed_scan(self, error: BaseException) -> None:
        self.count_fault("unavailable", f"the store could not be scanned for blocks to evict: {error}")

    def _count_full_volume(self) -> None:
        self.count_fault("full", f"the volume or quota of {str(self._store.volume)!r} is full below KVC_FILES_SIZE")


class _PackFile(io.FileIO):
    """A pack that is open for reading. Another host may delete it meanwhile, which on NFS makes reads fail."""

    def __init__(self, descriptor: int, volume: Path) -> None:
        self._volume = volume
        try:
            super().__init__(descriptor)
        except OSError:
            os.close(descriptor)
            raise

    def readinto(self, buffer: Any, /) -> int:
        with translated(self._volume):
            return super().readinto(buffer)

    def close(self) -> None:
        with suppress(OSError):  # nothing was written, so nothing is lost
            super().close()
