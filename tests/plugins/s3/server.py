"""Runs a real MinIO on loopback, behind the proxy of proxy.py.

`python -m tests.plugins.s3.server [--delay SECONDS] [--busy SHARE] [--direct] -- COMMAND` runs a command against one.
"""

import argparse
import base64
import hashlib
import hmac
import http.client
import json
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

from tests.plugins.s3.proxy import Proxy
from tests.support import eventually, server_program

ACCESS_KEY, SECRET_KEY, REGION = "tester", "hunter2-hunter2", "eu-west-3"
PREFIX = "kv"


class Server:
    """One MinIO with a `bucket`. Clients reach it through `proxy`, or with a `certificate` directly, over TLS."""

    def __init__(self, folder, tls):
        self.folder, self.bucket, self.process = Path(folder), "cache", None
        (self.folder / "data").mkdir(parents=True, exist_ok=True)
        self.certificate = make_certificate(self.folder / "certs") if tls else None
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.direct_url = f"http{'s' * tls}://127.0.0.1:{self.port}"
        self.proxy = Proxy(("127.0.0.1", self.port))

    @property
    def environment(self):
        return {
            "KVC_S3_URL": f"s3://{self.bucket}/{PREFIX}",
            "AWS_ENDPOINT_URL": self.direct_url if self.certificate else self.proxy.url,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_REGION": REGION,
            # Should a test lose its keys, the backend stops at the first, and obstore would ask only the proxy.
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_METADATA_ENDPOINT": self.proxy.url,
        } | ({"AWS_CA_BUNDLE": str(self.certificate)} if self.certificate else {})

    def start(self):
        """Start the server on its port and its data, and wait until it serves."""
        environment = {
            "HOME": str(self.folder),
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            "MINIO_SITE_REGION": REGION,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_CI_CD": "on",  # or it sets gigabytes of memory aside
        }
        options = ["--quiet", "--address", f"127.0.0.1:{self.port}", "--certs-dir", self.folder / "certs"]
        with open(self.folder / "minio.log", "ab") as log:
            command = [server_program("minio"), "server", *options, self.folder / "data"]
            self.process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

        def serves():
            assert self.process.poll() is None, (self.folder / "minio.log").read_text()
            with suppress(OSError):
                return self.ask("GET", "/")

        eventually(serves)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def use_bucket(self, name):
        """Make a new bucket, at which `environment` points from now on."""
        self.ask("PUT", f"/{name}")
        self.bucket = name

    def remove_bucket(self):
        self.ask("DELETE", f"/{self.bucket}", extra={"x-minio-force-delete": "true"})

    def names(self):
        """Return the names of the bucket's objects."""
        names = []
        while page := self._keys(names[-1] if names else ""):
            names += page
        return names

    def read(self, name):
        return self.ask("GET", f"/{self.bucket}/{name}")

    def write(self, name, data):
        self.ask("PUT", f"/{self.bucket}/{name}", body=bytes(data))

    def delete(self, name):
        self.ask("DELETE", f"/{self.bucket}/{name}")

    def set_quota(self, size):
        """Refuse objects of `size` bytes or more, and all once MinIO has counted that many. 0 lifts the quota."""
        quota = json.dumps({"quota": size, "size": size, "quotatype": "hard"}).encode()
        self.ask("PUT", "/minio/admin/v3/set-bucket-quota", {"bucket": self.bucket}, quota)

    def session(self, policy=None):
        """Return temporary credentials from MinIO's STS, limited by an IAM `policy`, under the names that STS uses."""
        form = {"Action": "AssumeRole", "Version": "2011-06-15"} | ({"Policy": json.dumps(policy)} if policy else {})
        answer = self.ask("POST", "/", body=urlencode(form, quote_via=quote).encode(), service="sts").decode()
        return dict(re.findall(r"<(AccessKeyId|SecretAccessKey|SessionToken|Expiration)>([^<]*)", answer))

    def ask(self, method, path, query=None, body=b"", service="s3", extra=None):
        """Send a signed request past the proxy, without obstore. Returns the body, or raises `OSError`."""
        path, query = quote(path), urlencode(sorted((query or {}).items()), quote_via=quote)
        headers = {
            "content-md5": base64.b64encode(hashlib.md5(body).digest()).decode(),
            "content-type": "application/x-www-form-urlencoded" if service == "sts" else "application/octet-stream",
            "host": f"127.0.0.1:{self.port}",
            "x-amz-content-sha256": hashlib.sha256(body).hexdigest(),
            "x-amz-date": time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()),
        } | (extra or {})
        headers["authorization"] = _authorization(method, path, query, headers, service)
        if self.certificate:
            trust = ssl.create_default_context(cafile=self.certificate)
            connection = http.client.HTTPSConnection("127.0.0.1", self.port, timeout=120, context=trust)
        else:
            connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        with closing(connection):
            connection.request(method, f"{path}?{query}", body, headers)
            data = (answer := connection.getresponse()).read()
        if answer.status >= 300:
            raise OSError(f"{answer.status}: {data.decode()}")
        return data

    def _keys(self, after):
        listing = self.ask("GET", f"/{self.bucket}", {"list-type": 2, "start-after": after})
        return [key.text for key in ElementTree.fromstring(listing).iterfind(".//{*}Key")]


@contextmanager
def running(folder, *, delay=0.0, busy_share=0.0, tls=False):
    """Yield a `Server` with an empty bucket, whose files are in `folder`."""
    server = Server(folder, tls)
    try:
        server.start()
        server.use_bucket(server.bucket)
        server.proxy.delay, server.proxy.busy_share = delay, busy_share
        yield server
    finally:
        server.proxy.close()
        server.kill()


def make_certificate(folder):
    """Write public.crt and private.key for 127.0.0.1, and return the path of the first, which signs itself."""
    folder.mkdir()
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", folder / "private.key"]
    name = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    command = [server_program("openssl"), "req", "-x509", "-config", os.devnull, *key, *name]
    subprocess.run([*command, "-out", folder / "public.crt"], check=True, capture_output=True)
    return folder / "public.crt"


def _authorization(method, path, query, headers, service):
    """AWS Signature Version 4, over `headers` in the order of their names."""
    now, signed = headers["x-amz-date"], ";".join(headers)
    lines = [method, path, query, *map(":".join, headers.items()), "", signed, headers["x-amz-content-sha256"]]
    scope = [now[:8], REGION, service, "aws4_request"]
    text = "\n".join(["AWS4-HMAC-SHA256", now, "/".join(scope), hashlib.sha256("\n".join(lines).encode()).hexdigest()])
    key = f"AWS4{SECRET_KEY}".encode()
    for part in (*scope, text):
        key = hmac.digest(key, part.encode(), "sha256")
    return f"AWS4-HMAC-SHA256 Credential={ACCESS_KEY}/{'/'.join(scope)}, SignedHeaders={signed}, Signature={key.hex()}"


def main():
    parser = argparse.ArgumentParser(description="Run a command with KVC_BACKEND=s3 against a temporary MinIO.")
    parser.add_argument("--delay", type=float, default=0.0, help="seconds to add to each request")
    parser.add_argument("--busy", type=float, default=0.0, help="the share of requests that get a 503")
    parser.add_argument("--direct", action="store_true", help="leave the proxy out")
    parser.add_argument("command", nargs="+")
    given = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(prefix="kvconnector-minio-") as folder,
        running(folder, delay=given.delay, busy_share=given.busy) as server,
    ):
        own = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        direct = {"AWS_ENDPOINT_URL": server.direct_url} if given.direct else {}
        return subprocess.call(given.command, env={"KVC_BACKEND": "s3", **own, **server.environment, **direct})


if __name__ == "__main__":
    sys.exit(main())
