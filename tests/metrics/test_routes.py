"""The metrics of real daemons."""

import signal
from concurrent.futures import ThreadPoolExecutor

import requests

from gpud import __version__
from tests.support.cluster import EXPERT_BYTES, EXPERTS, GREEDY, MODEL, fault, metric, samples, series
from tests.support.coordinator import unreadable_metrics
from tests.support.daemons import CHECKPOINTS, wait_for


def fetch(address, token, path="/metrics"):
    with requests.Session() as session:
        session.trust_env = False
        return session.get(f"http://{address}{path}", headers={"Authorization": f"Bearer {token}"}, timeout=60)


def test_the_controller_shows_the_fleet(pool):
    controller = pool.controller
    wait_for(lambda: metric(controller, "gpud_model_status", model_name=MODEL, state="ready"))
    (info,) = series(controller, "gpud_model_info")
    assert info.labels == {
        "cluster_id": "1",
        "cluster_name": "default",
        "model_id": str(controller.record("models", MODEL)["id"]),
        "model_name": MODEL,
        "runtime": "builtin",
        "runtime_version": __version__,
        "source": "local",
        "source_key": str(CHECKPOINTS / MODEL),
    }
    assert metric(controller, "gpud_model_instance_status", worker_name="head", state="running") == 1
    assert metric(controller, "gpud_worker_experts", worker_name="far", state="loaded") == EXPERTS
    assert metric(controller, "gpud_http_responses_total", method="POST", route="/api/v1/models", code="201") >= 1
    far = pool.workers["far"]
    assert metric(far, "gpud_expert_load_bytes_total", device="cpu") == EXPERTS * EXPERT_BYTES
    assert metric(far, "gpud_device_used_bytes", worker_name="far", device="cpu") == EXPERTS * EXPERT_BYTES
    assert metric(far, "gpud_expert_load_seconds_total") > 0
    assert 0 < metric(far, "gpud_node_memory_available_bytes") <= metric(far, "gpud_node_memory_total_bytes")


def test_a_coordinator_of_generation_1_can_read_every_line(pool):
    pool.controller.check_greedy(MODEL, GREEDY)
    assert pool.controller.get("/no such route").status_code == 404
    for daemon in (pool.controller, *pool.workers.values()):
        assert unreadable_metrics(daemon.get("/metrics").text.replace(str(CHECKPOINTS), "")) == []


def test_a_request_is_counted_where_its_instance_runs(pool):
    head, (instance,) = pool.workers["head"], pool.controller.items("instances")
    tokens = len(GREEDY["token_ids"])
    rises = {
        "gpud_requests_total": 1,
        "gpud_request_failures_total": 0,
        "gpud_prompt_tokens_total": len(GREEDY["prompt"]),
        "gpud_output_tokens_total": tokens,
        "gpud_time_to_first_token_seconds_count": 1,
        "gpud_inter_token_latency_seconds_count": tokens - 1,
    }
    labels = {"worker_name": "head", "model_name": MODEL, "model_instance_name": instance["name"]}
    before, calls = (
        {name: metric(head, name, **labels) for name in rises},
        metric(head, "gpud_expert_call_seconds_count"),
    )
    pool.controller.check_greedy(MODEL, GREEDY)
    assert {name: metric(head, name, **labels) - before[name] for name in rises} == rises
    assert metric(head, "gpud_expert_call_seconds_count") >= calls + tokens
    assert metric(pool.controller, "gpud_requests_total") is None


def test_a_scrape_shows_the_queue_while_a_step_hangs(pool):
    head = pool.workers["head"]
    with ThreadPoolExecutor() as askers:
        with fault(head, "steps-hang"):
            answers = [askers.submit(head.check_greedy, MODEL, GREEDY)]
            wait_for(lambda: metric(head, "gpud_running_sequences") == 1)
            answers += [askers.submit(head.check_greedy, MODEL, GREEDY) for _ in range(2)]
            wait_for(lambda: metric(head, "gpud_queue_length") == 2)
            assert 0 < metric(head, "gpud_kv_cache_usage_ratio") <= 1
        assert all(answer.result() for answer in answers)
    wait_for(lambda: metric(head, "gpud_kv_cache_usage_ratio") == metric(head, "gpud_running_sequences") == 0)


def test_discovery_leads_to_each_worker(pool):
    controller, cluster = pool.controller, {"cluster_id": "1", "cluster_name": "default"}
    token, address = (controller.folder / "scrape.token").read_text().strip(), controller.url.removeprefix("http://")
    reply = fetch(address, token, "/metrics/targets")
    (direct,), (tunnel,) = reply.json(), fetch(address, token, "/metrics/proxy-targets").json()
    assert reply.headers["Content-Type"] == "application/json"
    assert direct["labels"] == cluster and direct["targets"] != [controller.record("workers", "head")["address"]]
    assert tunnel == {
        "targets": [address],
        "labels": cluster | {"instance": "far", "__metrics_path__": "/metrics/proxy/far"},
    }
    for name, group in (("head", direct), ("far", tunnel)):
        (target,), path = group["targets"], group["labels"].get("__metrics_path__", "/metrics")
        found = samples(fetch(target, token, path).text)
        assert {sample.labels.get("worker_name") for sample in found} == {name, None}
        assert fetch(target, "gpud_wrong", path).status_code == 401
    assert fetch(direct["targets"][0], token, "/v1/models").status_code == 404
    assert [controller.get(f"/metrics/proxy/{name}").status_code for name in ("head", "nobody")] == [404, 404]


def test_every_loop_resumes_after_an_error_and_counts_it(pool):
    for daemon in (pool.controller, pool.workers["head"]):

        def errors(daemon=daemon):
            return {sample.labels["loop"]: sample.value for sample in series(daemon, "gpud_loop_errors_total")}

        for _ in range(2):  # only a loop that has resumed can fail again
            before = errors()
            daemon.process.send_signal(signal.SIGUSR2)
            wait_for(
                lambda before=before: all(count > before[name] for name, count in errors().items()), explain=errors
            )
        assert daemon.get("/healthz").ok and metric(daemon, "gpud_loop_stalled") == 0
    assert len(errors()) > 5
    pool.controller.check_greedy(MODEL, GREEDY)


def test_one_daemon_is_scraped_in_two_parts_and_forgets_a_removed_model(daemons):
    daemon = daemons.start()
    daemon.deploy("olmoe", name="passing")
    wait_for(lambda: metric(daemon, "gpud_model_running_instances", model_name="passing"))

    def names(**query):
        return {sample.name for sample in samples(daemon.get("/metrics", params=query).text)}

    controller, worker = names(part="controller"), names(part="worker")
    assert not controller & worker and controller | worker == names()
    assert "gpud_worker_status" in controller and "gpud_requests_total" in worker
    assert daemon.get("/metrics?part=all").status_code == 400
    (group,) = daemon.get("/metrics/targets").json()
    assert group["labels"]["__param_part"] == "worker"

    daemon.call("PATCH", "/api/v1/workers/solo", {"proxy_mode": "tunnel"})
    assert daemon.get("/metrics/targets").json() == []
    assert {sample.name for sample in samples(daemon.get("/metrics/proxy/solo").text)} == worker

    daemon.call("DELETE", "/api/v1/models/passing")
    wait_for(lambda: "passing" not in daemon.get("/metrics").text)
