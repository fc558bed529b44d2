"""Reads the AWS_* variables, with the meanings that the AWS CLI gives them."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, SecretStr
from pydantic_settings import SettingsConfigDict

from kvconnector.settings import EnvSettings, Flag

_URL = re.compile(r"https?://(?:[A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\])(?::[0-9]+)?(?:/[A-Za-z0-9._~/-]*)?")


# obstore panics on a value that does not fit in a URL or a header, so each is checked here.
def _check_url(value: str) -> str:
    with suppress(ValueError):
        if _URL.fullmatch(value) and urlsplit(value).port != 0:
            return value
    raise ValueError("use https://host or http://host:port, without a user or a password")


def _check_key(value: SecretStr) -> SecretStr:
    if not re.fullmatch("[ -~]+", value.get_secret_value()):
        raise ValueError("use one line of ASCII")
    return value


def _check_region(value: str) -> str:
    if not re.fullmatch("[A-Za-z0-9_-]+", value):
        raise ValueError("use a region's name, such as us-east-1")
    return value


_Url = Annotated[str, AfterValidator(_check_url)]
_Key = Annotated[SecretStr, AfterValidator(_check_key)]
_Region = Annotated[str, AfterValidator(_check_region)]
_File = Annotated[Path, BeforeValidator(lambda value: os.path.abspath(os.path.expanduser(value)))]


class AwsSettings(EnvSettings):
    """Each field is the variable AWS_<FIELD>."""

    model_config = SettingsConfigDict(env_prefix="AWS_")

    region: _Region = Field("us-east-1", validation_alias=AliasChoices("AWS_REGION", "AWS_DEFAULT_REGION"))
    endpoint_url: _Url | None = None
    endpoint_url_s3: _Url | None = None
    endpoint_url_sts: _Url | None = None
    ca_bundle: _File | None = None
    access_key_id: _Key | None = None
    secret_access_key: _Key | None = None
    session_token: _Key | None = None
    web_identity_token_file: _File | None = None
    role_arn: str | None = None
    role_session_name: str = "kvconnector"
    profile: str | None = None
    container_credentials_relative_uri: str | None = None
    container_credentials_full_uri: _Url | None = None
    container_authorization_token_file: _File | None = None
    ec2_metadata_disabled: Flag = False

    def own_endpoint(self, service: str) -> str | None:
        """Return the URL that the user gave for `service`, which is s3 or sts."""
        return {"s3": self.endpoint_url_s3, "sts": self.endpoint_url_sts}[service] or self.endpoint_url

    def endpoint(self, service: str) -> str:
        domain = "amazonaws.com.cn" if self.region.startswith("cn-") else "amazonaws.com"
        return (self.own_endpoint(service) or f"https://{service}.{self.region}.{domain}").rstrip("/")
