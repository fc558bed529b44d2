"""Finds the vLLM objects that are constructing a connector, since vLLM passes it none of them."""

import inspect
from collections.abc import Iterator
from typing import Any


def callers(method: str) -> Iterator[Any]:
    """Yield the object of each running method named `method` on this thread, the innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == method and "self" in frame.f_locals:
            yield frame.f_locals["self"]
        frame = frame.f_back
