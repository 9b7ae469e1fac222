"""Sources, and downloads from a hub on loopback."""

from pathlib import Path

import pytest

from gpud.checkpoint.source import Repository, default_name, parse_source
from tests.support.checkpoints import altered
from tests.support.daemons import CHECKPOINTS, expected, gpud, wait_for
from tests.support.hub import Hub

FIRST, SECOND = "1" * 40, "2" * 40


def test_sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert parse_source("org/m-1.5") == parse_source("https://huggingface.co/org/m-1.5/") == ("org/m-1.5", None)
    assert parse_source("org/m@v2") == parse_source("hf.co/org/m/tree/v2") == ("org/m", "v2")
    assert parse_source("./org/m") == tmp_path / "org/m"
    (tmp_path / "org/m").mkdir(parents=True)
    assert parse_source("org/m/") == tmp_path / "org/m"
    sources = (Repository("org/m-1.5", "v2"), Path("/data/.my model"), Path("/"))
    assert list(map(default_name, sources)) == ["m-1.5", "my-model", "model"]


@pytest.fixture
def hub():
    with Hub() as made:
        yield made


@pytest.fixture
def environment(hub, tmp_path):
    return {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_CACHE": str(tmp_path / "hf" / "hub"),
        "HF_HUB_OFFLINE": "0",
        "HF_TOKEN": "",
        "no_proxy": "127.0.0.1",
    }


@pytest.mark.slow
def test_a_download_shows_progress_keeps_its_commit_and_happens_once(daemons, hub, environment):
    hub.publish("org/tiny", FIRST, CHECKPOINTS / "qwen3_moe")
    hub.held = "model-00002-of-00003.safetensors"
    daemon = daemons.start(env=environment)
    daemon.call("POST", "/api/v1/models", {"source": "org/tiny"})
    wait_for(lambda: daemon.record("models", "tiny")["progress"] > 0.4, explain=lambda: daemon.log)
    model = daemon.record("models", "tiny")
    assert (model["state"], model["revision"]) == ("loading", FIRST) and model["progress"] < 0.75
    assert model["state_message"].startswith("downloading: ")

    hub.publish("org/tiny", SECOND, CHECKPOINTS / "mixtral")
    daemon.kill()
    hub.release()
    assert daemon.start().wait_state("models", "tiny", "ready")["revision"] == FIRST
    daemon.check_greedy("tiny", expected("qwen3_moe")["greedy"])
    assert hub.downloads["model-00001-of-00003.safetensors"] == 1 and "expected.json" not in hub.downloads

    assert daemon.deploy("org/tiny", name="newer")["revision"] == SECOND
    assert daemon.deploy(f"org/tiny@{FIRST}", name="older")["revision"] == FIRST
    hub.close()
    assert daemon.deploy("org/tiny", name="offline")["revision"] == SECOND
    daemon.check_greedy("offline", expected("mixtral")["greedy"])
    assert "mixtral" in gpud("inspect", "org/tiny", **environment).stdout


@pytest.mark.slow
def test_a_model_that_cannot_be_had_says_why_and_fetches_no_weights(daemons, hub, environment, tmp_path):
    hub.publish("org/bitsandbytes", FIRST, CHECKPOINTS / "bitsandbytes")
    hub.publish("org/pickled", FIRST, altered(tmp_path / "bin", files={"model.safetensors": None, "model.bin": b"x"}))
    hub.publish("org/gguf", FIRST, altered(tmp_path / "gguf", files={"model.safetensors": None, "model.gguf": b"x"}))
    daemon = daemons.start(env=environment)
    causes = {
        "absent": "neither a folder nor a model",
        "bitsandbytes": "'bitsandbytes'",
        "pickled": "pickled .bin",
        "gguf": "GGUF",
    }
    for n, (name, cause) in enumerate((causes | {"bitsandbytes@v9": "no branch, tag or commit named 'v9'"}).items()):
        result = daemon.cli("deploy", f"org/{name}", "--name", n)
        assert result.returncode == 1 and cause in result.stderr and "keeps trying" not in result.stderr
    assert daemon.items("models") == []
    assert all(name.endswith(".json") for name in hub.downloads)
    assert "neither a folder nor a model" in gpud("inspect", "org/absent", **environment).stderr
