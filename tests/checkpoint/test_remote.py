"""What is known of a model on the hub before any of its weights is fetched."""

import json

import pytest

from tests.checkpoint.test_source import FIRST, environment, hub  # noqa: F401
from tests.support.checkpoints import altered
from tests.support.daemons import CHECKPOINTS, gpud
from tests.support.gguf_files import Converted

pytestmark = pytest.mark.slow


def no_weights_came(hub):  # noqa: F811
    return all(name.endswith(".json") for name in hub.downloads)


def test_inspect_and_a_dry_run_read_only_headers(daemons, hub, environment, tmp_path):  # noqa: F811
    folder, daemon = CHECKPOINTS / "qwen3_moe", daemons.start(env=environment)
    hub.publish("org/tiny", FIRST, folder)
    remote, local = (gpud("inspect", source, "--json", **environment).stdout for source in ("org/tiny", str(folder)))
    assert json.loads(remote) == json.loads(local)
    headers = {path.name: 8 + int.from_bytes(path.read_bytes()[:8], "little") for path in folder.glob("*.safetensors")}
    assert hub.peeked == headers

    def split(source):
        return daemon.call("POST", "/api/v1/models", {"source": str(source), "dry_run": True})["devices"]

    assert split("org/tiny") == split(folder) != []
    hub.publish("org/wrong", FIRST, altered(tmp_path / "wrong", intermediate_size=113))
    result = daemon.cli("deploy", "org/wrong")
    assert result.returncode == 1 and "config.json implies" in result.stderr
    assert no_weights_came(hub)


def test_gguf_builds_are_listed_with_whether_they_fit(daemons, hub, environment, tmp_path):  # noqa: F811
    (builds := tmp_path / "builds").mkdir()
    model = Converted(CHECKPOINTS / "mixtral")
    model.write(builds / "tiny-BF16.gguf", tensors_per_part=12)
    (builds / "tiny-Q4_0.gguf").write_bytes(b"<html>")
    hub.publish("org/gguf", FIRST, builds)
    inspected = gpud("inspect", "org/gguf", "--json", **environment)
    assert "Fetching" not in inspected.stderr
    listed = json.loads(inspected.stdout)["builds"]
    assert [build["bytes"] for build in listed] == [6, sum(path.stat().st_size for path in builds.glob("*BF16*"))]

    daemon = daemons.start(env=environment)
    broken, sound = daemon.call("POST", "/api/v1/models", {"source": "org/gguf", "dry_run": True})["builds"]
    assert sound["fits"] and not broken["fits"] and "not a GGUF file" in broken["reason"]
    table = daemon.cli("deploy", "org/gguf", "--dry-run", "--kv-cache-bytes", "100TB").stdout
    assert table.count("no: ") == 2
    assert daemon.call("POST", "/api/v1/models", {"source": "org/gguf:BF16", "dry_run": True})["devices"]
    assert no_weights_came(hub)


def test_a_model_that_does_not_fit_says_so_and_downloads_once_there_is_room(daemons, hub, environment):  # noqa: F811
    hub.publish("org/tiny", FIRST, CHECKPOINTS / "mixtral")
    daemon = daemons.start(env=environment, devices="cpu=100000")
    needs = daemon.post("/api/v1/models", {"source": "org/tiny", "dry_run": True}).json()["error"]["message"]
    daemon.call("POST", "/api/v1/models", {"source": "org/tiny"})
    assert daemon.wait_state("models", "tiny", "error")["state_message"] == needs
    daemons.start("small", "--join", daemon.url, devices="cpu=100000")
    daemon.wait_state("models", "tiny", "pending")
    assert no_weights_came(hub)
    daemons.start("large", "--join", daemon.url)
    daemon.wait_state("models", "tiny", "ready")
