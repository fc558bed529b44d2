"""KVC_METRICS_ADDRESS."""

import ast
import socket

import pytest

import kvconnector as kvc
from kvconnector.settings import Settings
from kvconnector.telemetry import exporter
from tests.support import Engine, chain, run


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("9464", "127.0.0.1:9464"),
        (" LocalHost:80 ", "127.0.0.1:80"),
        ("0.0.0.0:1", "0.0.0.0:1"),
        ("[::1]:9", "[::1]:9"),
    ],
)
def test_an_address_is_on_loopback_unless_it_says_otherwise(typed, meant):
    assert Settings.load(metrics_address=typed).metrics_address == meant


@pytest.mark.parametrize("typed", ["0", "65536", "on", "example.com:80", "http://127.0.0.1:80", "::1:80"])
def test_a_bad_address_is_named(typed):
    with pytest.raises(kvc.ConfigError, match=r"KVC_METRICS_ADDRESS.*use a port"):
        Settings.load(metrics_address=typed)


def test_each_process_serves_the_sum_of_its_connectors_on_the_next_free_port():
    code = """
        import http.client, logging, socket
        from prometheus_client.parser import text_string_to_metric_families

        ports = []
        (log := logging.getLogger("kvconnector")).setLevel("INFO")
        log.addFilter(lambda record: "metrics" in record.msg and ports.append(record.args[1]))

        def saved(port):
            (connection := http.client.HTTPConnection("127.0.0.1", port)).request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
            return [each.value for family in families for each in family.samples if "tokens_saved" in each.name]

        taken = socket.create_server(("127.0.0.1", 0))
        os.environ["KVC_METRICS_ADDRESS"] = str(first := taken.getsockname()[1])
        engine = Engine()
        one, two = engine.connect(), engine.connect()
        engine.save(one, chain(1)), engine.save(two, chain(2, 1))
        both = saved(ports[0])
        one.close(), two.close()
        if not os.fork():
            engine.save(engine.connect(), chain(4, 2))
            print([both, saved(ports[0]), saved(ports[1]), len({first, *ports})], flush=True)
            os._exit(0)
        os.wait()
    """
    assert ast.literal_eval(run(code)) == [[48], [48], [64], 3]


def test_taken_ports_cost_a_warning_and_not_the_connector(monkeypatch, caplog):
    monkeypatch.setattr(exporter, "_PORTS", 1)
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        (engine := Engine()).connect(metrics_address=taken.getsockname()[1]) as connector,
    ):
        assert engine.save(connector, chain(2)).blocks == 2
    assert "are all taken): change KVC_METRICS_ADDRESS" in caplog.text
