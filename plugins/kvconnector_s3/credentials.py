"""Chooses where credentials come from, in the order of the AWS CLI. This makes no request."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvconnector import ConfigError
from kvconnector.settings import read_config_file
from kvconnector_s3.settings import AwsSettings

_KEYS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
# obstore reads the environment too, and chooses a source whose variables are there, even if they are empty.
_CHOOSING = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)


@dataclass(frozen=True)
class Source:
    """A source of credentials: its `name` and `remedy` for messages, and obstore's `config` or `provider` for it."""

    name: str
    remedy: str
    config: dict[str, str] = field(default_factory=dict)
    provider: Callable[[], dict[str, Any]] | None = None


def choose(aws: AwsSettings) -> Source:
    """Raises `ConfigError` for a source that is incomplete, which obstore would pass over for the machine's role."""
    if aws.access_key_id or aws.secret_access_key:
        return _keys(aws)
    for name in _CHOOSING:
        if not os.environ.get(name, "unset").strip():
            raise ConfigError(f"{name} is set but empty: give it a value, or unset it")
    if aws.web_identity_token_file:
        return _web_identity(aws, aws.web_identity_token_file)
    if aws.profile:
        export = 'eval "$(aws configure export-credentials --format env)"'
        raise ConfigError(f"the s3 backend reads neither AWS_PROFILE nor ~/.aws: set {_KEYS}, as {export} does")
    if path := aws.container_credentials_relative_uri:
        return Source("the task's role", "check the task's IAM role", {"container_credentials_relative_uri": path})
    if url := aws.container_credentials_full_uri:
        return _container(url, aws.container_authorization_token_file)
    if aws.ec2_metadata_disabled:
        raise ConfigError(f"the s3 backend has no credentials: set {_KEYS}; it does not read ~/.aws")
    return Source("the EC2 instance's role", f"give the instance a role, or set {_KEYS}; ~/.aws is not read")


def _keys(aws: AwsSettings) -> Source:
    if not (aws.access_key_id and aws.secret_access_key):
        raise ConfigError(f"only one of {_KEYS} is set: set both")
    keys = {
        "access_key_id": aws.access_key_id.get_secret_value(),
        "secret_access_key": aws.secret_access_key.get_secret_value(),
        "token": aws.session_token.get_secret_value() if aws.session_token else None,
        "expires_at": None,
    }
    # Only a provider keeps obstore from adding an empty AWS_SESSION_TOKEN to the keys.
    remedy = f"check {_KEYS}" + (", and renew AWS_SESSION_TOKEN" if aws.session_token else "")
    return Source("AWS_ACCESS_KEY_ID", remedy, provider=lambda: keys)


def _web_identity(aws: AwsSettings, token: Path) -> Source:
    if not aws.role_arn:
        raise ConfigError("AWS_WEB_IDENTITY_TOKEN_FILE needs AWS_ROLE_ARN: set it to the role to assume")
    if not aws.endpoint("sts").startswith("https:"):
        raise ConfigError("a web identity token is sent only over TLS: set AWS_ENDPOINT_URL_STS to an https:// URL")
    read_config_file(token, "AWS_WEB_IDENTITY_TOKEN_FILE")
    config = {
        "web_identity_token_file": str(token),
        "role_arn": aws.role_arn,
        "role_session_name": aws.role_session_name,
        "endpoint_url_sts": aws.endpoint("sts"),
    }
    remedy = "check AWS_ROLE_ARN, AWS_WEB_IDENTITY_TOKEN_FILE and the role's trust policy"
    return Source(f"the web identity at {aws.endpoint('sts')}", remedy, config)


def _container(url: str, token: Path | None) -> Source:
    if not token:
        raise ConfigError("AWS_CONTAINER_CREDENTIALS_FULL_URI needs AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE: set it too")
    read_config_file(token, "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE")
    config = {"container_credentials_full_uri": url, "container_authorization_token_file": str(token)}
    return Source(f"the pod's identity at {url}", "check the pod's identity agent and its role", config)
