"""What the tests of the files backend share."""

import multiprocessing
import os
import signal
import time
from contextlib import contextmanager

from tests.support import Engine

MIB = 1 << 20

# Each host is forked from one process that has done the imports and has no threads.
hosts = multiprocessing.get_context("forkserver")


def large_engine(blocks=16, **options):
    """An engine with blocks of 1 MiB, so 16 to a pack."""
    return Engine(blocks, pieces=1, piece_bytes=MIB, **options)


def backend_of(connector):
    return connector._session._tiers[0].unguarded()


def settle(connector):
    """Wait for the renewals and the scan that calls have left to the background."""
    backend_of(connector).drain(60)
    backend_of(connector)._scanner.finish(60)


def counted_bytes(connector):
    settle(connector)
    return backend_of(connector).health().used_bytes


def taken_bytes(folder):
    return sum(-(-path.stat().st_size // 4096) * 4096 for path in folder.packs())


@contextmanager
def host(work, *arguments, user=None, groups=(), clock=0):
    """Run `work` in a process with this one's settings, a strict umask, and a clock that is `clock` seconds ahead."""
    hosts.set_forkserver_preload(["kvconnector_files", "pytest", __name__])  # collecting tests/soak sets another list
    process = hosts.Process(target=_enter, args=(dict(os.environ), user, groups, clock, work, arguments))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def on_host(work, *arguments, **options):
    with host(work, *arguments, **options) as process:
        process.join()
        assert process.exitcode == 0


def stop_in(owner, method, reached):
    """Make this process stop, as under SIGSTOP, once it has first run `method`."""
    original = getattr(owner, method)

    def stopping(*arguments):
        setattr(owner, method, original)
        result = original(*arguments)
        reached.set()
        signal.raise_signal(signal.SIGSTOP)
        return result

    setattr(owner, method, stopping)


def _enter(environment, user, groups, clock, work, arguments):
    os.environ.clear()
    os.environ.update(environment)
    os.umask(0o077)
    real = time.time_ns
    time.time, time.time_ns = lambda: real() / 1e9 + clock, lambda: real() + clock * 10**9
    if user is not None:
        Engine().connect(backend="local", disk_size=0).close()  # imports all, while it can still read the files
        os.setgroups(groups)
        os.setgid(user)
        os.setuid(user)
    work(*arguments)
