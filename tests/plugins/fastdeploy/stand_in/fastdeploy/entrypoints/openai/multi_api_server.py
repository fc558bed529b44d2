"""Starts two servers with the flags after --args, and then sleeps, whatever becomes of them."""

import os
import subprocess
import sys
import time

for number in range(2):
    os.mkdir(logs := f"{os.environ['FD_LOG_DIR']}/log_{number}")
    command = [sys.executable, "-m", "fastdeploy.entrypoints.api_server", *sys.argv[sys.argv.index("--args") + 1 :]]
    subprocess.Popen(command, env=os.environ | {"FD_LOG_DIR": logs})
time.sleep(600)
