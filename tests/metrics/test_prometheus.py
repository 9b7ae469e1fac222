"""The manual, the files in conf/, and a real Prometheus that runs on them."""

import json
import re
import shutil
import socket
import subprocess
from pathlib import Path
from unittest.mock import Mock

import pytest
import requests

from gpud.control.etcd.elected import ElectedController
from tests.metrics.test_fleet import AWKWARD_LABELS
from tests.support.cluster import GREEDY, MODEL
from tests.support.daemons import wait_for

ROOT = Path(__file__).parents[2]
CONF = ROOT / "conf"
DASHBOARD = json.loads((CONF / "grafana-dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
RULES = (CONF / "gpud-alerts.yml").read_text()


def exported(pool):
    """Each family's type, by its name."""
    texts = (daemon.get("/metrics").text for daemon in (pool.controller, *pool.workers.values()))
    return dict(re.findall(r"^# TYPE (gpud_\w+) (\w+)$", "".join(texts), re.MULTILINE))


def promtool(*arguments, stdin=b""):
    result = subprocess.run(["promtool", *arguments], input=stdin, capture_output=True)
    assert result.returncode == 0, (result.stdout + result.stderr).decode()


def test_the_manual_lists_exactly_what_is_exported(pool):
    documented = re.findall(r"^\| `(gpud_\w+)` \|", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE)
    assert sorted(documented) == sorted(exported(pool))


def test_the_dashboard_and_the_rules_name_only_metrics_that_exist(pool):
    names = {name + "_bucket" * (kind == "histogram") for name, kind in exported(pool).items()}
    names |= {family.name for family in ElectedController.metrics(Mock(leads=True))}  # this pool has no etcd
    used = set(re.findall(r"gpud_\w+", json.dumps(DASHBOARD) + RULES))
    assert len(used) > 30 and used <= names


@pytest.mark.slow
def test_promtool_accepts_the_config_and_every_rule_passes_its_test():
    promtool("check", "config", CONF / "prometheus.yml")
    promtool("test", "rules", CONF / "gpud-alerts.test.yml")
    tested = re.findall(r'alertname="(\w+)"', (CONF / "gpud-alerts.test.yml").read_text())
    assert tested == re.findall(r"alert: (\w+)", RULES)


@pytest.fixture
def prometheus(pool, tmp_path):
    """Calls its API. Its config is the shipped one, with the controller's address, its token and a quicker pace."""
    config = (CONF / "prometheus.yml").read_text().replace("127.0.0.1:8620", pool.controller.settings["listen"])
    (tmp_path / "prometheus.yml").write_text(config.replace("15s", "2s"))
    shutil.copy(CONF / "gpud-alerts.yml", tmp_path)
    shutil.copy(pool.controller.folder / "scrape.token", tmp_path / "gpud-scrape.token")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = [
        f"--config.file={tmp_path}/prometheus.yml",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address={address}",
    ]

    def ready():
        assert process.poll() is None
        try:
            return session.get(f"http://{address}/-/ready", timeout=60).ok
        except requests.ConnectionError:
            return False

    def call(path, **query):
        reply = session.get(f"http://{address}/api/v1/{path}", params=query, timeout=60)
        assert reply.ok, (query, reply.text)
        return reply.json()["data"]

    with requests.Session() as session, subprocess.Popen(["prometheus", *flags]) as process:
        session.trust_env = False
        try:
            wait_for(ready)
            yield call
        finally:
            process.kill()


@pytest.mark.slow
def test_prometheus_discovers_and_scrapes_a_direct_and_a_tunnelled_worker(pool, prometheus):
    controller, far = pool.controller, pool.workers["far"]

    def query(expression):
        return prometheus("query", query=expression)["result"]

    def targets():
        return [(t["scrapeUrl"], t["health"], t["lastError"]) for t in prometheus("targets")["activeTargets"]]

    def eventually(expression):
        return wait_for(lambda: query(expression), explain=lambda: f"{expression}\n{targets()}")

    controller.call("PATCH", "/api/v1/workers/far", {"labels": AWKWARD_LABELS})
    eventually("sum(up) == 3 and count(up) == 3")
    nodes = query('gpud_node_memory_total_bytes{cluster_name="default"}')
    assert sorted(node["metric"]["worker_name"] for node in nodes) == ["far", "head"]
    (info,) = eventually('gpud_worker_info{label_a_b!=""}')
    assert set(AWKWARD_LABELS.values()) - {""} <= set(info["metric"].values())
    assert not [name for name in prometheus("labels") if name.startswith("exported_")]

    controller.check_greedy(MODEL, GREEDY)
    eventually("rate(gpud_output_tokens_total[5m]) > 0")
    for path in ("/metrics", "/metrics/proxy/far"):
        promtool("check", "metrics", stdin=controller.get(path).content)
    promtool("check", "metrics", stdin=pool.workers["head"].get("/metrics").content)

    variables = {"$cluster": "default", "$model": MODEL, "$__rate_interval": "5m"}
    for panel in QUERIES:
        expression = re.sub(r"\$\w+", lambda found: variables[found[0]], panel)
        # These daemons have no GPU, their coordinator takes nothing, and their loops do not fail.
        (query if re.search("gpud_(gpu|coordinator_events|loop_errors)_", panel) else eventually)(expression)
    (group,) = prometheus("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}

    far.freeze()
    try:
        eventually('up{instance="far"} == 0')
        eventually('ALERTS{alertname="GpudWorkerLost", worker_name="far"}')
        assert "worker far" in controller.get("/metrics/proxy/far").json()["error"]["message"]
    finally:
        far.thaw()
    eventually("sum(up) == 3")
    pool.wait_model("ready")
