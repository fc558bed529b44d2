"""The logger, with rate-limited warnings and a filter that hides passwords."""

import logging
import re
import threading
import time

logger = logging.getLogger("kvconnector")

_QUIET_SECONDS = 60.0
_CREDENTIALS = re.compile(r"(://[^/:@\s]*:)\S*@")
_SECRET_PARAMETER = re.compile(r"([?&;](?:password|passwd|secret|token)=)[^&;\s]*", re.IGNORECASE)


def printable(text: object) -> str:
    """Return `text` with the passwords in its URLs hidden and its control characters escaped."""
    hidden = _SECRET_PARAMETER.sub(r"\1***", _CREDENTIALS.sub(r"\1***@", str(text)))
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in hidden)


class Warnings:
    """Logs each topic at most once a minute, and says how many repeats it held back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._topics: dict[str, tuple[float, int]] = {}

    def warn(self, topic: str, message: str) -> None:
        """Log `message` unless `topic`, one of a small fixed set, came up within the last minute."""
        now = time.monotonic()
        with self._lock:
            quiet_until, held_back = self._topics.get(topic, (now, 0))
            if now < quiet_until:
                self._topics[topic] = (quiet_until, held_back + 1)
                return
            self._topics[topic] = (now + _QUIET_SECONDS, 0)
        logger.warning("%s%s", printable(message), f" (and {held_back} more like it)" if held_back else "")
