"""VALKEY_URL, logins, TLS, and what `doctor` says of a server."""

import re
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from urllib.parse import quote

import pytest

import kvconnector as kvc
from kvconnector_redis.settings import ValkeySettings
from tests.cli import LLAMA, held, put
from tests.plugins.valkey.server import PASSWORD, Cluster, free_port, node_flags, running
from tests.plugins.valkey.support import large
from tests.support import ROOT, Engine, chain, server_program


@pytest.fixture
def url(monkeypatch):
    monkeypatch.setenv("KVC_BACKEND", "valkey")
    return lambda text: monkeypatch.setenv("VALKEY_URL", text)


def refusal():
    with pytest.raises(kvc.ConfigError) as caught:
        Engine().connect()
    assert PASSWORD not in str(caught.value)
    return str(caught.value)


def test_the_default_is_the_usual_port_of_this_machine_and_an_ipv6_host_is_shown_in_brackets(url):
    assert str(ValkeySettings.load().url.address) == "127.0.0.1:6379"
    url("valkey://[::1]")
    assert str(ValkeySettings.load().url.address) == "[::1]:6379"


@pytest.mark.parametrize(
    "form",
    [
        "valkey://u%40x:{quoted}@127.0.0.1:{port}/3",
        "REDIS://u%40x:{quoted}@127.0.0.1:{port}?db=3",
        "unix://u%40x:{quoted}@{socket}?db=3",
        "unix://{socket}?db=3&username=u%40x&password={quoted}",
    ],
)
def test_a_url_gives_the_place_user_password_and_database(server, url, cli, form):
    password = f"{PASSWORD}/?#@%41+&=:é"
    server.client.execute_command("ACL", "SETUSER", "u@x", "on", f">{password}", "~*", "+@all")
    url(form.format(quoted=quote(password, safe="+"), port=server.port, socket=server.socket))
    put(chain(2))
    assert (held(chain(2)), list(server.client.info("keyspace"))) == (2, ["db3"])
    report = cli("doctor")
    assert (report.status, "VALKEY_URL" in report.out, PASSWORD in report.out + report.err) == (0, True, False)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("127.0.0.1:1", "use valkey://"),
        ("http://:hunter2@127.0.0.1:1", "use valkey://"),
        ("valkey://", "use valkey://"),
        ("unix://", "use valkey://"),
        ("unix://relative/socket", "use valkey://"),
        ("valkey://127.0.0.1:0", "use valkey://"),
        ("valkey://127.0.0.1:99999", "use valkey://"),
        ("valkey://a..b", "use valkey://"),
        ("valkey://[::1", "use valkey://"),
        ("valkey://:hunter2/x@127.0.0.1:1", "percent-encode"),
        ("valkey://127.0.0.1:1/hunter2@127.0.0.1:1", "percent-encode"),
        ("valkey://127.0.0.1:1#hunter2@127.0.0.1:1", "percent-encode"),
        ("valkey://127.0.0.1:1?hunter2@127.0.0.1:1", "can have only db,"),
        ("valkey://127.0.0.1:1?ssl_password=hunter2", "begin it with valkeys://"),
        ("valkeys://127.0.0.1:1?ssl_ca_certs=/nowhere", "ssl_ca_certs must name a file"),
        ("valkeys://127.0.0.1:1?ssl_check_hostname=maybe", "true or false"),
        (f"valkeys://127.0.0.1:1?ssl_keyfile={quote(__file__)}", "needs an ssl_certfile"),
        (f"valkeys://127.0.0.1:1?ssl_certfile={quote(__file__)}", "must be PEM"),
    ],
)
def test_a_bad_url_is_explained_and_not_repeated(url, text, words):
    url(text)
    assert re.match(f"VALKEY_URL=\\*\\*\\* is not valid: .*{re.escape(words)}", refusal())


@pytest.mark.parametrize(
    ("login", "path", "words"),
    [
        ("", "", "password in VALKEY_URL"),
        (":hunter2x@", "", "check the user and password"),
        ("hunter2@", "", "check the user and password"),
        (":hunter2@", "/99", "check the user and database"),
        ("reader:hunter2@", "", "the permissions that"),
    ],
)
def test_a_refused_login_is_no_outage(server, url, login, path, words):
    server.client.execute_command("ACL", "SETUSER", "reader", "on", f">{PASSWORD}", "~*", "+@read")
    url(f"valkey://{login}127.0.0.1:{server.port}{path}")
    assert words in refusal()


def test_a_replica_is_refused(server):
    with socket.create_server(("127.0.0.1", 0)) as silent_primary:
        server.client.replicaof(*silent_primary.getsockname())
        assert "set VALKEY_URL to the primary" in refusal()


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "is not Valkey or Redis"),
        (b"-ERR unknown command 'AUTH', with args beginning with: 'hunter2'\r\n", "'***'"),
    ],
)
def test_another_kind_of_server_is_refused(url, reply, words):
    def serve():
        with listener.accept()[0] as client:
            while client.recv(1 << 16):
                client.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        url(f"valkey://:{PASSWORD}@127.0.0.1:{listener.getsockname()[1]}")
        assert words in refusal()


def test_the_documented_permissions_are_enough(cluster, url, cli):
    (rule,) = re.findall(r"^ACL SETUSER kvconnector .*", (ROOT / "docs/valkey.md").read_text(), re.MULTILINE)
    for node in cluster.nodes:
        node.client.execute_command(*rule.split())
        node.client.acl_log_reset()
    url(f"valkey://kvconnector:PASSWORD@127.0.0.1:{cluster.nodes[0].port}")
    put(chain(2), engine=large())
    put(chain(9))
    assert held(chain(9)) == 9
    assert [cli(*each).status for each in (["doctor"], ["stats"], ["verify"], ["clear", "--yes"])] == [0] * 4
    assert [entry for node in cluster.nodes for entry in node.client.acl_log()] == []


@pytest.mark.parametrize("package", ["redis", "hiredis"])
def test_a_missing_client_names_the_extra(server, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    assert "pip install 'kvconnector[valkey]'" in refusal()


@pytest.mark.parametrize(
    ("room", "policy", "words"),
    [
        (None, "allkeys-lru", "no maxmemory"),
        (1 << 30, "noeviction", "noeviction, which never evicts"),
        (1 << 30, "volatile-lru", "volatile-lru, which never evicts"),
        (1 << 30, "allkeys-random", "breaks every stored prompt"),
        (1 << 30, "allkeys-lru", None),
    ],
)
def test_doctor_shows_memory_and_warns_of_a_policy_that_does_not_fit(server, cli, room, policy, words):
    server.client.setrange("another program's", 20 << 20, b"x")
    server.limit(room, policy)
    report = cli("doctor", "--json").json
    (tier,) = report["tiers"]
    assert (tier["tier"], tier["capacity_bytes"]) == ("valkey", server.client.info()["maxmemory"] or None)
    assert 20 << 20 < tier["bytes"] < 40 << 20
    assert tier["free_bytes"] == (room and tier["capacity_bytes"] - tier["bytes"])
    warnings = [problem["message"] for problem in report["problems"] if "valkey" in problem["message"]]
    assert [words in warning and "allkeys-lru" in warning for warning in warnings] == ([True] if words else [])


def test_the_commands_do_without_info(server, cli):
    put(chain(4))
    server.client.execute_command("ACL", "SETUSER", "default", "-info")
    assert (cli("doctor").status, cli("stats", "--json").json["tiers"][0]["blocks"]) == (0, 4)
    assert re.search(r"\b64 of", cli("explain", LLAMA.name, "--token-ids", [*range(90)]).out)


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """A folder with a CA, and with NAME.crt and NAME.key for each of its holders and for a stranger."""
    folder = tmp_path_factory.mktemp("certificates")

    def make(name, *options):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", f"{name}.key"]
        command = [server_program("openssl"), "req", "-x509", *key, "-subj", f"/CN={name}", "-out", f"{name}.crt"]
        subprocess.run([*command, *options], cwd=folder, check=True, capture_output=True)

    signed = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    make("ca", "-noenc", "-addext", "keyUsage=keyCertSign")
    make("server", "-noenc", *signed, "-addext", "subjectAltName=IP:127.0.0.1")
    make("client", "-passout", f"pass:{PASSWORD}", *signed)
    make("stranger", "-noenc")
    return folder


def tls_flags(folder):
    files = {"cert": "server.crt", "key": "server.key", "ca-cert": "ca.crt"}
    return [word for kind, name in files.items() for word in (f"--tls-{kind}-file", folder / name)]


def tls_query(folder, holder="client"):
    files = {"ca_certs": "ca.crt", "certfile": f"{holder}.crt", "keyfile": f"{holder}.key"}
    return "&".join(f"ssl_{kind}={folder / name}" for kind, name in files.items()) + f"&ssl_password={PASSWORD}"


@pytest.fixture
def tls_port(certificates, tmp_path):
    with running(tmp_path, "--tls-port", port := free_port(), *tls_flags(certificates)):
        yield port


@pytest.mark.parametrize("scheme", ["valkeys", "rediss"])
def test_blocks_travel_over_tls_with_a_client_certificate(tls_port, certificates, url, cli, scheme):
    url(f"{scheme}://:{PASSWORD}@127.0.0.1:{tls_port}?{tls_query(certificates)}")
    for engine in (Engine(2, 1, 640 << 10), large()):
        with engine.connect() as connector:
            assert (engine.save(connector, chain(2)).blocks, engine.load(connector, chain(2)).blocks) == (2, 2)
    report = cli("doctor")
    assert (report.status, PASSWORD in report.out) == (0, False)


def test_a_cluster_works_over_tls(certificates, url, tmp_path):
    with ExitStack() as stack:
        ports, flags = [free_port() for _ in range(3)], tls_flags(certificates)
        nodes = [running(tmp_path / str(port), *node_flags(), "--tls-port", port, *flags) for port in ports]
        cluster = Cluster(list(map(stack.enter_context, nodes)))
        url(f"valkeys://:{PASSWORD}@127.0.0.1:{ports[0]}?{tls_query(certificates)}")
        put(chain(64))
        assert (held(chain(64)), all(node.names() for node in cluster.nodes)) == (64, True)


def test_each_mistake_with_tls_has_its_remedy(tls_port, certificates, url):
    login, query = f"valkeys://:{PASSWORD}@", tls_query(certificates)
    for text, words in [
        (f"{login}127.0.0.1:{tls_port}", "give its CA"),
        (f"{login}localhost:{tls_port}?{query}", "Hostname mismatch"),
        (f"{login}127.0.0.1:{tls_port}?{query.partition('&')[0]}", "wants a client certificate"),
        (f"{login}127.0.0.1:{tls_port}?{tls_query(certificates, 'stranger')}", "wants a client certificate"),
        (f"{login}127.0.0.1:{tls_port}?{query.rpartition('&')[0]}", "ssl_password must fit"),
    ]:
        url(text)
        assert words in refusal()
    url(f"{login}localhost:{tls_port}?{query}&ssl_check_hostname=false")
    put(chain(1))
    url(f"valkey://:{PASSWORD}@127.0.0.1:{tls_port}")
    with pytest.raises(kvc.BackendUnavailable, match="says to connect without TLS"):
        Engine().connect()
