"""FastDeploy's logging: the root logger writes to the console, and so does a console logger that also has a file."""

import logging
import os
from pathlib import Path

FORMAT = "%(levelname)-8s %(asctime)s %(process)-5s %(filename)s[line:%(lineno)d] %(message)s"

logging.basicConfig(format=FORMAT)
console_logger = logging.getLogger("legacy.console")
console_logger.setLevel(logging.INFO)
console_logger.addHandler(logging.StreamHandler())
if "FD_LOG_DIR" in os.environ:
    console_logger.addHandler(logging.FileHandler(Path(os.environ["FD_LOG_DIR"], "console.log"), delay=True))
for handler in console_logger.handlers:
    handler.setFormatter(logging.Formatter(FORMAT))
