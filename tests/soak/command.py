"""One run of the `kvconnector` command beside the workers."""

import io
import os
import signal
import sys
import traceback
from contextlib import nullcontext, redirect_stdout

from kvconnector import cli
from tests.soak.retention import Retention
from tests.soak.worker import HUNG


def run(ledger, settings, arguments, may_find_damage):
    """It may fail with one sentence. A traceback is a finding, as is a bad block that it may not find."""
    signal.alarm(HUNG)
    os.environ.update({f"KVC_{name.upper()}": str(value) for name, value in settings.items()})
    sys.argv = ["kvconnector", *arguments]
    try:
        with redirect_stdout(io.StringIO()), _erasing(ledger, settings, arguments):
            try:
                cli.main()
            except SystemExit as end:
                if end.code:
                    raise
    except SystemExit as end:
        if end.code == 2 or ("bad block" in str(end.code) and not (may_find_damage or ledger.is_harmed)):
            ledger.write("findings", f"false alarm: {arguments[0]} ended with {end.code}")
        elif "bad block" not in end.code and "no space" not in end.code:
            ledger.write("notes", f"{arguments[0]} gave up: {end.code}")
    except Exception:  # noqa: BLE001 - whatever it is, it is a finding
        ledger.write("findings", f"exception in {arguments[0]}: {traceback.format_exc()}")


def _erasing(ledger, settings, arguments):
    if arguments[0] == "clear" and "max_age" in settings:
        return Retention(ledger.folder, settings["namespace"]).erasing("--salt" in arguments)
    return nullcontext()
