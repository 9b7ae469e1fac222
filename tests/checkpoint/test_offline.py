"""Cached models, with a hub that cannot be used. Its library reads its settings once, so each try is a process."""

import socket
import subprocess
import sys

import pytest

from tests.support.daemons import CHECKPOINTS, clean_environment
from tests.support.hub import Hub

COMMIT = "1" * 40
FETCH = """
import sys
from gpud.checkpoint import source
from gpud.errors import BadCheckpoint
for name in sys.argv[1:]:
    try:
        repository = source.parse_repository(name)
        source.download_rest(repository.id, folder := source.download_config(repository), lambda *_: None)
        print(folder.name)
    except BadCheckpoint as error:
        print(error)
"""
FETCH_EXTERNAL = """
import sys
from gpud.checkpoint.external import source
from gpud.checkpoint.source import commit_folder
for name in sys.argv[1:]:
    repository, choice = source.parse_stored(name)
    folder = commit_folder(repository)
    choice = source.download_external(repository.id, folder, choice, {"gguf", "safetensors"}, lambda *_: None)
    print(folder.name, choice)
"""


def run(home, script, *arguments, **settings):
    settings = {"HF_HOME": home, "HF_HUB_CACHE": home, "HF_HUB_OFFLINE": 0, "HF_TOKEN": "", "no_proxy": "*"} | settings
    environment = clean_environment(**{name: str(value) for name, value in settings.items()})
    done = subprocess.run([sys.executable, "-c", script, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """With a whole model, one that lacks a shard, and one that by its list of files lacks its tokenizer."""
    folder = tmp_path_factory.mktemp("hub")
    listed = "from huggingface_hub import *; snapshot_download('org/listed', ignore_patterns='tokenizer.json')"
    with Hub() as hub:
        for name in ("org/whole", "org/cut", "org/listed"):
            hub.publish(name, COMMIT, CHECKPOINTS / "qwen3_moe")
        assert run(folder, FETCH + listed, "org/whole", "org/cut", HF_ENDPOINT=hub.url) == [COMMIT, COMMIT]
    (folder / "models--org--cut" / "snapshots" / COMMIT / "model-00002-of-00003.safetensors").unlink()
    return folder


@pytest.fixture(params=["offline", "closed", pytest.param("silent", marks=pytest.mark.slow), "refusing proxy"])
def no_hub(request):
    with socket.socket() as port, Hub() as proxy:
        port.bind(("127.0.0.1", 0))
        if request.param == "silent":
            port.listen()
        yield {"HF_ENDPOINT": f"https://127.0.0.1:{port.getsockname()[1]}", "HF_HUB_ETAG_TIMEOUT": 1} | {
            "offline": {"HF_HUB_OFFLINE": 1},
            "refusing proxy": {"https_proxy": proxy.url, "no_proxy": "", "NO_PROXY": ""},
        }.get(request.param, {})


def test_a_whole_model_comes_from_the_cache_and_any_other_is_refused(home, no_hub):
    names = ["org/whole", f"org/whole@{COMMIT}", "org/cut", "org/listed", "org/absent"]
    by_branch, by_commit, cut, listed, absent = run(home, FETCH, *names, **no_hub)
    assert by_branch == by_commit == COMMIT
    assert "downloading it failed" in cut and "in the cache: model-00002-of-00003.safetensors is missing" in cut
    assert "in the cache: tokenizer.json is missing" in listed
    assert "downloading it failed" in absent


def test_an_outside_engines_model_comes_from_the_cache(tmp_path, no_hub):
    for name in ("tiny-Q4_0.gguf", "tiny-Q8_0.gguf"):
        (tmp_path / name).write_text(name)
    names, found = ["org/gguf:Q8_0", f"org/whole@{COMMIT}"], [f"{COMMIT} tiny-Q8_0.gguf", f"{COMMIT} "]
    with Hub() as hub:
        hub.publish("org/gguf", COMMIT, tmp_path)
        hub.publish("org/whole", COMMIT, CHECKPOINTS / "qwen3_moe")
        assert run(tmp_path / "hf", FETCH_EXTERNAL, *names, HF_ENDPOINT=hub.url) == found
    assert run(tmp_path / "hf", FETCH_EXTERNAL, *names, **no_hub) == found
