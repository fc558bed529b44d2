"""Makes and opens the store: a folder in KVC_FILES_DIR that only one user, or the group in KVC_GROUP, can enter.

The store is opened anew for each call, and used through that descriptor. So a stranger cannot swap it for their own,
and nothing is held open that a new mount would leave dead.
"""

import errno
import os
import re
import secrets
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kvconnector import ConfigError
from kvconnector_files.errors import DENIED, GONE, TAKEN, UNSUPPORTED, ignoring

DRAFTS = "drafts"
"""The folder of all that is still being made."""

# A stranger's folder can inherit a group and the setgid bit. Only a chmod by a member leaves both of these bits set.
_MARK = stat.S_ISUID | stat.S_ISGID
_NAME = re.compile(r"files-(group-)?[0-9]+")


@contextmanager
def opened(parent: int | None, path: str | Path, flags: int = os.O_PATH) -> Iterator[int]:
    """Yield a descriptor of the folder `path`, unless that is a link."""
    descriptor = os.open(path, flags | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def names_in(parent: int, path: str, gone: tuple[int, ...] = GONE) -> list[str]:
    """Return the names in a folder, and none if opening it fails with one of `gone`."""
    # A stale handle may mean that the folder was replaced. Opening it again tells.
    for codes in ((errno.ESTALE,), ()):
        with ignoring(*codes), ExitStack() as stack:
            try:
                folder = stack.enter_context(opened(parent, path, os.O_RDONLY))
            except OSError as error:
                if error.errno not in gone:
                    raise
                break
            return os.listdir(folder)
    return []


def draft_name(size: int, seconds: int) -> str:
    """Return a new name for what will take `size` bytes, and is abandoned once it is unchanged for `seconds`."""
    return f"{DRAFTS}/{secrets.token_hex(12)}-{size}-{seconds}"


class Store:
    """The store of this user, or of `group`, in the folder `volume`."""

    def __init__(self, volume: Path, group: int | None) -> None:
        self.volume, self._group = volume, group
        self.path = volume / (f"files-{os.geteuid()}" if group is None else f"files-group-{group}")
        self._owner = os.geteuid()  # as the file system shows this user
        self._device: int | None = None
        self._folder_mode = 0o700 if group is None else _MARK | 0o770

    @contextmanager
    def entered(self, *, create: bool = False) -> Iterator[int]:
        """Yield a descriptor of the store. Raises `ConfigError` if it is a stranger's."""
        with ExitStack() as stack:
            try:
                root = stack.enter_context(opened(None, self.path))
            except FileNotFoundError:
                if not create:
                    raise
                self._create()
                root = stack.enter_context(opened(None, self.path))
            seen = os.fstat(root)
            is_groups = seen.st_gid == self._group and seen.st_mode & _MARK == _MARK
            if not (is_groups or seen.st_uid == self._owner or self._is_shown_as(root, seen.st_uid)):
                raise ConfigError(
                    f"{str(self.path)!r} belongs to user {seen.st_uid}, who could read and change its blocks: "
                    "have it deleted, or set KVC_FILES_DIR to another folder"
                )
            self._device = seen.st_dev
            yield root

    def close_to_strangers(self, root: int) -> None:
        """Set the store's mode again. Kubernetes opens all of a volume to `fsGroup` each time that it mounts it."""
        if stat.S_IMODE(os.fstat(root).st_mode) != self._folder_mode:
            with ignoring(*UNSUPPORTED):
                os.chmod(".", self._folder_mode, dir_fd=root)

    def create_file(self, root: int, path: str) -> int:
        """Make a new file, and return a descriptor for writing it."""
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=root)
        if self._group is not None:
            try:
                with ignoring(*UNSUPPORTED):
                    os.fchmod(descriptor, 0o660)  # members need to write in order to set its time
            except OSError:
                os.close(descriptor)
                raise
        return descriptor

    def make_folder(self, root: int, path: str, holding: str | None = None) -> None:
        """Make a folder in one step, with its mode and the empty file `holding`, unless a non-empty one is there."""
        if path == DRAFTS or (self._group is None and not holding):
            with ignoring(*TAKEN):
                self._mkdir(root, path)
            return
        draft = draft_name(0, 60)
        try:
            self._mkdir(root, draft)
        except FileNotFoundError:
            self.make_folder(root, DRAFTS)
            self._mkdir(root, draft)
        try:
            if holding:
                os.close(self.create_file(root, f"{draft}/{holding}"))
            with ignoring(*TAKEN):
                os.rename(draft, path, src_dir_fd=root, dst_dir_fd=root)
                return
        except OSError:
            _discard(root, draft, holding)
            raise
        _discard(root, draft, holding)

    def neighbours(self) -> list[str]:
        """Return the names of the other stores in the volume."""
        with suppress(PermissionError):
            return sorted(name for name in os.listdir(self.volume) if _NAME.fullmatch(name) and name != self.path.name)
        return []

    def _create(self) -> None:
        lineage = [self.volume, *self.volume.parents]
        existing = next(folder for folder in lineage if _exists(folder))
        if self._device not in (None, existing.stat().st_dev):  # or blocks would fill the disk below the mount point
            raise ConnectionError(f"the file system of {str(self.volume)!r} is no longer mounted")
        for folder in reversed(lineage[: lineage.index(existing)]):
            with suppress(FileExistsError):
                self._mkdir(None, str(folder))
        # It gets its name last, so that another member never finds it closed.
        draft = str(self.volume / f".{self.path.name}-{secrets.token_hex(8)}")
        self._mkdir(None, draft)
        try:
            self._mkdir(None, f"{draft}/{DRAFTS}")
            os.rename(draft, self.path)
        except OSError:
            for each in (f"{draft}/{DRAFTS}", draft):
                with suppress(OSError):
                    os.rmdir(each)
            if not _exists(self.path):
                raise

    def _mkdir(self, parent: int | None, path: str) -> None:
        os.mkdir(path, 0o700, dir_fd=parent)
        if self._group is not None:
            with opened(parent, path, os.O_RDONLY) as folder:
                # A volume with one owner and mode for all its files, as SMB often is, refuses or ignores these.
                if parent is None:  # inside the store, the setgid bit passes the group on
                    with ignoring(*UNSUPPORTED, errno.EINVAL):
                        os.fchown(folder, -1, self._group)
                with ignoring(*UNSUPPORTED):
                    os.fchmod(folder, self._folder_mode)

    def _is_shown_as(self, root: int, user: int) -> bool:
        """Say whether this process's files get the owner `user`, as under NFS's `root_squash` or SMB's `uid`."""
        with ignoring(*DENIED):
            descriptor = self.create_file(root, name := f"probe-{secrets.token_hex(8)}")
            try:
                self._owner = os.fstat(descriptor).st_uid
            finally:
                os.close(descriptor)
                os.unlink(name, dir_fd=root)
        return self._owner == user


def _exists(path: Path) -> bool:
    """Unlike `Path.exists`, this raises when the file system fails."""
    with suppress(FileNotFoundError):
        return bool(path.stat())
    return False


def _discard(root: int, folder: str, holding: str | None) -> None:
    with suppress(OSError):
        if holding:
            os.unlink(f"{folder}/{holding}", dir_fd=root)
        os.rmdir(folder, dir_fd=root)
