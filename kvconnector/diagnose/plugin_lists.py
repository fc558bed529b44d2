"""Checks the variables with which an engine loads only the plugins that they list."""

import os
import shlex
from collections.abc import Collection, Iterator


def problems(installed: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield a severity and a message for each list that leaves kvconnector out. `installed` names the engines here."""
    # vLLM takes an empty value for an empty list, and does not strip spaces.
    if (listed := os.environ.get("VLLM_PLUGINS")) is not None and "kvconnector" not in listed.split(","):
        message = 'VLLM_PLUGINS does not list kvconnector, so vLLM stops with "Unsupported connector type"'
        yield "error" if "vllm" in installed else "warning", f"{message}: {_remedy('VLLM_PLUGINS', listed)}"
    if (listed := os.environ.get("FD_PLUGINS")) and "kvconnector" not in map(str.strip, listed.split(",")):
        message = "FD_PLUGINS does not list kvconnector, so FastDeploy uses its own storage backend"
        yield "warning", f"{message}: {_remedy('FD_PLUGINS', listed)}"


def _remedy(variable: str, listed: str) -> str:
    names = dict.fromkeys([*filter(None, map(str.strip, listed.split(","))), "kvconnector"])
    return f"set {variable}={shlex.quote(','.join(names))}"
