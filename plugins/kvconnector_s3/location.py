"""Parses KVC_S3_URL."""

import re
from dataclasses import dataclass

from kvconnector import ConfigError
from kvconnector.backend import printable

_URL = re.compile(r"(?i:s3)://([A-Za-z0-9][A-Za-z0-9._-]{1,254})(?:/(.*))?", re.DOTALL)
_MOST_PREFIX_BYTES = 800  # S3 allows 1,024 for a whole name


@dataclass(frozen=True)
class Location:
    """A bucket, and a `prefix` of names in it that is empty or ends in a slash."""

    bucket: str
    prefix: str

    def __str__(self) -> str:
        return printable(f"s3://{self.bucket}/{self.prefix}".removesuffix("/"))


def parse(url: str | None) -> Location:
    """Return where `url` points, or raise `ConfigError`. As in the AWS CLI, the prefix is text: nothing is decoded."""
    if not url:
        raise ConfigError("the s3 backend needs KVC_S3_URL: set it to s3://bucket/prefix")
    if not (match := _URL.fullmatch(url)):
        if "@" in url:
            raise ConfigError("KVC_S3_URL cannot hold keys: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
        problem = "use s3://bucket/prefix, and put a server's address in AWS_ENDPOINT_URL"
    elif not (prefix := (match[2] or "").rstrip("/")):
        return Location(match[1], "")
    elif not prefix.isprintable() or {"", ".", ".."} & set(prefix.split("/")):
        problem = "use a prefix of printable characters, no part of which is empty, . or .."
    elif len(prefix.encode()) > _MOST_PREFIX_BYTES:
        problem = f"use a prefix of at most {_MOST_PREFIX_BYTES} bytes"
    else:
        return Location(match[1], f"{prefix}/")
    raise ConfigError(printable(f"KVC_S3_URL={url!r} is not valid: {problem}"))
