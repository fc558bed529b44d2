"""Runs the queries of deploy/monitoring in a real Prometheus, which scrapes real processes on loopback."""

import http.client
import json
import re
import socket
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from urllib.parse import urlencode

from tests.support import ROOT, eventually, server_program

FOLDER = ROOT / "deploy/monitoring"
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
VLLM, CORE = "vllm:kvconnector", "kvconnector"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def expanded(query, prefix):
    """Fill in the dashboard's variables as Grafana would, with every job and instance chosen."""
    for variable, value in {"${prefix}": prefix, "$job": ".*", "$instance": ".*", "$__rate_interval": "5m"}.items():
        query = query.replace(variable, value)
    return query


def panel_queries(prefix):
    """Return each query by its panel's title and its legend. Those of vLLM alone are left out for the core."""
    return {
        (panel["title"], target["legendFormat"]): expanded(target["expr"], prefix)
        for panel in DASHBOARD["panels"]
        for target in panel.get("targets", ())
        if prefix == VLLM or VLLM not in target["expr"]
    }


class Prometheus:
    def __init__(self, port):
        self._port = port

    def ask(self, path, **parameters):
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=120)) as connection:
            connection.request("GET", f"{path}?{urlencode(parameters)}")
            response = connection.getresponse()
            return response.status, response.read()

    def query(self, query):
        """Return the labels and the value of each series. A query that does not parse or run fails the test."""
        status, body = self.ask("/api/v1/query", query=query)
        assert status == 200, (query, body)
        return [(each["metric"], float(each["value"][1])) for each in json.loads(body)["data"]["result"]]

    def by_tier(self, query):
        return {labels["tier"]: value for labels, value in self._awaited(query)}

    def check_all_queries(self, prefix):
        """Every selector must match a scraped series, every label must be on one, and every panel must get data."""
        (group,) = json.loads(self.ask("/api/v1/rules")[1])["data"]["groups"]
        for rule in group["rules"]:
            self.query(rule["query"])
            # A rule serves both prefixes. Grouping by a label that the core's series lack does no harm.
            spare = {"model_name"} if prefix == CORE else set()
            self._check_names(
                rule["query"].replace("(vllm:)?kvconnector", prefix), rule["annotations"]["summary"], spare
            )
        for (_, legend), query in panel_queries(prefix).items():
            self._check_names(query, legend)
            for labels, _ in self._awaited(query):
                assert set(re.findall(r"{{(\w+)}}", legend)) <= labels.keys(), query
        for variable in DASHBOARD["templating"]["list"]:
            if variable["type"] == "query":
                selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
                assert all(label in labels for labels, _ in self._awaited(expanded(selector, prefix)))

    def _check_names(self, query, text, spare=frozenset()):
        selectors = re.findall(r"[\w:]*{[^}]*}", query)
        assert len(selectors) == query.count("kvconnector_") > 0, query
        scraped = set(spare)
        for selector in selectors:
            # A negative matcher also matches a series that lacks the label, and may rightly match none.
            series = self._awaited(re.sub(r'(\w+)!~"[^"]*"', r'\1!=""', selector))
            present = set.intersection(*(set(labels) for labels, _ in series))
            assert set(re.findall(r'(\w+)[=!]~?=?"', selector)) <= present, selector
            scraped |= present
        grouped = re.findall(r"\w+", " ".join(re.findall(r"(?:by|ignoring|group_left) ?\(([^)]*)\)", query)))
        assert {*grouped, *re.findall(r"{{ ?(?:\$labels\.)?(\w+) ?}}", text)} <= scraped, query

    def _awaited(self, query):
        """A scrape that times out on a busy machine removes its series until the next one."""
        deadline = time.monotonic() + 120
        while not (series := self.query(query)):
            assert time.monotonic() < deadline, f"no series matches {query}"
            time.sleep(0.1)
        return series


@contextmanager
def prometheus(folder, ports):
    """Yield a server that has the alert rules, and scrapes the `ports`."""
    targets = [{"targets": [f"127.0.0.1:{port}" for port in ports]}]
    config = {
        "global": {"scrape_interval": "1s", "scrape_timeout": "1s"},
        "rule_files": [str(FOLDER / "alerts.yaml")],
        "scrape_configs": [{"job_name": "engines", "static_configs": targets}],
    }
    (path := folder / "prometheus.json").write_text(json.dumps(config))
    command = [server_program("prometheus"), f"--config.file={path}", f"--storage.tsdb.path={folder / 'series'}"]
    command += [f"--web.listen-address=127.0.0.1:{(port := free_port())}", "--log.level=warn"]
    server = Prometheus(port)

    def is_ready():
        assert process.poll() is None, "Prometheus ended"
        with suppress(ConnectionError):
            return server.ask("/-/ready")[0] == 200

    with subprocess.Popen(command) as process:
        try:
            eventually(is_ready)
            yield server
        finally:
            process.kill()
