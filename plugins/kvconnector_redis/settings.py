"""Reads VALKEY_URL. No message repeats any of it, because a password that was not escaped can end up in any part."""

import os
import re
import ssl
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from pydantic import SecretStr, field_validator

from kvconnector.settings import EnvSettings

_PORT = 6379
_TLS_SCHEMES = ("valkeys", "rediss")
_SCHEMES = ("valkey", "redis", "unix", *_TLS_SCHEMES)
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_OPTIONS = ("db", "username", "password", *_TLS_FILES, "ssl_password", "ssl_check_hostname")
_FORMS = (
    "use valkey://[USER:PASSWORD@]HOST[:PORT][/DB], valkeys:// for TLS, redis://, rediss:// or unix:///PATH, "
    "and percent-encode any / ? # @ or % in a password"
)


@dataclass(frozen=True)
class Address:
    """A host and a port, or the path of a Unix socket and no port."""

    host: str
    port: int | None

    def __str__(self) -> str:
        if self.port is None:
            return self.host
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Url:
    """The server to ask first, and redis-py's arguments for a connection to it or to any node of its cluster."""

    address: Address
    uses_tls: bool
    options: dict[str, Any] = field(repr=False)


class ValkeySettings(EnvSettings):
    valkey_url: SecretStr = SecretStr(f"redis://127.0.0.1:{_PORT}")

    @field_validator("valkey_url")
    @classmethod
    def _is_usable(cls, value: SecretStr) -> SecretStr:
        _parse(value.get_secret_value())
        return value

    @property
    def url(self) -> Url:
        return _parse(self.valkey_url.get_secret_value())


def _parse(text: str) -> Url:
    try:
        parts = urlsplit(text)
        address = _address(parts)
        # A plus sign is common in passwords, and means a space only in web forms.
        options: dict[str, Any] = dict(parse_qsl(parts.query.replace("+", "%2B"), keep_blank_values=True))
    except ValueError:
        raise ValueError(_FORMS) from None
    if not options.keys() <= set(_OPTIONS):
        raise ValueError(f"after the ? it can have only {', '.join(_OPTIONS)}")
    in_url = {"username": parts.username, "password": parts.password, "db": address.port and parts.path.strip("/")}
    options |= {name: unquote(value) for name, value in in_url.items() if value}
    if not re.fullmatch("[0-9]{1,9}", database := options.get("db", "0")):
        raise ValueError(f"the database must be a number: {_FORMS}")
    options["db"] = int(database)
    if uses_tls := parts.scheme in _TLS_SCHEMES:
        options |= _tls_options(options)
    elif any(name.startswith("ssl_") for name in options):
        raise ValueError("it has options for TLS, so begin it with valkeys:// or rediss://")
    return Url(address, uses_tls, options)


def _address(parts: SplitResult) -> Address:
    is_unix = parts.scheme == "unix"
    if parts.scheme not in _SCHEMES or parts.fragment or parts.port == 0 or bool(parts.hostname) == is_unix:
        raise ValueError
    if not (host := unquote(parts.hostname or parts.path)) or not host.isprintable():
        raise ValueError
    if is_unix:
        return Address(host, None)
    host.encode("idna")  # as resolving it will
    return Address(host, parts.port or _PORT)


def _tls_options(options: dict[str, Any]) -> dict[str, Any]:
    """Check the files now: while it connects, redis-py would report a bad one as an outage."""
    for name in _TLS_FILES:
        if name in options and not (os.path.isfile(options[name]) and os.access(options[name], os.R_OK)):
            raise ValueError(f"its {name} must name a file that this user can read")
    if "ssl_keyfile" in options and "ssl_certfile" not in options:
        raise ValueError("its ssl_keyfile needs an ssl_certfile")
    if (checks := options.get("ssl_check_hostname", "true").lower()) not in ("true", "false"):
        raise ValueError("its ssl_check_hostname must be true or false")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    password = options.get("ssl_password", "")  # with None, OpenSSL would ask for one on the terminal
    try:
        if "ssl_ca_certs" in options:
            context.load_verify_locations(options["ssl_ca_certs"])
        if "ssl_certfile" in options:
            context.load_cert_chain(options["ssl_certfile"], options.get("ssl_keyfile"), password)
    except ssl.SSLError as error:
        raise ValueError(
            f"its files must be PEM, and ssl_keyfile and ssl_password must fit ssl_certfile ({error})"
        ) from None
    return {"ssl_check_hostname": checks == "true", "ssl_password": password}
