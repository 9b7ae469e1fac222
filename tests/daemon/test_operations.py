"""What an operator relies on: events, the coordinator, systemd, reloading, backups and a full disk."""

import contextlib
import json
import resource
import signal
import socket
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpud.api.admin.events import WATCHERS
from tests.support.cluster import GREEDY, MODEL
from tests.support.coordinator import MotorServer
from tests.support.daemons import clean_environment, gpud, wait_for


def events(daemon, query=""):
    return daemon.call("GET", f"/api/v1/events?{query}")


def admin(daemon):
    daemon.token = (daemon.folder / "admin.token").read_text().strip()
    return daemon


def test_events_are_ordered_durable_and_can_be_awaited(daemons):
    daemon = daemons.start()
    daemon.deploy(MODEL)
    wait_for(lambda: events(daemon, "last=1")["items"][0]["state"] == "ready")
    before = events(daemon)
    story = [(e["type"], e["state"]) for e in before["items"] if e["name"].startswith(MODEL)]
    assert story[0] == ("model.created", None)
    assert story[-2:] == [("instance.state", "running"), ("model.state", "ready")]
    assert [e["id"] for e in before["items"]] == list(range(1, before["last_id"] + 1))
    assert events(daemon, "after=2&limit=3")["items"] == before["items"][2:5]

    assert daemon.post("/api/v1/clusters", {"name": "default"}).status_code == 409
    assert events(daemon, f"after={before['last_id']}&wait=0.1") == {"items": [], "last_id": before["last_id"]}
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(events, daemon, f"after={before['last_id']}&wait=200")
        daemon.call("PATCH", f"/api/v1/models/{MODEL}", {"replicas": 0})
        assert waiting.result()["items"][0]["message"] == "replicas = 0"
    daemon.kill()
    assert events(daemon.start())["items"][: before["last_id"]] == before["items"]


def test_a_pruned_reader_is_told_and_idle_ones_hold_up_nothing(daemons):
    daemon = daemons.start("solo", "--no-worker", max_events=10)
    host, port = daemon.settings["listen"].split(":")

    def crowded():
        """More readers each time, as the request that looks may itself take a place from one of them."""
        for _ in range(WATCHERS // 2 + 3):
            line = stack.enter_context(socket.create_connection((host, int(port))))
            line.sendall(f"GET /api/v1/events?after={position}&wait=600 HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
        return daemon.get("/api/v1/events?wait=1").status_code == 429

    with contextlib.ExitStack() as stack:
        position = wait_for(lambda: (last := events(daemon)["last_id"]) == 2 and last)
        assert not crowded()
        wait_for(crowded)
        for n in range(20):
            daemon.call("POST", "/api/v1/keys", {"name": f"k{n}"})
    kept = events(daemon)["items"]
    assert [event["name"] for event in kept] == [f"k{n}" for n in range(10, 20)]
    assert events(daemon, f"after={kept[0]['id'] - 1}")["items"] == kept
    for position, cause in ((kept[0]["id"] - 2, "pruned"), (0, "pruned"), (10**6, "unknown")):
        reply = daemon.get(f"/api/v1/events?after={position}")
        assert (reply.status_code, cause in reply.text) == (410, True)


def test_status_follows_the_events(daemons):
    daemon = daemons.start("solo", "--no-worker")
    command = [sys.executable, "-m", "gpud", "status", "--watch", "--url", daemon.url]
    with subprocess.Popen(command, env=clean_environment(), stdout=subprocess.PIPE, text=True) as watch:
        try:
            next(line for line in watch.stdout if "No model" in line)
            daemon.kill()
            daemon.start().call("POST", "/api/v1/clusters", {"name": "late"})
            assert next(line for line in watch.stdout if "late" in line).endswith("Z cluster late created\n")
        finally:
            watch.kill()


def test_the_coordinator_hears_of_each_change_and_a_hung_one_delays_nothing(daemons):
    with MotorServer() as motor:
        daemon = daemons.start("solo", "--coordinator", motor.url)
        wait_for(lambda: motor.heard)
        assert motor.heard[0][:2] == ("set", [])
        daemon.deploy(MODEL)
        wait_for(lambda: motor.ports() == {1: daemon.url.rpartition(":")[2]})
        motor.restart()
        wait_for(motor.ports)
        assert motor.changes() == [("add", [1])]

        motor.hung = True
        for number in (2, 3):
            daemon.call("DELETE", f"/api/v1/instances/{MODEL}-{number - 2}")
            daemon.wait_state("instances", f"{MODEL}-{number - 1}", "running")
            daemon.check_greedy(MODEL, GREEDY)
        wait_for(lambda: f'gpud_coordinator_up{{coordinator="{motor.url}"}} 0' in daemon.get("/metrics").text)
        assert daemon.log.count("does not answer (") == 1
        motor.hung = False
        wait_for(lambda: motor.active.keys() == {3})
        daemon.stop()
        assert motor.changes()[-1] == ("del", [3])
        daemon.start()
        wait_for(lambda: motor.active.keys() == {3})
        daemon.call("DELETE", f"/api/v1/models/{MODEL}")
        wait_for(lambda: not motor.active)


def test_a_trusted_coordinator_may_ask_for_its_model_and_nothing_else(daemons, tmp_path):
    (tmp_path / "key").write_text("sesame\n")
    with MotorServer(3, "sesame") as motor:
        table = f'[[coordinators]]\nurl = "{motor.url}"\ngeneration = 3\nkey_file = "key"\nmodel = "{MODEL}"\n'
        (config := tmp_path / "gpud.toml").write_text(table + 'allow_from = ["127.0.0.0/8"]')
        credentials = {"CREDENTIALS_DIRECTORY": str(tmp_path)}
        controller = admin(daemons.start("main", "--no-worker", "--config", config, require_token=1, env=credentials))
        worker = daemons.start("w", "--join", controller.url, "--token-file", controller.folder / "join.token")
        controller.deploy(MODEL), controller.deploy("olmoe")
        wait_for(lambda: motor.ports() == {1: worker.url.rpartition(":")[2]})
        worker.check_greedy(MODEL, GREEDY)
        assert worker.get("/metrics").ok
        ask = {"model": MODEL, "prompt": "a", "max_tokens": 1}
        assert worker.post("/v1/completions", ask | {"model": "olmoe"}).status_code == 403
        for header in ("Origin", "X-Forwarded-For"):
            assert worker.post("/v1/completions", ask, headers={header: "x"}).status_code == 401
        controller.token = None
        assert controller.get("/api/v1/models").status_code == 401

        config.write_text(table)
        controller.process.send_signal(signal.SIGHUP)
        wait_for(lambda: worker.post("/v1/completions", ask).status_code == 401)
        assert "sesame" not in controller.log


def test_systemd_hears_ready_watchdog_reload_and_stop(daemons, tmp_path):
    (config := tmp_path / "gpud.toml").write_text("")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd, MotorServer() as motor:
        systemd.bind("")
        systemd.settimeout(120)

        def hear(word):
            while word not in (message := systemd.recv(4096).decode()):
                assert message == "WATCHDOG=1"
            return message

        def reload(text):
            config.write_text(text)
            daemon.process.send_signal(signal.SIGHUP)
            assert "MONOTONIC_USEC=" in hear("RELOADING=1")
            return hear("READY=1")

        variables = {"NOTIFY_SOCKET": "@" + systemd.getsockname()[1:].decode(), "WATCHDOG_USEC": "400000"}
        daemon = daemons.new("solo", "--config", config, env=variables).launch()
        status = hear("READY=1")
        assert daemon.wait_ready().url in status
        hear("WATCHDOG=1"), hear("WATCHDOG=1")

        good = f'coordinator = "{motor.url}"\nlog_format = "json"\ngrace_seconds = 3\nmax_batch = 2\n'
        assert "nothing was reloaded" in reload(good + "heartbeat_seconds = -1")
        assert "nothing was reloaded" in reload(
            good + '[[coordinators]]\nurl="a.invalid"\ngeneration=3\nkey_file="/no"'
        )
        assert not motor.probes
        assert reload(good).endswith(
            "reloaded log_format, grace_seconds, coordinator; a restart is needed for max_batch"
        )
        wait_for(lambda: motor.heard)
        daemon.process.terminate()
        hear("STOPPING=1")
        assert daemon.process.wait(30) == 0
        assert json.loads(daemon.log.splitlines()[-1]).items() >= {"level": "info", "message": "stopped"}.items()


def test_a_worker_counts_as_started_unless_it_is_refused(daemons, tmp_path):
    controller = daemons.start("controller", "--no-worker", require_token=True)
    (wrong := tmp_path / "wrong.token").write_text("wrong")
    right = controller.folder / "join.token"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "n"))
        systemd.settimeout(120)

        def join(name, token, patience):
            script = f"import gpud.cli, gpud.daemon.service as s; s.ADMISSION_SECONDS = {patience}; gpud.cli.main()"
            options = {"launcher": (sys.executable, "-c", script), "env": {"NOTIFY_SOCKET": str(tmp_path / "n")}}
            worker = daemons.new(name, "--join", controller.url, "--token-file", token, **options).launch()
            while (word := systemd.recv(4096).decode().partition("=")[0]) == "WATCHDOG":
                pass
            return worker, word

        refused, word = join("refused", wrong, 1000)
        assert (word, refused.process.wait(30), refused.log.count("is not valid")) == ("STOPPING", 1, 1)
        admitted, word = join("admitted", right, 1000)
        assert word == "READY"
        assert f"its controller is at {controller.url}" in gpud("status", GPUD_URL=admitted.wait_ready().url).stderr
        controller.kill()
        assert join("alone", right, 0.2)[1] == "READY"


def test_the_watchdog_starves_while_a_thread_is_stuck(daemons, tmp_path):
    hang = "import gpud.loop, gpud.control.models.downloads as c, gpud.cli, time; gpud.loop.STALL_SECONDS = 1; "
    hang += "c.Downloads._start_downloads = lambda _: time.sleep(1e4); gpud.cli.main()"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "n"))
        variables = {"NOTIFY_SOCKET": str(tmp_path / "n"), "WATCHDOG_USEC": "2000000"}
        daemon = daemons.start("solo", "--no-worker", launcher=(sys.executable, "-c", hang), env=variables)
        wait_for(lambda: "have stalled: downloader" in daemon.log)
        assert daemon.get("/healthz").status_code == 503
        systemd.settimeout(1.5)
        with pytest.raises(TimeoutError):
            for _ in range(100):
                systemd.recv(4096)


def test_the_journal_gets_priorities_and_no_times(tmp_path):
    with (tmp_path / "journal").open("w+") as journal:
        stream = (tmp_path / "journal").stat()
        variables = clean_environment(JOURNAL_STREAM=f"{stream.st_dev}:{stream.st_ino}")
        subprocess.run(
            [sys.executable, "-m", "gpud", "serve", "--data-dir", "/dev/null/x"], env=variables, stderr=journal
        )
    assert (tmp_path / "journal").read_text().startswith("<3>cannot use the data folder")


def test_a_backup_taken_while_serving_restores_into_an_empty_folder(daemons, tmp_path):
    daemon = daemons.start()
    daemon.deploy(MODEL)
    key = daemon.call("POST", "/api/v1/keys", {"name": "app"})["key"]
    assert (daemon.folder / "admin.token").read_bytes() not in daemon.get("/api/v1/backup").content
    with ThreadPoolExecutor() as pool:
        writes = pool.submit(lambda: [daemon.call("POST", "/api/v1/clusters", {"name": f"c{n}"}) for n in range(40)])
        saved = gpud("backup", file := tmp_path / "a b.tar", GPUD_URL=daemon.url, GPUD_DATA_DIR=str(daemon.folder))
        writes.result()
    assert (saved.returncode, file.stat().st_mode & 0o777) == (0, 0o600), saved.stderr
    assert "exists" in admin(daemon).cli("backup", file).stderr
    daemon.call("DELETE", f"/api/v1/instances/{MODEL}-0")
    used = daemon.wait_state("instances", f"{MODEL}-1", "running")["id"]
    position = events(daemon, "last=1")["last_id"]
    daemon.kill()

    assert "Valid API keys: app." in gpud("restore", file, "--data-dir", tmp_path / "restored").stdout
    restored = daemons.start("restored", "--name", "solo", require_token=1)
    restored.token = daemon.token
    restored.wait_state("models", MODEL, "ready")
    created = [e["name"] for e in events(restored)["items"] if e["type"] == "cluster.created"]
    assert created == [cluster["name"] for cluster in restored.items("clusters")]
    assert restored.get(f"/api/v1/events?after={position}").status_code == 410
    restored.call("DELETE", f"/api/v1/instances/{MODEL}-0")
    assert restored.wait_state("instances", f"{MODEL}-1", "running")["id"] > used
    restored.token = key
    restored.check_greedy(MODEL, GREEDY)


def test_on_a_full_disk_writes_are_refused_and_serving_goes_on(daemons):
    """A limit on the size of files stands in for the disk."""
    with MotorServer() as motor:
        daemon = admin(daemons.start("solo", "--coordinator", motor.url))
        daemon.deploy(MODEL)
        limit = (daemon.folder / "gpud.db-wal").stat().st_size + 100_000
        resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        replies = [daemon.post("/api/v1/clusters", {"name": f"c{n}"}) for n in range(30)]
        assert (replies[0].status_code, replies[-1].status_code) == (201, 503)
        assert "the database cannot be written" in replies[-1].text
        daemon.check_greedy(MODEL, GREEDY)
        assert daemon.get("/healthz").ok and daemon.get("/api/v1/backup").ok
        motor.restart()
        wait_for(motor.ports)
        resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        replies.append(daemon.post("/api/v1/clusters", {"name": "after"}))
        daemon.kill()
    acknowledged = ["default", *(reply.json()["name"] for reply in replies if reply.ok)]
    assert [cluster["name"] for cluster in daemon.start().items("clusters")] == acknowledged
    assert acknowledged[-1] == "after"
    with contextlib.closing(sqlite3.connect(daemon.folder / "gpud.db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
