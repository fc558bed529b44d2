"""`python -m kvconnector_mooncake -- COMMAND...` runs a command against a throwaway Mooncake Store."""

import argparse
import os
import signal
import subprocess
import sys

from kvconnector import ConfigError
from kvconnector.backend import printable
from kvconnector.settings import parse_size
from kvconnector_mooncake.throwaway import throwaway_cluster


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m kvconnector_mooncake",
        usage="%(prog)s [--segment-size SIZE] -- COMMAND...",
        description="Run a command against a Mooncake Store on loopback that ends with it. "
        "KVC_BACKEND is mooncake unless you set it.",
    )
    parser.add_argument("--segment-size", type=_size, default="2GB", metavar="SIZE", help="the pool (default: 2GB)")
    parser.add_argument("command", nargs="+", metavar="COMMAND", help="the program and its arguments")
    options = parser.parse_args()
    try:
        with throwaway_cluster(options.segment_size) as cluster:
            backend = {"KVC_BACKEND": os.environ.get("KVC_BACKEND", "").strip() or "mooncake"}
            command = subprocess.Popen(options.command, env=os.environ | cluster.environment | backend)
            # The store has to outlast the command's own shutdown. A terminal sends Ctrl-C to both of us.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, lambda *_: command.terminate())
            status = command.wait()
    except (ConfigError, OSError) as error:
        print(f"error: {printable(error)}", file=sys.stderr)
        return 1
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(_main())
