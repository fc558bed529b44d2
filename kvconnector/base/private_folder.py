"""Makes folders that only one user, or one group, can enter, inside a volume that others may be able to write to.

In such a volume a stranger can rename a folder and put their own in its place at any time. So a folder is checked
through an open descriptor, and used through that descriptor afterwards.
"""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from kvconnector.base.mounts import nearest_existing

# A folder's group proves nothing: in a setgid volume, a stranger's new folder inherits both the group and that bit. But
# only chmod sets the setuid bit, which Linux ignores on a folder, and a chmod by a non-member clears the setgid bit.
_MARK = stat.S_ISUID | stat.S_ISGID
_GROUP_MODE = _MARK | 0o770
_ACLS = ("system.posix_acl_access", "system.posix_acl_default")


@dataclass(frozen=True)
class Audience:
    """Who may use a folder: the members of `group` or, if that is None, `user` alone."""

    group: int | None = None
    user: int = field(default_factory=os.geteuid)

    @property
    def suffix(self) -> str:
        """What sets this audience's folder apart from the others of the same name."""
        return f"-{self.user}" if self.group is None else f"-group-{self.group}"

    def owns(self, seen: os.stat_result) -> bool:
        """Say whether `seen` is a folder that this audience has made."""
        if self.group is None:
            return stat.S_ISDIR(seen.st_mode) and seen.st_uid == self.user
        is_marked = seen.st_gid == self.group and seen.st_mode & _MARK == _MARK
        return stat.S_ISDIR(seen.st_mode) and (is_marked or seen.st_uid == self.user)

    def usual(self, root: Path, name: str) -> Path:
        """Return where this audience's folder `name` of `root` is, unless another user has taken that."""
        return root / (name if self.group is None else name + self.suffix)

    def locate(self, root: Path, name: str) -> Path:
        """Return where this audience's folder `name` of `root` is, or would be made.

        Where another user has taken `name` or a folder above it, the same name with `suffix` stands in for that.
        """
        names = [name + self.suffix, self.usual(root, name).name]
        above = [folder for folder in (root, *root.parents) if folder.name]
        stand_ins = [folder.with_name(folder.name + self.suffix) / root.relative_to(folder) for folder in above]
        for path in (each / name for each in (*stand_ins, root) for name in names):
            with suppress(OSError):
                if self.owns(path.stat()) and self._may_follow(path.parent) and self._may_follow(path):
                    return path
        if os.path.islink(root) and not self._may_follow(root):
            root = stand_ins[0]
        elif not is_writable(nearest_existing(root)):
            root = next((each for folder, each in zip(above, stand_ins, strict=True) if self._is_taken(folder)), root)
        return root / (names[0] if os.path.lexists(root / names[1]) else names[1])

    def claim(self, root: Path, name: str) -> Path:
        """Return `locate`'s folder, made if need be and closed to strangers. Raises `OSError` if there can be none."""
        try:
            return self._claim(self.locate(root, name))
        except PermissionError:  # another user may have made the same folder just now
            return self._claim(self.locate(root, name))

    @contextmanager
    def entered(self, folder: Path) -> Iterator[Path]:
        """Yield a path that stays with `folder` whoever renames it. Raises `PermissionError` if it is a stranger's."""
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            pinned = Path(f"/proc/self/fd/{descriptor}")
            if not (self.owns(os.fstat(descriptor)) and self._leads_to(folder, pinned)):
                raise PermissionError(errno.EACCES, "it belongs to another user", str(folder))
            yield pinned
        finally:
            os.close(descriptor)

    def make(self, folder: Path) -> None:
        """Make a folder for this audience, unless something has that name."""
        if self.group is None:
            with suppress(FileExistsError):
                folder.mkdir(0o700)
            return
        # It gets its name last, so that another member never finds it closed.
        draft = Path(tempfile.mkdtemp(prefix="scrap-", dir=folder.parent))
        try:
            with self.entered(draft) as pinned:
                for acl in filter(_ACLS.__contains__, os.listxattr(pinned)):
                    os.removexattr(pinned, acl)  # inherited from the volume, and in force once the group has access
                self._close_to_strangers(pinned)
                publish(pinned / "shared", b"")  # another member's rename would replace an empty folder
            draft.rename(folder)
        except OSError:
            shutil.rmtree(draft, ignore_errors=True)
            if not os.path.lexists(folder):
                raise

    def _claim(self, folder: Path) -> Path:
        folder.parent.parent.mkdir(parents=True, exist_ok=True)
        for each in (folder.parent, folder):
            if not os.path.lexists(each):
                self.make(each)
        with self.entered(folder) as pinned:
            self._close_to_strangers(pinned)
        return folder

    def _close_to_strangers(self, folder: Path) -> None:
        """Set the mode. Kubernetes opens every folder of a volume to `fsGroup` each time that it mounts it."""
        seen, mode = folder.stat(), 0o700 if self.group is None else _GROUP_MODE
        if self.group is not None and seen.st_gid != self.group:
            os.chown(folder, -1, self.group)
        if stat.S_IMODE(seen.st_mode) != mode:
            folder.chmod(mode)

    def _leads_to(self, folder: Path, pinned: Path) -> bool:
        """Say whether `folder` is the open folder itself or this user's link to it, and not a stranger's link."""
        seen = folder.lstat()
        return self._may_follow(folder) if stat.S_ISLNK(seen.st_mode) else os.path.samestat(seen, pinned.stat())

    def _may_follow(self, path: Path) -> bool:
        return not stat.S_ISLNK((seen := path.lstat()).st_mode) or seen.st_uid in (self.user, 0)

    def _is_taken(self, folder: Path) -> bool:
        """Say whether `folder` is another user's and closed to this one, in a volume that both can write to."""
        is_foreign = os.path.isdir(folder) and folder.stat().st_uid != self.user and not os.path.ismount(folder)
        return is_foreign and is_writable(folder.parent) and not is_writable(folder)


def open_private(path: Path | str, flags: int) -> int:
    """Open a file in an audience's folder without following a symbolic link, and return the descriptor.

    A new file gets mode 0600 or, in a group's folder, 0660 whatever the umask.
    """
    if flags & os.O_CREAT and not os.path.lexists(path) and is_shared(Path(path).parent):
        publish(Path(path), b"")
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def publish(path: Path, content: bytes) -> None:
    """Make the file `path` in one step, with its content and its mode, unless it exists."""
    with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft, suppress(FileExistsError):
        if is_shared(path.parent):
            os.fchmod(draft.fileno(), 0o660)
        if content:
            draft.write(content)
            os.fsync(draft.fileno())
        os.link(draft.name, path)


def is_writable(folder: Path) -> bool:
    return os.access(folder, os.W_OK | os.X_OK, effective_ids=True)


def is_shared(folder: Path) -> bool:
    """Say whether `folder` was made for a group."""
    return folder.stat().st_mode & _MARK == _MARK
