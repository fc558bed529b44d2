"""Finds, creates and discards the store inside a tier's private folder."""

import fcntl
import hashlib
import os
import re
import secrets
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from kvconnector.base import defaults
from kvconnector.base.errors import ConfigError
from kvconnector.base.file_lock import try_lock
from kvconnector.local.blocks import Clock
from kvconnector.settings import Settings

FORMAT = 2
_STORE = re.compile(r"v([0-9]+)-[0-9a-f]+")
_SCRAP = re.compile(r"scrap-[0-9a-f]+")


def open_private(path: Path | str, flags: int) -> int:
    """Open `path` without following a symbolic link, and return the descriptor. A new file gets mode 0600."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def is_current(store: Path) -> bool:
    """Say whether `store` is named as one of today's format."""
    return store.name.startswith(f"v{FORMAT}-")


def is_own(path: Path) -> bool:
    """Say whether this user owns `path` and, if it is a symbolic link, its target too."""
    return {path.lstat().st_uid, path.stat().st_uid} == {os.geteuid()}


@dataclass(frozen=True)
class Folder:
    """A tier's folder: the subfolder `tier` of `root`. The environment variable `variable` sets `root`.

    `root` may hold other files, which are never touched. The store is a subfolder `v<format>-<random>` of the tier's
    folder. A damaged store is replaced under a new name and never repaired in place, so that a process which still has
    the old files open cannot harm the new ones.
    """

    root: Path
    tier: str
    variable: str

    @classmethod
    def of(cls, settings: Settings, tier: str) -> "Folder":
        """Return the folder of the `dram` or the `disk` tier."""
        if tier == "dram":
            return cls(settings.dram_dir or defaults.default_dram_dir(), tier, "KVC_DRAM_DIR")
        return cls(settings.disk_dir or defaults.default_disk_dir(), tier, "KVC_DISK_DIR")

    @property
    def path(self) -> Path:
        return self.root / self.tier

    @property
    def id(self) -> int:
        """A positive number that is derived from the path. Take that of `resolved`, on which all processes agree."""
        return int.from_bytes(hashlib.sha256(os.fsencode(self.path)).digest()[:6], "little") + 1

    def resolved(self) -> "Folder":
        """Return the same folder under its real path. This asks the file system, and so may hang."""
        real = Path(os.path.realpath(self.path))
        return Folder(real.parent, real.name, self.variable)

    def store(self, create: Callable[[Path], None], remaining: Clock) -> Path:
        """Return the path of the store. If there is none, `create` is called to fill an empty folder with one.

        A store of an older format is renamed, so that older releases leave it alone. Opening it then converts it.

        Raises `ConfigError` if the folder cannot be made, belongs to another user or has a store of a newer format.
        Raises `TimeoutError` if another process is still creating the store at the deadline.
        """
        self._prepare()
        stores = self.existing_stores()
        if len(stores) == 1 and is_current(stores[0]):
            return stores[0]
        with self._locked(remaining):
            if store := self._tidied():
                return store
            name = secrets.token_hex(8)
            draft = self.path / f"scrap-{name}"
            draft.mkdir(0o700)
            create(draft)
            return draft.rename(self.path / f"v{FORMAT}-{name}")

    def as_current(self, remaining: Clock) -> Path | None:
        """Return the path of the store, renamed as by `store`, or None if there is none."""
        with self._locked(remaining):
            return self._tidied()

    def discard(self, store: Path) -> None:
        """Delete a damaged `store`. It is renamed first, so that no process opens a half-deleted store."""
        with suppress(FileNotFoundError):
            shutil.rmtree(store.rename(self.path / f"scrap-{secrets.token_hex(8)}"), ignore_errors=True)

    def kept_capacity(self) -> int | None:
        """Return the capacity that `keep_capacity` recorded, if its file is sound."""
        with suppress(OSError, ValueError), open(self.path / "capacity", "rb", opener=open_private) as file:
            capacity, again = map(int, file.read(64).split())
            return capacity if 0 < capacity == again < 1 << 60 else None
        return None

    def keep_capacity(self, capacity: int) -> None:
        """Record the store's capacity beside it, for a store that may have to replace it."""
        if capacity != self.kept_capacity():
            with suppress(OSError), open(self.path / "capacity", "w", opener=open_private) as file:
                file.write(f"{capacity} {capacity}\n")

    def _tidied(self) -> Path | None:
        """Delete all stores but one, and return that one under a name of today's format."""
        stores = self.existing_stores()
        for leftover in [*stores[1:], *(path for path in self.path.iterdir() if _SCRAP.fullmatch(path.name))]:
            shutil.rmtree(leftover, ignore_errors=True)
        return stores[0].rename(self.path / f"v{FORMAT}-{stores[0].name.partition('-')[2]}") if stores else None

    def _prepare(self) -> None:
        for folder in (self.root, self.path):
            try:
                folder.mkdir(0o700, parents=True, exist_ok=True)
            except (FileExistsError, NotADirectoryError, PermissionError) as error:
                raise ConfigError(
                    f"{str(folder)!r} cannot be made a folder ({error.strerror}): set {self.variable} to another path"
                ) from None
            if not is_own(folder):
                raise ConfigError(
                    f"{str(folder)!r} belongs to another user, and KV gives away prompts: "
                    f"set {self.variable} to a folder of your own, or to one that does not exist yet"
                )
        if stat.S_IMODE(self.path.stat().st_mode) != 0o700:
            self.path.chmod(0o700)

    def existing_stores(self) -> list[Path]:
        """Return the paths of the stores here, newest format first. Raises `ConfigError` if one has a newer format."""
        found = [(int(match[1]), path) for path in self.path.iterdir() if (match := _STORE.fullmatch(path.name))]
        for version, path in found:
            if version > FORMAT:
                raise ConfigError(
                    f"the store {str(path)!r} has format {version}, which is newer than format {FORMAT}: "
                    f"upgrade kvconnector, or set {self.variable} to another folder"
                )
        return [path for _, path in sorted(found, key=lambda store: (-store[0], store[1]))]

    @contextmanager
    def _locked(self, remaining: Clock) -> Iterator[None]:
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            while not try_lock(descriptor):
                if not remaining():
                    raise TimeoutError(f"another process is still making the store in {str(self.path)!r}")
                time.sleep(0.002)
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)
