"""How soon a coordinator hears of a change, and is whole again after its restart."""

import random
import statistics
import tempfile
import time
from datetime import datetime

from tests.support.cluster import MODEL
from tests.support.coordinator import MotorServer
from tests.support.daemons import Daemons, wait_for

ROUNDS = 15


def report(title, seconds):
    times = [1000 * value for value in seconds]
    print(f"{title}: {statistics.median(times):.1f} ms ({min(times):.1f} to {max(times):.1f}), {len(times)} times")


def main():
    with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons, MotorServer() as motor:
        daemon = daemons.start("solo", "--coordinator", motor.url)
        daemon.deploy(MODEL, replicas=2, speculation="off")

        def whole():
            running = {instance["id"] for instance in daemon.items("instances") if instance["state"] == "running"}
            return len(running) == 2 and motor.active.keys() == running

        def heard_at(kind, number):
            return wait_for(lambda: next((at for event, ids, at in motor.heard if event == kind and number in ids), 0))

        deletions = []
        for _ in range(ROUNDS):
            wait_for(whole)
            instance, began = daemon.items("instances")[0], time.time()
            daemon.call("DELETE", f"/api/v1/instances/{instance['name']}")
            deletions.append(heard_at("del", instance["id"]) - began)
        report("from a DELETE request to the coordinator's del", deletions)
        events = [e for e in daemon.call("GET", "/api/v1/events")["items"] if e["state"] == "running"]
        delays = [heard_at("add", e["subject"]) - datetime.fromisoformat(e["created_at"]).timestamp() for e in events]
        report("from an instance's `running` event to its add", delays)

        for title, survivors in (("a restart", 0), ("a restart that no probe can see", 1)):
            repairs = []
            for _ in range(ROUNDS // 2):
                wait_for(whole)
                time.sleep(random.uniform(0, 3))
                motor.active, began = dict(list(motor.active.items())[:survivors]), time.monotonic()
                wait_for(lambda: len(motor.active) == 2)
                repairs.append(time.monotonic() - began)
            report(f"whole again after {title}", repairs)


if __name__ == "__main__":
    main()
