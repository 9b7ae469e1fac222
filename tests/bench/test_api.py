"""One daemon with tokens on, and a real model."""

import csv
import io
import json

import psutil
import pytest

from gpud import __version__
from gpud.bench.records import RESULTS
from tests.support.daemons import CHECKPOINTS, DEVICE, Daemons, wait_for

PATH = "/api/v1/benchmarks"
SMALL = {"model": "tiny", "input_tokens": 70, "output_tokens": 6, "total_requests": 5, "request_rate": 100}
ENDLESS = {"model": "tiny", "request_rate": 0.001}
FORMULA = '=HYPERLINK("x");+1\n[b]é'


def run(daemon, name, **fields):
    assert daemon.call("POST", PATH, {"name": name} | SMALL | fields)["state"] == "pending"
    return daemon.wait_state("benchmarks", name, "completed", "error")


def generator_of(daemon, name):
    return psutil.Process(wait_for(lambda: daemon.record("benchmarks", name)["pid"]))


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    """It has `first` and `again`, which are alike, and the failed `broken`."""
    with Daemons(tmp_path_factory.mktemp("bench")) as made:
        daemon = made.new("solo", require_token=True).start()
        daemon.token = (daemon.folder / "admin.token").read_text().strip()
        daemon.deploy("qwen3_moe", name="tiny", max_context=128)
        (daemon.folder / "datasets" / "broken.json").write_text('[{"conversations": [')
        (daemon.folder / "datasets" / "link.json").symlink_to(daemon.folder / "admin.token")
        run(daemon, "first", description=FORMULA)
        run(daemon, "broken", dataset_path="broken.json")
        run(daemon, "again")
        yield daemon


def test_a_completed_benchmark_has_every_result_and_each_request(daemon):
    record = daemon.record("benchmarks", "first")
    assert (record["state"], record["progress"], record["pid"]) == ("completed", 1, None), record["state_message"]
    assert all(record[name] is not None for name in RESULTS)
    assert (record["request_total"], record["request_successful"]) == (5, 5)
    assert [(r["input_tokens"], r["output_tokens"]) for r in record["raw_metrics"]["requests"]] == [(70, 6)] * 5
    events = daemon.call("GET", "/api/v1/events?after=0")["items"]
    states = [event["state"] for event in events if event["name"] == "first" and event["type"].startswith("bench")]
    assert states == ["pending", "queued", "running", "completed"]


def test_a_repeat_gets_nothing_from_the_prefix_cache(daemon):
    assert {r["cached_tokens"] for r in daemon.record("benchmarks", "again")["raw_metrics"]["requests"]} == {0}
    body = {"model": "tiny", "prompt": [7] * 70, "max_tokens": 1}
    replies = [daemon.call("POST", "/v1/completions", body | {"cache_salt": salt}) for salt in "aab"]
    assert [bool(r["usage"]["prompt_tokens_details"]["cached_tokens"]) for r in replies] == [False, True, False]


def test_the_snapshot_says_what_it_ran_on(daemon):
    snapshot = daemon.record("benchmarks", "first")["snapshot"]
    (instance,), (worker,) = snapshot["instances"], snapshot["workers"]
    assert (instance["state"], instance["backend"], instance["backend_version"]) == ("running", "builtin", __version__)
    assert (instance["resolved_path"], instance["devices"]) == (str(CHECKPOINTS / "qwen3_moe"), [f"solo/{DEVICE}"])
    assert daemon.url.endswith(f":{instance['ports'][0]}") and instance["claim_bytes"]
    assert worker["memory_bytes"] == psutil.virtual_memory().total and worker["cpu"] and "Linux" in worker["os"]
    assert len(snapshot["gpus"]) == (DEVICE != "cpu")


def test_sharegpt_runs_and_a_malformed_file_is_an_error(daemon):
    turns = [{"from": "human", "value": "Hello there"}, {"from": "gpt", "value": "Hi!"}]
    (daemon.folder / "datasets" / "talks.jsonl").write_text(json.dumps({"conversations": turns}))
    record = run(daemon, "talks", dataset="sharegpt", dataset_path="talks.jsonl", output_tokens=None)
    daemon.call("DELETE", f"{PATH}/talks")
    assert {(r["input_tokens"], r["output_tokens"]) for r in record["raw_metrics"]["requests"]} == {(11, 3)}
    broken = daemon.record("benchmarks", "broken")
    assert broken["state"] == "error" and "broken.json: it is neither JSON" in broken["state_message"]
    assert {broken[name] for name in (*RESULTS, "raw_metrics")} == {None}


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"name": "first"}, 409, "already exists"),
        ({"model": "nope"}, 400, "no model named 'nope'"),
        ({"request_rate": 0}, 400, "request_rate"),
        ({"total_requests": 0}, 400, "total_requests"),
        ({"input_tokens": 123}, 400, "the context of tiny is 128"),
        ({"profile": "fast"}, 400, "choose among custom, latency"),
        ({"instance": "nope"}, 400, "instance: tiny has no instance"),
        ({"worker": "nope"}, 400, "worker: tiny has no instance"),
        ({"cluster": "nope"}, 400, "is in cluster default"),
        ({"dataset": "sharegpt"}, 400, "needs dataset_path"),
        ({"dataset_path": "missing.json"}, 400, "there is no file 'missing.json'"),
        ({"dataset_path": "."}, 400, "there is no file"),
        ({"dataset_path": "x" * 999}, 400, "there is no file"),
        ({"dataset_path": "../admin.token"}, 400, "outside the datasets folder"),
        ({"dataset_path": str(CHECKPOINTS / "qwen3_moe" / "config.json")}, 400, "outside the datasets folder"),
        ({"dataset_path": "link.json"}, 400, "outside the datasets folder"),
        ({"state": "completed"}, 400, "state"),
        ({"progress": 1}, 400, "progress"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_input_is_refused_with_its_cause(daemon, fields, status, cause):
    reply = daemon.post(PATH, {"name": "bad"} | SMALL | fields)
    assert reply.status_code == status and cause in reply.json()["error"]["message"]
    assert daemon.get(f"{PATH}/bad").status_code == 404


def test_lists_filter_search_page_and_sort_with_missing_values_last(daemon):
    def names(query):
        return [item["name"] for item in daemon.call("GET", f"{PATH}?{query}")["items"]]

    rising = sorted(["first", "again"], key=lambda name: daemon.record("benchmarks", name)["request_latency_mean"])
    assert names("sort_by=request_latency_mean") == [*rising, "broken"]
    assert names("sort_by=-request_latency_mean") == [*rising[::-1], "broken"]
    assert names("sort_by=-state,name") == ["broken", "again", "first"]
    assert names("sort_by=-created_at&per_page=2&page=2") == ["first"]
    assert names("dataset=sharegpt") == names("state=error&model=tiny") == names("search=ROK") == ["broken"]
    assert names("search=%25") == names("search=_") == []
    assert all(len(names(f"sort_by={name}")) == 3 for name in RESULTS)
    page = daemon.call("GET", f"{PATH}?state=completed&per_page=1")
    assert page["pagination"]["total"] == 2 and "raw_metrics" not in page["items"][0]
    for field in ("speed", "snapshot", "raw_metrics"):
        assert f"cannot sort by '{field}'" in daemon.get(f"{PATH}?sort_by={field}").json()["error"]["message"]


def test_only_the_name_and_the_description_change(daemon):
    assert daemon.call("PATCH", f"{PATH}/again", {"name": "other", "description": "[1]"})["description"] == "[1]"
    assert daemon.request("PATCH", f"{PATH}/other", {"name": "first"}).status_code == 409
    for fields in ({"seed": 1}, {"state": "running"}, {"request_total": 9}):
        assert daemon.request("PATCH", f"{PATH}/other", fields).status_code == 400
    assert daemon.call("PATCH", f"{PATH}/other", {"name": "again"})["request_total"] == 5
    assert daemon.post(f"{PATH}/again/stop").status_code == 409


def test_one_runs_at_a_time_and_no_generator_outlives_its_benchmark(daemon):
    for name in ("stopped", "skipped", "killed", "deleted"):
        daemon.call("POST", PATH, {"name": name} | ENDLESS)
    generator = generator_of(daemon, "stopped")
    assert generator.ppid() == daemon.process.pid and generator.cmdline()[1:] == ["-m", "gpud.bench.generator"]
    assert daemon.wait_state("benchmarks", "deleted", "queued")["snapshot"] is None
    assert daemon.call("POST", f"{PATH}/skipped/stop")["state"] == "stopped"
    assert daemon.cli("bench", "stop", "stopped").stdout == "Stopped stopped.\n"

    second = generator_of(daemon, "killed")
    assert not generator.is_running()
    second.kill()
    assert "killed by signal 9" in daemon.wait_state("benchmarks", "killed", "error")["state_message"]

    third = generator_of(daemon, "deleted")
    daemon.call("DELETE", f"{PATH}/deleted")
    wait_for(lambda: not third.is_running())
    for name, state in (("stopped", "stopped"), ("skipped", "stopped"), ("killed", "error")):
        record = daemon.record("benchmarks", name)
        assert (record["state"], record["pid"], record["request_total"]) == (state, None, None)
        daemon.call("DELETE", f"{PATH}/{name}")


def test_the_commands(daemon, tmp_path):
    ran = daemon.cli("bench", "run", "--name", "third", "--profile", "latency", "--total-requests", 1)
    assert ran.returncode == 0 and "time to first token (ms)" in ran.stdout, ran.stderr
    compared = daemon.cli("bench", "compare", "first", "third").stdout
    assert "Their loads differ" in compared and "1 (-80.0%)" in compared
    daemon.call("DELETE", f"{PATH}/third")

    assert "[b]é" in daemon.cli("bench", "show", "first").stdout
    listed = daemon.cli("bench", "list", "--sort-by", "name").stdout
    assert [line.split()[0] for line in listed.splitlines()] == ["NAME", "again", "broken", "first"]
    assert json.loads(daemon.cli("bench", "export", "first").stdout) == [daemon.record("benchmarks", "first")]
    assert daemon.cli("bench", "export", "-o", tmp_path / "all.csv").returncode == 0
    first, broken, _ = csv.DictReader(io.StringIO((tmp_path / "all.csv").read_bytes().decode("utf-8-sig"), newline=""))
    assert (first["description"], first["request_total"], broken["request_total"]) == ("'" + FORMULA, "5", "")
