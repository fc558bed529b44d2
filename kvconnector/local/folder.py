"""Finds, creates and discards the store inside a tier's private folder."""

import errno
import fcntl
import hashlib
import os
import re
import secrets
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from kvconnector.base import defaults
from kvconnector.base.errors import ConfigError
from kvconnector.base.file_lock import try_lock
from kvconnector.base.private_folder import Audience, is_shared
from kvconnector.local.blocks import Clock
from kvconnector.settings import Settings

FORMAT = 2
_STORE = re.compile(r"v([0-9]+)-[0-9a-f]+")
_SCRAP = re.compile(r"scrap-\w+")


def is_current(store: Path) -> bool:
    """Say whether `store` is named as one of today's format."""
    return store.name.startswith(f"v{FORMAT}-")


@dataclass(frozen=True)
class Folder:
    """A tier's folder, `path`. It is the subfolder `tier` of `root`, unless another user has taken one of those.

    `root` may hold other files, which are never touched. The store is a subfolder `v<format>-<random>` of the tier's
    folder. A damaged store is replaced under a new name and never repaired in place, so that a process which still has
    the old files open cannot harm the new ones.

    The store's files are opened by path, as SQLite knows no other way. That is safe even where a stranger can replace
    the tier's folder, because the store's name is read and made only through `entered`, and so is unknown to them.
    """

    root: Path
    tier: str
    is_chosen: bool  # whether the user has set `root`
    audience: Audience
    path: Path

    @classmethod
    def of(cls, settings: Settings, tier: str) -> "Folder":
        """Return the folder of the `dram` or the `disk` tier, without asking the file system, which may hang."""
        chosen = settings.dram_dir if tier == "dram" else settings.disk_dir
        root = chosen or (defaults.default_dram_dir(settings.group) if tier == "dram" else defaults.default_disk_dir())
        audience = Audience(settings.group)
        return cls(root, tier, bool(chosen), audience, audience.usual(root, tier))

    @property
    def variable(self) -> str:
        """The variable that sets `root`."""
        return f"KVC_{self.tier.upper()}_DIR"

    @property
    def size_variable(self) -> str:
        return f"KVC_{self.tier.upper()}_SIZE"

    @property
    def label(self) -> str:
        """What messages call the tier."""
        return f"the {self.tier} tier in {str(self.root)!r}"

    @property
    def id(self) -> int:
        """A positive number that is derived from the path. Take that of `resolved`, on which all processes agree."""
        return int.from_bytes(hashlib.sha256(os.fsencode(self.path)).digest()[:6], "little") + 1

    @property
    def is_displaced(self) -> bool:
        """Whether another user has taken the usual path."""
        return self.path != self.audience.usual(self.root, self.tier)

    def resolved(self) -> "Folder":
        """Return the same folder under its real path."""
        return replace(self, path=Path(os.path.realpath(self.path)))

    def located(self) -> "Folder":
        """Return the folder where it is now, or would be made."""
        return replace(self, path=self.audience.locate(self.root, self.tier))

    def claimed(self) -> "Folder":
        """Return the folder, made if need be. Raises `ConfigError` if it cannot be made or is another user's."""
        try:
            return replace(self, path=self.audience.claim(self.root, self.tier))
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EEXIST, errno.ENOTDIR, errno.ENOENT, errno.ELOOP):
                raise
            raise ConfigError(
                f"{str(self.located().path)!r} cannot be made a folder of user {self.audience.user} "
                f"({error.strerror}): set {self.variable} to a folder that this user can write to"
            ) from None

    def of_other_users(self) -> dict[str, "Folder"]:
        """Return the folders that other users and groups have for this tier, each under a name of its own."""
        roots = {"": self.root}
        for above in (self.root, *self.root.parents):
            for suffix, stand_in in _with_suffixes(above):
                roots.setdefault(suffix, stand_in / self.root.relative_to(above))
        found = {}
        for root_suffix, root in roots.items():
            for suffix, path in _with_suffixes(root / self.tier):
                if stat.S_ISDIR((seen := path.lstat()).st_mode) and not self.audience.owns(seen):
                    audience = Audience(seen.st_gid if is_shared(path) else None, seen.st_uid)
                    if root_suffix in ("", audience.suffix):
                        found[self.tier + (root_suffix or suffix)] = replace(self, audience=audience, path=path)
        return found

    def entered(self) -> AbstractContextManager[Path]:
        """Give a path to the folder that no stranger can redirect. Every file beside the store is reached by it."""
        return self.audience.entered(self.path)

    def store(self, create: Callable[[Path], None], remaining: Clock) -> Path:
        """Return the path of the store. If there is none, `create` is called to fill an empty folder with one.

        A store of an older format is renamed, so that older releases leave it alone. Opening it then converts it.

        Raises `ConfigError` if the folder has a store of a newer format, and `TimeoutError` if another process is still
        creating the store at the deadline.
        """
        stores = self.existing_stores()
        if len(stores) == 1 and is_current(stores[0]):
            return stores[0]
        with self._locked(remaining) as inside:
            if store := self._tidied(inside):
                return store
            name = secrets.token_hex(8)
            self.audience.make(draft := inside / f"scrap-{name}")
            create(self.path / draft.name)
            return self.path / draft.rename(inside / f"v{FORMAT}-{name}").name

    def as_current(self, remaining: Clock) -> Path | None:
        """Return the path of the store, renamed as by `store`, or None if there is none."""
        with self._locked(remaining) as inside:
            return self._tidied(inside)

    def discard(self, store: Path) -> None:
        """Delete a damaged `store`. It is renamed first, so that no process opens a half-deleted store."""
        with suppress(FileNotFoundError, PermissionError), self.entered() as inside:
            shutil.rmtree((inside / store.name).rename(inside / f"scrap-{secrets.token_hex(8)}"), ignore_errors=True)

    def existing_stores(self) -> list[Path]:
        """Return the paths of the stores here, newest format first. Raises `ConfigError` if one has a newer format."""
        found = []
        with self.entered() as inside:
            for path in inside.iterdir():
                with suppress(FileNotFoundError):
                    # The folder may have stood open for a while, as after Kubernetes has applied `fsGroup`.
                    if (match := _STORE.fullmatch(path.name)) and self.audience.owns(path.lstat()):
                        found.append((int(match[1]), self.path / path.name))
        for version, path in found:
            if version > FORMAT:
                raise ConfigError(
                    f"the store {str(path)!r} has format {version}, which is newer than format {FORMAT}: "
                    f"upgrade kvconnector, or set {self.variable} to another folder"
                )
        return [path for _, path in sorted(found, key=lambda store: (-store[0], store[1]))]

    def _tidied(self, inside: Path) -> Path | None:
        """Delete all stores but one, and return that one under a name of today's format."""
        stores = [inside / store.name for store in self.existing_stores()]
        for leftover in [*stores[1:], *(path for path in inside.iterdir() if _SCRAP.fullmatch(path.name))]:
            shutil.rmtree(leftover, ignore_errors=True)
        if not stores:
            return None
        return self.path / stores[0].rename(inside / f"v{FORMAT}-{stores[0].name.partition('-')[2]}").name

    @contextmanager
    def _locked(self, remaining: Clock) -> Iterator[Path]:
        with self.entered() as inside:
            descriptor = os.open(inside, os.O_RDONLY | os.O_DIRECTORY)
            try:
                while not try_lock(descriptor):
                    if not remaining():
                        raise TimeoutError(f"another process is still making the store in {str(self.path)!r}")
                    time.sleep(0.002)
                yield inside
            finally:
                fcntl.flock(descriptor, fcntl.LOCK_UN)
                os.close(descriptor)


def _with_suffixes(path: Path) -> list[tuple[str, Path]]:
    """Return `path` and the folders that stand in for it, as far as they exist, each with its suffix."""
    pattern = re.compile(rf"{re.escape(path.name)}(-(?:group-)?[0-9]+|)")
    with suppress(OSError):
        matches = map(pattern.fullmatch, os.listdir(path.parent) if path.name else ())
        return sorted((match[1], path.parent / match[0]) for match in matches if match)
    return []
