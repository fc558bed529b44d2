"""Takes an `flock` without waiting for it."""

import fcntl


def try_lock(descriptor: int) -> bool:
    """Take an exclusive `flock` if it is free."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
