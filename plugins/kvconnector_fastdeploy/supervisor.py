"""Stops the whole launch when an engine that runs in a child process cannot start.

FastDeploy does that for data-parallel ranks, with FD_ENABLE_ASYNC_LLM, and in multi_api_server. The parent never
learns of the child's error, and waits for ever or serves without an engine.
"""

import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kvconnector.backend import printable
from kvconnector_fastdeploy.processes import children, kill_trees

logger = logging.getLogger("kvconnector")

_VARIABLE = "_KVCONNECTOR_FASTDEPLOY_SUPERVISOR"
_MESSAGE_BYTES = 16 << 10
_SECONDS_TO_BE_KILLED = 30

_stopping = threading.Event()


def listen() -> bool:
    """Supervise the processes that are started from now on, and return True, unless this process is supervised."""
    if _VARIABLE in os.environ:
        return False
    name, secret = f"kvconnector-{secrets.token_hex(8)}", secrets.token_hex(16)
    inbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    inbox.bind(f"\0{name}")
    threading.Thread(target=_supervise, args=(inbox, secret), name="kvconnector-supervisor", daemon=True).start()
    os.environ[_VARIABLE] = f"{os.getpid()} {name} {secret}"
    return True


@contextmanager
def listening() -> Iterator[None]:
    """As `listen`, but only for the processes that are started in this context, and not the program's later ones."""
    is_supervisor = listen()
    try:
        yield
    finally:
        if is_supervisor:
            del os.environ[_VARIABLE]


@contextmanager
def reporting() -> Iterator[None]:
    """Hand an error to the supervisor, which ends this process. Where there is none to tell, the error is raised."""
    try:
        yield
    except Exception as error:
        if _stopping.is_set():  # this error is only an effect of the killing, and must not be shown as the cause
            time.sleep(_SECONDS_TO_BE_KILLED)
        pid, name, secret = os.environ.get(_VARIABLE, f"{os.getpid()} - -").split()
        if int(pid) != os.getpid():
            message = f"{secret}{type(error).__name__}: {printable(error)}".encode()[:_MESSAGE_BYTES]
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as outbox:
                outbox.sendto(message, f"\0{name}")
                time.sleep(_SECONDS_TO_BE_KILLED)  # an exit would hide this process's children from the supervisor
        raise


def _supervise(inbox: socket.socket, secret: str) -> None:
    # Any user of the machine can send to the socket, but only the launch knows the secret.
    while not (message := inbox.recv(_MESSAGE_BYTES).decode(errors="replace")).startswith(secret):
        pass
    _stopping.set()
    try:
        kill_trees(children(os.getpid()))
        logger.error("kvconnector stops the launch, as an engine could not start: %s", message.removeprefix(secret))
    finally:
        os._exit(1)  # the main thread is in one of FastDeploy's waits, or is serving already
