"""Writes a pack under a temporary name and then gives it its own, and finds the drafts that dead writers left."""

import errno
import io
import math
import os
import re
import stat
from contextlib import suppress

from kvconnector_files import packs
from kvconnector_files.errors import ABSENT, GONE, UNSUPPORTED, ignoring
from kvconnector_files.store import DRAFTS, Store, draft_name, names_in, opened

_NAME = re.compile(r"[0-9a-f]{24}-([0-9]{1,20})-([0-9]{1,5})")
_LONGEST_IDLE = 30  # seconds
_TRIES_TO_DISCARD = 3  # a draft that stays keeps its room until it counts as abandoned
_TRIES_TO_PUBLISH = 16  # an empty folder may be deleted between being made and being filled


class Draft:
    """A new, empty file whose name announces `size` bytes. `created` is the file system's time, in nanoseconds."""

    def __init__(self, store: Store, root: int, size: int, seconds: float) -> None:
        self._store, self._root = store, root
        self.may_be_published = False  # a link or a rename can take effect and still report an error
        self._path = draft_name(size, min(math.ceil(seconds), _LONGEST_IDLE))
        try:
            descriptor = store.create_file(root, self._path)
        except FileNotFoundError:
            store.make_folder(root, DRAFTS)
            descriptor = store.create_file(root, self._path)
        self._file = io.FileIO(descriptor, "w")
        try:
            self.created = os.fstat(descriptor).st_mtime_ns
        except OSError:
            self.discard()
            raise

    def fill(self, data: memoryview) -> None:
        """Write and close the file. Closing is what sends it to a server, and may be what reports a full one."""
        with self._file as file:
            while data:
                data = data[file.write(data) :]

    def publish(self, name: str, replace: bool) -> int:
        """Make this the pack `name`, and return the room of the pack that it replaced."""
        path = packs.path_of(name)
        self.may_be_published = True
        for _ in range(_TRIES_TO_PUBLISH):
            try:
                with ignoring(errno.ENOENT, errno.ESTALE):
                    return self._move(name, replace)
            except FileExistsError:
                self.may_be_published = os.stat(self._path, dir_fd=self._root).st_nlink > 1
                raise
            os.stat(self._path, dir_fd=self._root)  # raises if it was taken for abandoned
            self._make_folders(path.rpartition("/")[0])
        raise FileNotFoundError(errno.ENOENT, "its folder keeps being deleted", path)

    def discard(self) -> bool:
        """Delete the draft, and say whether this call did so."""
        with suppress(OSError):
            self._file.close()
        for _ in range(_TRIES_TO_DISCARD):
            with suppress(OSError):
                os.unlink(self._path, dir_fd=self._root)
                return True
        return False

    def _move(self, name: str, replace: bool) -> int:
        folder, _, key = packs.path_of(name).rpartition("/")
        with packs.descended(self._root, folder) as parent:  # a pack behind a link could never be evicted
            if not replace:
                with ignoring(*UNSUPPORTED):
                    os.link(self._path, key, src_dir_fd=self._root, dst_dir_fd=parent)
                    self.discard()
                    return 0
            # Without hard links, two writers of one name can both get here. The later pack stays, and either is sound.
            if (old := packs.status(self._root, name)) and not replace:
                raise FileExistsError(errno.EEXIST, "another writer came first", name)
            os.rename(self._path, key, src_dir_fd=self._root, dst_dir_fd=parent)
        return packs.room_for(old.st_size) if old and stat.S_ISREG(old.st_mode) else 0

    def _make_folders(self, path: str) -> None:
        try:
            self._store.make_folder(self._root, path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE) or "/" not in path:
                raise
            self._make_folders(path.rpartition("/")[0])
            with ignoring(errno.ENOENT, errno.ESTALE):
                self._store.make_folder(self._root, path)


def inspect(root: int, now: int) -> tuple[int, list[str]]:
    """Return the bytes that the live drafts announce, and the names of those abandoned by the file system's `now`."""
    announced, abandoned = 0, []
    for name in names_in(root, DRAFTS, ABSENT):
        if match := _NAME.fullmatch(name):
            with ignoring(*ABSENT):
                changed = os.stat(f"{DRAFTS}/{name}", dir_fd=root, follow_symlinks=False).st_mtime_ns
                if now - changed > int(match[2]) * 10**9:
                    abandoned.append(name)
                else:
                    announced += int(match[1])
    return announced, abandoned


def delete_all(root: int) -> None:
    """Delete every draft. Its name does not say whose blocks it has, and a live writer then writes it again."""
    for name in filter(_NAME.fullmatch, names_in(root, DRAFTS, ABSENT)):
        delete(root, name)


def delete(root: int, name: str) -> None:
    """Delete an abandoned draft. Its writer, if it was only stopped, then fails to publish it."""
    with ignoring(*GONE), opened(root, DRAFTS) as drafts:
        if not stat.S_ISDIR(os.stat(name, dir_fd=drafts, follow_symlinks=False).st_mode):
            os.unlink(name, dir_fd=drafts)
            return
        with suppress(OSError):  # a folder takes no room worth failing for
            with opened(drafts, name) as folder:
                for held in names_in(folder, "."):
                    os.unlink(held, dir_fd=folder)
            os.rmdir(name, dir_fd=drafts)
