"""Has vLLM copy kvconnector's variables to the Ray actors of data-parallel engines, which inherit no others."""

import os
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import entry_points

from pydantic import AliasChoices
from vllm.ray import ray_env

from kvconnector.settings import EnvSettings

# These describe one machine or one rank. The driver's value would replace the one that each node has set for itself.
_OF_ONE_MACHINE = {
    "AS_DEVICE_ID",
    "AS_POD_NAME",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_ROLE_ARN",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "KVC_DP_ID",
    "KVC_RANK",
    "LOCAL_RANK",
    "MOONCAKE_DEVICE",
    "MOONCAKE_LOCAL_HOSTNAME",
    "MOONCAKE_PREFERRED_SEGMENT",
    "MOONCAKE_RDMA_DEVICES",
    "MOONCAKE_REQUESTER_LOCAL_HOSTNAME",
}


def forward_to_ray() -> None:
    """Add the variables of the core and of every installed backend to those that vLLM copies.

    VLLM_RAY_EXTRA_ENV_VARS_TO_COPY is left alone, since its value is part of the key of vLLM's compilation cache.
    """
    for backend in entry_points(group="kvconnector.backends"):
        with suppress(Exception):  # foreign code. If it is the chosen backend, `connect` reports the error
            backend.load()
    names = set(_variables(EnvSettings)) - _OF_ONE_MACHINE
    if not os.environ.get("KVC_S3_URL"):  # then these keys are some other program's, and not ours to pass around
        names = {name for name in names if not name.startswith("AWS_")}
    ray_env.DEFAULT_EXTRA_ENV_VARS.update(names)


def _variables(kind: type[EnvSettings]) -> Iterator[str]:
    """Yield the variables of `kind` and of all its subclasses."""
    for name, field in kind.model_fields.items():
        alias = field.validation_alias or kind.model_config.get("env_prefix", "") + name
        yield from (str(each).upper() for each in (alias.choices if isinstance(alias, AliasChoices) else [alias]))
    for subclass in kind.__subclasses__():
        yield from _variables(subclass)
