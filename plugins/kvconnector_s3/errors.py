"""Turns obstore's errors into those of the backend contract.

obstore gives the status and the store's answer only as text. That text is never passed on whole, since an answer can
repeat the request with its session token.
"""

import errno
import html
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from kvconnector import ConfigError
from kvconnector.backend import printable
from kvconnector_s3.credentials import Source
from kvconnector_s3.location import Location

_FULL = re.compile("Quota|StorageFull|InsufficientStorage|InsufficientCapacity")
_BAD_CREDENTIALS = re.compile("InvalidAccessKeyId|SignatureDoesNotMatch|Token|InvalidSecurity")
_BAD_REGION = re.compile("AuthorizationHeaderMalformed|InvalidRegion|IllegalLocationConstraint")
_PERMISSIONS = (
    "allow s3:GetObject, s3:PutObject and s3:DeleteObject on the prefix, and s3:ListBucket on the bucket, "
    "without which S3 answers a miss with 403"
)
_MOST_MESSAGE = 400


class SlowDown(TimeoutError):
    """The store asks for fewer requests. It reaches the core only when no time is left to wait."""


class PastTheEnd(OSError):
    """The range begins at or after the object's end."""


class Unsupported(OSError):
    """The store does not implement the request, or one of its headers."""


@dataclass(frozen=True)
class Translator:
    """Knows what a message needs: which store was asked, and with which credentials."""

    location: Location
    endpoint: str
    source: Source

    def translate(self, error: Exception) -> Exception:
        """Return the exception to raise in place of obstore's `error`."""
        text, _, details = str(error).partition("\n\nDebug source:\n")
        status = int(_find(r"non-2xx status code: ([0-9]{3})", text) or 0)
        code = _find(r"<Code>([\w.]+)</Code>", text) or _find(r"\(code: (\w+)\)", text)
        message = html.unescape(_find(r"<Message>([^<]*)</Message>", text))[:_MOST_MESSAGE]
        answer = printable(" ".join(filter(None, (str(status or ""), code, message and f"({message})"))))
        url = _find(r"Error performing [A-Z]+ (\S+)", text)
        if url and self.source.provider is None and _server(url) != _server(self.endpoint):
            return self._without_credentials(status, answer, details)
        if "Received redirect" in text:
            return ConfigError(f"{self} is in another region: set AWS_REGION to the bucket's")
        if answer:
            return self._refused(status, code, f"{self} answered {answer}")
        return self._unanswered(text, details)

    def __str__(self) -> str:
        return f"{self.location} at {self.endpoint}"

    def _refused(self, status: int, code: str, said: str) -> Exception:
        if status == 507 or _FULL.search(code):
            return OSError(errno.ENOSPC, said)
        if status in (429, 503) or code == "SlowDown":
            return SlowDown(said)
        if remedy := self._remedy(status, code):
            return ConfigError(f"{said}: {remedy}")
        kinds = {404: FileNotFoundError, 416: PastTheEnd, 501: Unsupported}
        kinds |= dict.fromkeys((304, 409, 412), FileExistsError)
        is_transient = status >= 500 or status == 408 or code in ("RequestTimeout", "InternalError")
        return kinds.get(status, ConnectionError if is_transient else OSError)(said)

    def _remedy(self, status: int, code: str) -> str | None:
        if code in ("NoSuchBucket", "InvalidBucketName"):
            return "create the bucket, or correct KVC_S3_URL"
        if _BAD_REGION.search(code):
            return "set AWS_REGION to the bucket's region"
        if _BAD_CREDENTIALS.search(code) or status == 401:
            return self.source.remedy
        if code == "RequestTimeTooSkewed":
            return "set this machine's clock"
        if status == 413 or code == "EntityTooLarge":
            return "let the store, and any proxy before it, take requests of 64 MiB"
        return _PERMISSIONS if status == 403 or code == "AccessDenied" else None

    def _unanswered(self, text: str, details: str) -> Exception:
        if problem := _find(r"InvalidCertificate\(\s*(\w+)", details):
            remedy = "name its authority in AWS_CA_BUNDLE, and use a host that it is valid for"
            return ConfigError(f"the certificate of {self.endpoint} is not trusted ({problem}): {remedy}")
        if "InvalidContentType" in details:
            return ConfigError(f"{self.endpoint} does not speak TLS: use http:// in AWS_ENDPOINT_URL, or another port")
        if "kind: Timeout" in details:
            return TimeoutError(f"{self} did not answer in time")
        if "HttpError" in details:
            return ConnectionError(f"the connection to {self} failed ({_cause(details)})")
        return OSError(printable(f"{self} gave an answer that is not S3's: {text.splitlines()[0][:_MOST_MESSAGE]}"))

    def _without_credentials(self, status: int, answer: str, details: str) -> Exception:
        kind = ConfigError if 400 <= status < 500 and status != 429 else ConnectionError
        return kind(f"{self.source.name} gave no credentials: {answer or _cause(details)}; {self.source.remedy}")


def _server(url: str) -> tuple[str | None, int]:
    parts = urlsplit(url)
    return parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def _cause(details: str) -> str:
    """Return the operating system's message, or else the last word of the error's innermost source."""
    words = re.findall(r'^ *(?:\w+: )?"?([A-Za-z][\w :]*)"?,$', details, re.MULTILINE)
    return words[-1] if words else "no reason was given"


def _find(pattern: str, text: str) -> str:
    return match[1] if (match := re.search(pattern, text)) else ""
