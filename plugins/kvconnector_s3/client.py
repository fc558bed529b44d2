"""Makes requests through obstore, each within a time limit, and tries again where that can help."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import tenacity

from kvconnector import ConfigError
from kvconnector.settings import Settings, read_config_file
from kvconnector_s3 import credentials, library, location
from kvconnector_s3.errors import SlowDown, Translator
from kvconnector_s3.settings import AwsSettings

_T = TypeVar("_T")
_TIMEOUT_STEP, _SHORTEST_TIMEOUT = 1.5, 0.25
_CONNECTION_TRIES = 3
_BACKOFF = tenacity.wait_random_exponential(multiplier=0.05, max=1)


class Client:
    """The bucket in KVC_S3_URL. Raises `ConfigError` for a wrong setting, and makes no request until it is asked."""

    def __init__(self, settings: Settings) -> None:
        self.location = location.parse(settings.s3_url)
        aws = AwsSettings.read(settings)
        self._source, self._library = credentials.choose(aws), library.load()
        self.obstore = self._library.functions
        self._translator = Translator(self.location, aws.endpoint("s3"), self._source)
        # Every block has a checksum, so a SHA-256 of each upload would only cost CPU time.
        self._config = {"region": aws.region, "aws_endpoint_url_s3": aws.endpoint("s3"), "unsigned_payload": True}
        if not aws.own_endpoint("s3"):
            self._config["virtual_hosted_style_request"] = False
        self._options: dict[str, Any] = {"allow_http": aws.endpoint("s3").startswith("http:")}
        if aws.ca_bundle:
            self._options["root_certificate"] = read_config_file(aws.ca_bundle, "AWS_CA_BUNDLE").encode()
        self._usual_timeout, self._lock = settings.timeout, threading.Lock()
        self._stores: dict[int, Any] = {}
        try:
            self.store(settings.timeout)
        except (self._library.error_class, ValueError) as error:
            suspects = "AWS_CA_BUNDLE, which must name a PEM file, and the other " * bool(aws.ca_bundle)
            reason = str(error).splitlines()[0]
            raise ConfigError(f"obstore refuses its settings ({reason}): check {suspects}AWS_* variables") from None

    def __str__(self) -> str:
        return str(self._translator)

    def store(self, seconds: float) -> Any:
        """Return an `S3Store` that ends a request after `seconds`, or at most half as long again.

        obstore has a timeout only for a whole store. Each store has its own connections, so there are few.
        """
        step = math.ceil(math.log(max(seconds, _SHORTEST_TIMEOUT) / self._usual_timeout, _TIMEOUT_STEP))
        with self._lock:
            if step not in self._stores:
                timeout = timedelta(seconds=self._usual_timeout * _TIMEOUT_STEP**step)
                self._stores[step] = self._library.store_class(
                    self.location.bucket,
                    config=self._config | self._source.config,
                    credential_provider=self._source.provider,
                    client_options=self._options | {"timeout": timeout},
                    retry_config={"max_retries": 0},  # its own retries know no deadline
                )
            return self._stores[step]

    def request(self, send: Callable[[Any], _T], seconds: float) -> _T:
        """Return `send(store)`. It is tried again after a broken connection, and after a 503 while there is time."""
        deadline = time.monotonic() + seconds

        def attempt() -> _T:
            with self.translating():
                return send(self.store(deadline - time.monotonic()))

        def may_pass(state: tenacity.RetryCallState) -> bool:
            error = state.outcome and state.outcome.exception()
            is_early = state.attempt_number < _CONNECTION_TRIES
            return isinstance(error, SlowDown) or (isinstance(error, ConnectionError) and is_early)

        stop = tenacity.stop_before_delay(seconds)
        return tenacity.Retrying(retry=may_pass, wait=_BACKOFF, stop=stop, reraise=True)(attempt)

    @contextmanager
    def translating(self) -> Iterator[None]:
        """Replace obstore's exceptions in this block by those of the backend contract."""
        try:
            yield
        except (self._library.error_class, FileNotFoundError) as error:
            raise self._translator.translate(error) from None

    def close(self) -> None:
        """Close the connections that no request is using."""
        self._stores = {}
