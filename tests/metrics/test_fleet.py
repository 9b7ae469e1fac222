"""The fleet's metrics, over the real controller's state with simulated workers."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gpud.control.decide.rows import ClusterRow
from gpud.control.metrics import FleetMetrics, label_names
from tests.support.cluster import samples
from tests.support.properties import STEADY
from tests.support.simulation import Pool

AWKWARD_LABELS = {
    "a.b": 'say "hi"',
    "a-b": "two\nlines",
    "a_b": "back\\slash\\n",
    "a_b_2": "",
    "worker_name": "impostor",
    "__name__": "up",
    "gpuType": "}, {#",
    "区域": "北\r\t\0",
}


@pytest.fixture
def fleet(tmp_path):
    pool = Pool(tmp_path)
    pool.metrics = FleetMetrics(pool.state)
    return pool


def read(fleet, name, *keys):
    """Values, by the values of those labels."""
    fleet.metrics.refresh()
    found = [sample for sample in samples(fleet.metrics.text().decode()) if sample.name == f"gpud_{name}"]
    return {" ".join(sample.labels.get(key, "-") for key in keys): sample.value for sample in found}


def test_the_series_follow_a_loss_and_end_with_their_instance(fleet):
    machine = fleet.join(20)
    fleet.deploy("m", 8)
    fleet.run(10)
    assert read(fleet, "model_instance_status", "worker_name", "state") == {"w1 running": 1}
    assert read(fleet, "worker_experts", "state") == {"loaded": 8, "loading": 0, "failed": 0}
    assert read(fleet, "model_experts_without_live_copy") == {"": 0}

    machine.power(False)
    fleet.run(30)
    assert read(fleet, "worker_status", "worker_name", "state") == {"w1 not_ready": 1}
    assert read(fleet, "cluster_status", "state") == {"degraded": 1}
    assert read(fleet, "model_experts_without_live_copy") == {"": 8}
    assert (read(fleet, "model_desired_instances"), read(fleet, "model_running_instances")) == ({"": 1}, {"": 0})
    assert read(fleet, "model_instance_status", "worker_name", "state") == {"- pending": 1}
    assert [group.targets for group in fleet.metrics.direct_targets(None)] == [["w1.invalid:1"]]

    fleet.change("m", replicas=0)
    fleet.run(5)
    assert read(fleet, "model_instance_status") == {} and read(fleet, "model_experts_without_live_copy") == {"": 0}


def test_restarts_are_counted_and_dated(fleet):
    fleet.join(20)
    fleet.deploy("fine", 2)
    fleet.run(10)
    assert read(fleet, "model_instance_last_restart_timestamp_seconds") == {"": 0}
    fleet.machines["w1"].starts_fail = True
    fleet.deploy("sick", 2)
    fleet.run(60)
    sick = fleet.instances()[-1]
    assert sick.restart_count > 1
    assert read(fleet, "model_instance_restarts_total", "model_name") == {"fine": 0, "sick": sick.restart_count}
    dates = read(fleet, "model_instance_last_restart_timestamp_seconds", "model_name")
    assert dates["sick"] == pytest.approx(sick.last_restart_at.timestamp(), abs=1e-3)


def test_a_scrape_takes_the_cache_as_it_is_while_the_controller_is_locked(fleet):
    fleet.metrics.refresh()
    fleet.join(20)
    fleet.now += 7
    with ThreadPoolExecutor() as other, fleet.state.lock:
        text = other.submit(fleet.metrics.text).result(60)
        assert other.submit(fleet.metrics.direct_targets, None).result(60)[0].targets == ["w1.invalid:1"]
    assert b"\ngpud_metrics_cache_age_seconds 7.0\n" in text and b"w1" not in text
    assert read(fleet, "metrics_cache_age_seconds") == {"": 0} and read(fleet, "worker_info", "worker_name") == {
        "w1": 1
    }


def test_awkward_labels_keep_their_values_under_names_of_their_own(fleet):
    fleet.join(20, **AWKWARD_LABELS)
    fleet.join(20, **{"a.b": "alone"})
    fleet.metrics.refresh()
    first, second = (s.labels for s in samples(fleet.metrics.text().decode()) if s.name == "gpud_worker_info")
    names = ["a_b_4", "a_b_3", "a_b", "a_b_2", "worker_name", "__name__", "gpu_type", "__"]
    assert [first[f"label_{name}"] for name in names] == list(AWKWARD_LABELS.values())
    assert first["worker_name"] == "w1" and second["label_a_b_4"] == "alone"


@STEADY
@given(st.sets(st.text("aA_.-2é", min_size=1, max_size=4) | st.text(min_size=1)))
def test_any_keys_get_valid_and_distinct_names(keys):
    names = label_names(keys)
    assert names.keys() == keys and len(set(names.values())) == len(keys)
    assert all(re.fullmatch("label_[a-z0-9_]+", name) for name in names.values())


def test_targets_are_grouped_by_cluster_with_their_metrics_ports(fleet):
    for _ in range(3):
        fleet.join(20)
    with fleet.store.transaction():
        fleet.store.clusters.add(ClusterRow(name="east", provider="rented"))
        row = fleet.store.workers.named("w2")
        introduction = replace(row.info, address="[::1]:8620", metrics_port=9620)
        fleet.store.workers.change(row, cluster="east", info=introduction)
    assert {group.labels["cluster_name"]: group.targets for group in fleet.metrics.direct_targets(None)} == {
        "default": ["w1.invalid:1", "w3.invalid:1"],
        "east": ["[::1]:9620"],
    }
    assert read(fleet, "cluster_info", "cluster_name", "provider") == {"default bare-metal": 1, "east rented": 1}
