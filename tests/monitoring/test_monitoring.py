"""The dashboard and the alerts in deploy/monitoring. tests/plugins/vllm/engine runs them against vLLM's names."""

import re
import subprocess
from contextlib import ExitStack

from kvconnector.backend import StoreMetrics
from kvconnector.settings import Settings
from kvconnector.telemetry.metrics import Metrics
from tests.cli import damage
from tests.local import SLOT
from tests.monitoring import CORE, DASHBOARD, FOLDER, free_port, panel_queries, prometheus
from tests.support import ROOT, Engine, chain, eventually, server_program, spawn

ALERTS = re.findall(r"- alert: (\w+)", (FOLDER / "alerts.yaml").read_text())
PAGE = (ROOT / "docs/metrics.md").read_text()


def test_each_alert_fires_in_one_case_and_not_in_another():
    subprocess.run([server_program("promtool"), "test", "rules", "alerts.test.yaml"], cwd=FOLDER, check=True)
    cases = (FOLDER / "alerts.test.yaml").read_text()
    silent = re.findall(r"alertname: (\w+), eval_time: \w+, exp_alerts: \[\]", cases)
    firing = re.findall(r"alertname: (\w+)\n.*\n *exp_alerts:\n *- exp_labels", cases)
    assert set(silent) == set(firing) == set(ALERTS) != set()


def test_the_page_has_every_alert_and_every_metric():
    families = [*Metrics().registry.collect(), *StoreMetrics(Settings.load()).describe()]
    names = [each.name.removeprefix("kvconnector_") + "_total" * (each.type == "counter") for each in families]
    assert [name for name in (*ALERTS, *names) if f"`{name}`" not in PAGE] == []


def test_every_panel_uses_the_data_source_that_is_chosen_on_the_dashboard():
    variables = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}
    assert (variables["datasource"]["type"], variables["datasource"]["query"]) == ("datasource", "prometheus")
    users = [each for panel in DASHBOARD["panels"] if panel["type"] != "row" for each in (panel, *panel["targets"])]
    assert {each["datasource"]["uid"] for each in users} == {"${datasource}"}
    assert len({panel["id"] for panel in DASHBOARD["panels"]}) == len(DASHBOARD["panels"])


def test_every_query_finds_its_series_and_counts_a_shared_store_once(store, tmp_path, monkeypatch):
    """One machine has an engine and a process that serves no requests. Another has a store of its own."""
    settings = {"BACKEND": "local,files", "DRAM_SIZE": 8 * SLOT, "DISK_SIZE": 0, "FILES_DIR": tmp_path / "shared"}
    for name, value in settings.items():
        monkeypatch.setenv(f"KVC_{name}", str(value))
    code = """
        import logging
        (log := logging.getLogger("kvconnector")).setLevel("INFO")
        log.addFilter(lambda record: "serving metrics" in record.msg and print(record.args[1]))
        engine = Engine()
        idle = kvc.connect(MODEL, engine.cache.layout, metrics_address=sys.argv[1], dram_dir=sys.argv[2])
        if sys.argv[3] == "engine":
            engine.save(busy := engine.connect(metrics_address=sys.argv[1], dram_dir=sys.argv[2]), chain(3, 7))
            print("ready")
            input()
            busy.lookup(chain(8, 1)), engine.load(busy, chain(9, 1))
        else:
            print("ready")
        input()
    """
    with ExitStack() as stack:
        ports, processes = [], []
        for folder, role in ((store["dram"], "engine"), (store["dram"], "idle"), (tmp_path / "other", "idle")):
            processes.append(process := stack.enter_context(spawn(code, free_port(), folder, role)))
            stack.callback(process.kill)
            ports.append(int(process.stdout.readline()))
            assert process.stdout.readline() == "ready\n"
        server = stack.enter_context(prometheus(tmp_path, ports))
        with (engine := Engine()).connect(backend="local") as unscraped:
            engine.save(unscraped, chain(8, 1))
        damage(store, "dram", 5)
        print(file=processes[0].stdin, flush=True)
        server.check_all_queries(CORE)

        def in_dram(name):
            return sorted(value for _, value in server.query(f'kvconnector_{name}{{tier="dram"}}'))

        eventually(
            lambda: in_dram("evicted_blocks_total") == [0, 3, 3] and in_dram("used_bytes") == [0, *[7 * SLOT] * 2]
        )
        for legend, blocks in (("{{tier}} used", 7), ("{{tier}} capacity", 2 * 8)):
            with_all_up = panel_queries(CORE)["Used and capacity", legend] + " and on () sum(up) == 3"
            assert server.by_tier(with_all_up)["dram"] == blocks * SLOT
        assert server.by_tier("count by (tier) (count by (tier, store) (kvconnector_store_info))")["files"] == 1
