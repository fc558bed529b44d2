"""Joins two new network namespaces by a link that delays every packet, as netem does on kernels that have it.

Run as `python -m tests.benchmarks.delayed_link SECONDS FIRST SECOND`, it relays between those two TUN descriptors.
"""

import ctypes
import fcntl
import os
import select
import struct
import subprocess
import sys
import time
from collections import deque
from contextlib import ExitStack, contextmanager, suppress

NEAR, FAR = "10.78.0.1", "10.78.0.2"
CLONE_NEWNET, TUNSETIFF, IFF_TUN_NO_PI = 0x40000000, 0x400454CA, 0x1001
MTU = 65000  # so that the relay handles few packets
BUFFERS = "4096 4194304 16777216"  # TCP's least, first and largest: enough that a window does not cap the link


@contextmanager
def delayed_link(seconds, start_far_side):
    """Call `start_far_side` in one namespace and yield its result, with this thread in the other. It needs root."""
    with ExitStack() as stack:
        far = stack.enter_context(_enter_new_namespace(FAR))
        started = start_far_side()
        near = stack.enter_context(_enter_new_namespace(NEAR))
        ends = [far.fileno(), near.fileno()]
        command = [sys.executable, "-m", __name__, str(seconds), *map(str, ends)]
        relay = stack.enter_context(
            subprocess.Popen(command, pass_fds=ends, stdin=subprocess.PIPE, start_new_session=True)
        )
        stack.callback(relay.kill)
        yield started


def _enter_new_namespace(address):
    if ctypes.CDLL(None).unshare(CLONE_NEWNET):
        sys.exit("This needs root, to make network namespaces.")
    tun = open("/dev/net/tun", "r+b", buffering=0)  # noqa: SIM115 - the caller closes it
    fcntl.ioctl(tun, TUNSETIFF, struct.pack("16sH", b"link0", IFF_TUN_NO_PI))
    commands = f"link set lo up\naddress add {address}/24 dev link0\nlink set link0 mtu {MTU} txqueuelen 10000 up"
    subprocess.run(["ip", "-batch", "-"], input=commands, text=True, check=True)
    for name in ("tcp_rmem", "tcp_wmem"):
        with open(f"/proc/sys/net/ipv4/{name}", "w") as setting:
            setting.write(BUFFERS)
    return tun


def _relay(seconds, first, second):
    other, held = {first: second, second: first}, deque()
    for end in other:
        os.set_blocking(end, False)
    while True:
        wait = max(0.0, held[0][0] - time.monotonic()) if held else None
        readable, _, _ = select.select([first, second, sys.stdin], [], [], wait)
        if sys.stdin in readable:  # the benchmark has ended
            return
        for end in readable:
            with suppress(BlockingIOError):
                for _ in range(16):
                    packet = os.read(end, MTU)
                    held.append((time.monotonic() + seconds, other[end], packet))
        now = time.monotonic()
        while held and held[0][0] <= now:
            os.write(*held.popleft()[1:])


if __name__ == "__main__":
    _relay(float(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
