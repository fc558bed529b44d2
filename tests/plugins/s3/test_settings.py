"""KVC_S3_URL and the AWS_* variables. Every endpoint here is a server that the test has started on loopback."""

import json
import re
import ssl
import sys
import threading
import traceback
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

import kvconnector as kvc
from kvconnector_s3 import credentials, library
from kvconnector_s3.settings import AwsSettings
from tests.cli import held, put
from tests.plugins.s3.proxy import Refuse
from tests.plugins.s3.server import REGION, SECRET_KEY, make_certificate, running
from tests.support import ROOT, Engine, chain, without_notices

NO_KEYS = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}
ROLE = "arn:aws:iam::123456789012:role/kv"


@pytest.fixture
def given(server, monkeypatch):
    """Sets variables, and unsets those given as None."""

    def given(**variables):
        for name, value in variables.items():
            monkeypatch.delenv(name, False) if value is None else monkeypatch.setenv(name, str(value))

    return given


def round_trip():
    put(chain(3))
    assert held(chain(3)) == 3


def refusal(kind=kvc.ConfigError):
    """The error of `connect` with all its causes, as a log would show it."""
    with pytest.raises(kind) as caught:
        Engine().connect()
    return "".join(traceback.format_exception(caught.value))


def as_variables(session):
    names = {"ACCESS_KEY_ID": "AccessKeyId", "SECRET_ACCESS_KEY": "SecretAccessKey", "SESSION_TOKEN": "SessionToken"}
    return {f"AWS_{name}": session[key] for name, key in names.items()}


@contextmanager
def issuer(answer, certificate=None):
    """Yield the URL of a stand-in for STS or a pod's agent, which sends the status and body of `answer(request)`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = answer(self)
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, certificate.with_name("private.key"))
            http.socket = context.wrap_socket(http.socket, server_side=True)
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http{'s' * bool(certificate)}://127.0.0.1:{http.server_port}"
        finally:
            http.shutdown()


@pytest.mark.parametrize("prefix", ["", "a/b/", " a b+c/%2F%20?x=1#y", "é雪/*[a]{b}<&>'\"\\$HOME;~"])
def test_a_prefix_stays_text(server, given, cli, prefix):
    given(KVC_S3_URL=f"s3://{server.bucket}/{prefix}")
    round_trip()
    (name,) = server.names()
    assert name.partition("kvp1-")[0] == (prefix and prefix.rstrip("/") + "/")
    assert [tier["blocks"] for tier in cli("stats", "--json").json["tiers"]] == [3]
    assert (cli("clear", "--yes").status, without_notices(server.names())) == (0, [])


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"KVC_S3_URL": None}, "needs KVC_S3_URL"),
        ({"KVC_S3_URL": "bucket/prefix"}, "use s3://bucket/prefix"),
        ({"KVC_S3_URL": f"s3://key:{SECRET_KEY}@bucket"}, "cannot hold keys"),
        ({"KVC_S3_URL": "s3://bucket/a/../b"}, "no part of which is empty"),
        ({"KVC_S3_URL": "s3://bucket/a\nb"}, "printable"),
        ({"KVC_S3_URL": "s3://bucket/" + "é" * 401}, "at most 800 bytes"),
        ({"AWS_ENDPOINT_URL": "127.0.0.1:9000"}, "AWS_ENDPOINT_URL='127.0.0.1:9000' is not valid"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:99999"}, "is not valid"),
        ({"AWS_ENDPOINT_URL_S3": f"http://key:{SECRET_KEY}@127.0.0.1"}, "without a user or a password"),
        ({"AWS_REGION": "eu west"}, "AWS_REGION='eu west' is not valid"),
        ({"AWS_SESSION_TOKEN": f"{SECRET_KEY}\nx"}, "AWS_SESSION_TOKEN=*** is not valid"),
        ({"AWS_CA_BUNDLE": ROOT / "absent"}, "AWS_CA_BUNDLE names"),
        ({"AWS_CA_BUNDLE": ROOT / "LICENSE"}, "must name a PEM file"),
        ({"AWS_SECRET_ACCESS_KEY": None}, "set both"),
        (NO_KEYS, "has no credentials"),
        (NO_KEYS | {"AWS_ACCESS_KEY_ID": ""}, "AWS_ACCESS_KEY_ID is set but empty"),
        (NO_KEYS | {"AWS_PROFILE": "work"}, "reads neither AWS_PROFILE"),
        (NO_KEYS | {"AWS_WEB_IDENTITY_TOKEN_FILE": ROOT / "LICENSE"}, "needs AWS_ROLE_ARN"),
        (NO_KEYS | {"AWS_WEB_IDENTITY_TOKEN_FILE": ROOT / "LICENSE", "AWS_ROLE_ARN": ROLE}, "only over TLS"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_setting_is_named_before_any_request(proxy, given, variables, words):
    given(**variables)
    assert words in (text := refusal())
    assert SECRET_KEY not in text
    assert proxy.take() == []


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"KVC_S3_URL": "s3://absent/kv"}, "create the bucket"),
        ({"AWS_SECRET_ACCESS_KEY": f"{SECRET_KEY}-wrong"}, "check AWS_ACCESS_KEY_ID"),
        ({"AWS_ACCESS_KEY_ID": "nobody"}, "check AWS_ACCESS_KEY_ID"),
        ({"AWS_SESSION_TOKEN": f"{SECRET_KEY}-token"}, "renew AWS_SESSION_TOKEN"),
        ({"AWS_REGION": "us-west-2"}, "set AWS_REGION"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_the_store_refuses_is_no_outage(given, variables, words):
    given(**variables)
    assert words in (text := refusal())
    assert SECRET_KEY not in text


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (Refuse(403, "AccessDenied"), "s3:ListBucket"),
        (Refuse(301, "PermanentRedirect"), "set AWS_REGION"),
        (Refuse(403, "RequestTimeTooSkewed"), "clock"),
        (Refuse(413, ""), "take requests of 64 MiB"),
        (Refuse(400, "ExpiredToken", f"</Message><Token-0>{SECRET_KEY}</Token-0><Message>"), "check AWS_ACCESS_KEY_ID"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_answers_that_minio_does_not_give_have_a_remedy_too(proxy, answer, words):
    proxy.fault = lambda request: answer
    assert words in (text := refusal())
    assert SECRET_KEY not in text


def test_without_obstore_the_error_names_the_extra(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    monkeypatch.setattr(library, "_load", library._load.__wrapped__)
    assert "kvconnector[s3]" in refusal()


def test_the_variables_can_be_in_the_env_file(server, given, tmp_path):
    in_file = as_variables(server.session()) | {"AWS_DEFAULT_REGION": REGION, "AWS_ENDPOINT_URL_S3": server.proxy.url}
    (tmp_path / "env").write_text("".join(f"{name}={value}\n" for name, value in in_file.items()))
    given(**NO_KEYS, AWS_REGION=None, AWS_ENDPOINT_URL=server.direct_url, KVC_ENV_FILE=tmp_path / "env")
    round_trip()
    assert {each.headers["x-amz-security-token"] for each in server.proxy.take()} == {in_file["AWS_SESSION_TOKEN"]}


def test_empty_variables_and_a_profile_do_not_disturb_keys(proxy, given):
    given(AWS_SESSION_TOKEN="", AWS_ENDPOINT_URL_S3="", AWS_DEFAULT_REGION="us-west-2", AWS_PROFILE="work")
    round_trip()
    assert {"x-amz-security-token" in each.headers for each in proxy.take()} == {False}


def test_the_documented_permissions_are_enough_and_a_reader_is_told_what_it_lacks(server, given, cli):
    (policy,) = re.findall(r"```json\n(.*?)```", (ROOT / "docs/s3.md").read_text(), re.DOTALL)
    policy = json.loads(policy.replace("my-bucket", server.bucket))
    given(**as_variables(server.session(policy)))
    round_trip()
    assert [cli(*command).status for command in (["verify"], ["clear", "--yes"])] == [0, 0]
    for action in ("s3:PutObject", "s3:DeleteObject"):
        lacking = json.loads(json.dumps(policy).replace(f'"{action}"', '"s3:GetObject"'))
        given(**as_variables(server.session(lacking)))
        assert action in refusal()


def test_a_private_authority_is_trusted_through_the_ca_bundle(server, given, tmp_path):
    given(AWS_ENDPOINT_URL=server.direct_url.replace("http:", "https:"))
    assert "does not speak TLS" in refusal()
    with running(tmp_path / "minio", tls=True) as secure:
        given(**secure.environment)
        round_trip()
        given(AWS_CA_BUNDLE=None)
        assert "name its authority in AWS_CA_BUNDLE" in refusal()


def test_a_web_identity_is_exchanged_for_keys(server, given, tmp_path):
    keys = "".join(f"<{name}>{value}</{name}>" for name, value in server.session().items())

    def answer(request):
        asked = parse_qs(urlsplit(request.path).query)
        if (asked["WebIdentityToken"], asked["RoleArn"]) != (["good"], [ROLE]):
            return 400, "<ErrorResponse><Error><Code>InvalidIdentityToken</Code></Error></ErrorResponse>"
        result = f"<AssumeRoleWithWebIdentityResult><Credentials>{keys}</Credentials></AssumeRoleWithWebIdentityResult>"
        return 200, f"<AssumeRoleWithWebIdentityResponse>{result}</AssumeRoleWithWebIdentityResponse>"

    certificate, token = make_certificate(tmp_path / "certs"), tmp_path / "token"
    with issuer(answer, certificate) as url:
        (tmp_path / "env").write_text(f"AWS_WEB_IDENTITY_TOKEN_FILE={token}\nAWS_ROLE_ARN={ROLE}\n")
        given(**NO_KEYS, KVC_ENV_FILE=tmp_path / "env", AWS_ENDPOINT_URL_STS=url, AWS_CA_BUNDLE=certificate)
        assert "AWS_WEB_IDENTITY_TOKEN_FILE names" in refusal()
        token.write_text("good")
        round_trip()
        token.write_text(SECRET_KEY)
        assert "400 InvalidIdentityToken; check AWS_ROLE_ARN" in (text := refusal())
        assert SECRET_KEY not in text


def test_a_pods_identity_is_exchanged_for_keys(server, given, tmp_path):
    keys = json.dumps(server.session()).replace('"SessionToken"', '"Token"')
    answers = {"good": (200, keys), "unknown": (404, ""), "early": (500, "")}
    with issuer(lambda request: answers[request.headers["Authorization"]]) as url:
        given(**NO_KEYS, AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{url}/v1/credentials")
        assert "needs AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE" in refusal()
        given(AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE=(token := tmp_path / "token"))
        token.write_text("good")
        round_trip()
        token.write_text("unknown")
        assert "gave no credentials: 404" in refusal()
        token.write_text("early")
        assert "gave no credentials: 500" in refusal(kvc.BackendUnavailable)


def test_amazons_own_addresses_and_roles_are_chosen_without_a_client():
    assert AwsSettings.load(region="eu-west-3").endpoint("s3") == "https://s3.eu-west-3.amazonaws.com"
    assert AwsSettings.load(region="cn-north-1").endpoint("sts") == "https://sts.cn-north-1.amazonaws.com.cn"
    assert "EC2" in credentials.choose(AwsSettings.load()).name
    task = credentials.choose(AwsSettings.load(container_credentials_relative_uri="/v2/id"))
    assert task.config == {"container_credentials_relative_uri": "/v2/id"}
