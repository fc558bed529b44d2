"""Tells what the user must change from an outage."""

import ssl

import redis

from kvconnector import ConfigError
from kvconnector_redis.settings import Address, Url

_REFUSED_CERTIFICATE = ("CERTIFICATE", "UNKNOWN_CA", "HANDSHAKE_FAILURE")  # parts of the names of TLS alerts
_PERMISSIONS = "give the user in VALKEY_URL the permissions that docs/valkey.md lists"
_REMEDIES = {
    "NOAUTH": "put its user and password in VALKEY_URL",
    "NOPERM": _PERMISSIONS,
    "DENIED": "give the server a password, and put it in VALKEY_URL",
    "READONLY": "set VALKEY_URL to the primary",
    "MOVED": f"it is a node of a cluster and did not answer CLUSTER SLOTS, so {_PERMISSIONS}",
}


def refusal(address: Address, reply: str) -> Exception:
    """Return the exception for an error reply, whose first word is its code."""
    if remedy := _REMEDIES.get(reply.partition(" ")[0]):
        return ConfigError(f"the server at {address} answered {reply[:200]!r}: {remedy}")
    return ConnectionError(f"the server at {address} answered {reply[:200]!r}")


def failure(url: Url, address: Address, error: Exception) -> Exception:
    """Return the exception for an error of redis-py or of a socket."""
    server, text = f"the server at {address}", str(error)
    if password := url.options.get("password"):
        text = text.replace(password, "***")  # a server repeats the arguments of a command that it does not know
    cause = error if isinstance(error, OSError) else error.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return ConfigError(
            f"{server} has a certificate that is not trusted ({cause.verify_message}): in VALKEY_URL, use a host that "
            "the certificate names, and give its CA with ?ssl_ca_certs=FILE"
        )
    if isinstance(cause, ssl.SSLError) and any(word in (cause.reason or "") for word in _REFUSED_CERTIFICATE):
        return ConfigError(
            f"{server} wants a client certificate that it trusts ({cause.reason}): give one in VALKEY_URL with "
            "?ssl_certfile=FILE&ssl_keyfile=FILE"
        )
    if isinstance(error, redis.AuthenticationError):
        return ConfigError(f"{server} refused the login ({text}): check the user and password in VALKEY_URL")
    if isinstance(error, redis.ResponseError):
        return ConfigError(f"{server} refused the connection ({text}): check the user and database in VALKEY_URL")
    if isinstance(error, redis.InvalidResponse):
        return ConfigError(f"{server} is not Valkey or Redis: check the host and port in VALKEY_URL")
    if isinstance(cause, PermissionError) and address.port is None:
        return ConfigError(f"this user may not open {address}, the socket in VALKEY_URL: see its unixsocketperm")
    if isinstance(error, redis.TimeoutError | TimeoutError | BlockingIOError):
        return TimeoutError(f"{server} did not answer in time")
    return ConnectionError(f"the connection to {address} failed: {text}")
