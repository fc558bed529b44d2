"""Run as root of a new network: a store, a writer and a reader, each in a network of its own on one bridge."""

import os
import subprocess
import sys
from contextlib import ExitStack

from tests.support import run, spawn

STORE = """
    from kvconnector_mooncake.process import Process, mooncake_folder
    master, host = Process({}), sys.argv[1].strip("[]")
    master.become([str(mooncake_folder() / "mooncake_master"), f"--rpc_address={host}", "--metrics_host=127.0.0.1"])
    os.environ["MOONCAKE_GLOBAL_SEGMENT_SIZE"] = "64MB"
    def join():
        try:
            return Engine().connect()
        except kvc.BackendUnavailable as error:
            print(error, file=sys.stderr)
    holder = eventually(join, 60)
    print("ready")
    sys.stdin.read()
"""
WRITER = """
    engine = Engine()
    print("saved", engine.save(engine.connect(), chain(6)).blocks)
"""
READER = """
    engine = Engine()
    connector = engine.connect()
    print("found", connector.lookup(chain(8)), "loaded", engine.load(connector, chain(8)).blocks)
"""


def ip(commands, launcher=()):
    subprocess.run([*launcher, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def add_host(stack, number, address):
    """Return the command prefix that runs a program on the new host."""
    command = ["unshare", "--net", "sh", "-c", "echo; read _"]
    keeper = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    keeper.stdout.readline()
    port, launcher = f"port{number}", ["nsenter", f"--net=/proc/{keeper.pid}/ns/net"]
    ip([f"link add {port} type veth peer name eth0 netns {keeper.pid}", f"link set {port} master switch up"])
    ip(["link set lo up", f"address add {address} dev eth0", "link set eth0 up"], launcher)
    return launcher


def main(host_form, address_form):
    ip(["link add switch type bridge", "link set switch up"])
    store_host = host_form.format(1)
    os.environ.update(KVC_BACKEND="mooncake", KVC_TIMEOUT="60", MOONCAKE_MASTER=store_host, MOONCAKE_PROTOCOL="tcp")
    with ExitStack() as stack:
        store, writer, reader = (add_host(stack, number, address_form.format(number)) for number in (1, 2, 3))
        assert stack.enter_context(spawn(STORE, store_host, launcher=store)).stdout.readline() == "ready\n"
        print(run(WRITER, launcher=writer), run(READER, launcher=reader))


if __name__ == "__main__":
    main(*sys.argv[1:])
