"""Files, paths and values as people really write them."""

import hashlib
import json
import shutil
import unicodedata
from pathlib import Path

import pytest

from gpud.checkpoint.external.checkpoint import read_external
from gpud.checkpoint.external.source import parse_external_source
from gpud.checkpoint.manifest import read_manifest
from gpud.checkpoint.source import Repository, cached_folder, default_name, parse_source
from gpud.config import load_settings
from gpud.errors import BadCheckpoint, Invalid
from gpud.sizes import parse_size
from gpud.tokens import given_token, new_token
from tests.support.checkpoints import altered
from tests.support.daemons import CHECKPOINTS, expected, gpud

SAVED = {
    "as it is": lambda text: text.encode(),
    "by Notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "by PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "with no last line end": lambda text: text.rstrip().encode(),
    "with blank lines around": lambda text: f"\n{text}\n \n".encode(),
}
saved = pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)


@saved
def test_a_config(tmp_path, save):
    (file := tmp_path / "my gpud.toml").write_bytes(save('# Größe\nname = "zoë"\n[labels]\nroom = "büro 1"\n'))
    settings = load_settings(str(file), {}, {})
    assert (settings.name, settings.labels) == ("zoë", {"room": "büro 1"})


@saved
def test_a_token_file(tmp_path, monkeypatch, save):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "join token").write_bytes(save((token := new_token()) + "\n"))
    assert given_token("~/join token") == token


@saved
def test_a_checkpoints_json(tmp_path, save):
    original = CHECKPOINTS / "qwen3_moe"
    files = {path.name: save(path.read_text()) for path in original.glob("*.json")}
    found, wanted = read_manifest(altered(tmp_path / "model", "qwen3_moe", files)), read_manifest(original)
    assert (found.spec, found.layout) == (wanted.spec, wanted.layout)
    assert {name: text.strip() for name, text in found.texts.items()} == {n: t.strip() for n, t in wanted.texts.items()}


def test_a_config_with_infinity_as_transformers_writes_it(tmp_path):
    folder, original = altered(tmp_path / "model", time_step_limit=[0.0, float("inf")]), CHECKPOINTS / "mixtral"
    assert read_manifest(folder).spec == read_manifest(original).spec
    assert read_external(folder, "", ["safetensors"])[0] == read_external(original, "", ["safetensors"])[0]


def test_a_legacy_encoding_is_named_and_not_guessed(tmp_path):
    (file := tmp_path / "gpud.toml").write_bytes('name = "zoë"'.encode("cp1252"))
    with pytest.raises(Invalid, match=r"gpud\.toml: it is not UTF-8"):
        load_settings(str(file), {}, {})


def test_a_misplaced_token_is_not_repeated(monkeypatch):
    token = new_token()
    monkeypatch.setenv("GPUD_TOKEN", f"{token}\n{token}")
    for file, cause in ((token, "in place of a file's name"), (None, "GPUD_TOKEN does not hold a token")):
        with pytest.raises(Invalid, match=cause) as caught:
            given_token(file)
        assert token not in str(caught.value)


def test_sizes():
    sizes = {"4G": 2**32, "4 GiB": 2**32, "4gb": 4 * 10**9, "4\xa0GB": 4 * 10**9, ".5g": 2**29}
    assert {text: parse_size(text) for text in sizes} == sizes


@pytest.mark.parametrize(
    ("size", "cause"), [("1,5GB", "decimals or thousands"), ("1.5", "add a unit"), ("16", "add a unit, as in 16GiB")]
)
def test_an_ambiguous_size_is_named(size, cause):
    with pytest.raises(Invalid, match=f"devices: .*{cause}"):
        load_settings(None, {}, {"devices": [f"cpu={size}"]})


def test_variables_from_a_file_with_windows_line_ends():
    variables = {"GPUD_LISTEN": "[::1]:80\r", "GPUD_DEVICES": "cpu=4G,\r", "GPUD_LABELS": "a = b ,\r"}
    settings = load_settings(None, variables | {"GPUD_REQUIRE_TOKEN": "True\r", "GPUD_DATA_DIR": "/data/\r"}, {})
    assert (settings.address, settings.budgets, settings.labels) == (("::1", 80), {"cpu": 2**32}, {"a": "b"})
    assert (settings.require_token, settings.folder) == (True, Path("/data"))


@pytest.mark.parametrize(
    ("text", "revision"),
    [
        ("https://huggingface.co/org/m", None),
        (" https://www.huggingface.co/org/m/?library=transformers#usage\n", None),
        ("'org/m'", None),
        ("hf://org/m", None),
        ("https://huggingface.co/org/m.git", None),
        ("https://huggingface.co/org/m/discussions/3", None),
        ("https://huggingface.co/org/m/tree/main/", "main"),
        ("https://huggingface.co/org/m/tree/refs%2Fpr%2F1", "refs/pr/1"),
        ("https://huggingface.co/org/m/blob/v2/config.json", "v2"),
        ("https://huggingface.co/org/m/commit/abc123", "abc123"),
    ],
)
def test_a_pasted_url(text, revision):
    assert parse_external_source(text) == (("org/m", revision), "")


@pytest.mark.parametrize(
    "text", ["https://example.com/org/m", "https://huggingface.co/datasets/d", "https://hf.co/org/m/tree/main/folder"]
)
def test_another_url_is_named_as_such(text):
    with pytest.raises(BadCheckpoint, match="not that of a model on the Hugging Face hub"):
        parse_external_source(text)


def test_an_id_that_the_hub_would_refuse():
    assert isinstance(parse_source("org/m@../../x"), Path)
    with pytest.raises(BadCheckpoint, match="neither a folder nor a Hugging Face id"):
        cached_folder(Repository("org/a--b", None))


def test_accents_from_a_mac_stay_in_a_name():
    assert default_name(Path(unicodedata.normalize("NFD", "/mon modèle"))) == "mon-modèle"


def hub_cache(entry, checkpoint):
    """As huggingface_hub lays it out. Returns the snapshot's folder."""
    for folder in (snapshot := entry / "snapshots" / ("a" * 40), entry / "blobs", entry / "refs"):
        folder.mkdir(parents=True)
    (entry / "refs" / "main").write_text(snapshot.name)
    for file in (CHECKPOINTS / checkpoint).iterdir():
        shutil.copyfile(file, entry / "blobs" / (digest := hashlib.sha256(file.read_bytes()).hexdigest()))
        (snapshot / file.name).symlink_to(f"../../blobs/{digest}")
    return snapshot


def test_a_daemon_on_ipv6_in_a_home_with_spaces_and_accents(daemons, tmp_path):
    home = tmp_path / "Zoë's home"
    entry = home / "hub" / "models--org--tiny"
    snapshot, case = hub_cache(entry, "qwen3_moe"), expected("qwen3_moe")["greedy"]
    env = {"HOME": str(home), "HF_HOME": str(home), "HF_HUB_OFFLINE": "1"}
    daemon = daemons.new("solo", "--data-dir", "~/données gpud/", listen="[::1]:0", require_token=True, env=env)
    daemon.folder = home / "données gpud"
    daemon.folder.mkdir()
    daemon.start()
    daemon.token = (daemon.folder / "admin.token").read_text().strip()

    def run(*arguments):
        done = gpud(*arguments, "--token-file", "~/données gpud/admin.token", GPUD_URL=f"{daemon.url}/", **env)
        assert done.returncode == 0, done.stderr

    run("deploy", f"~/{snapshot.relative_to(home)}/", "--name", "modèle", "--kv-cache-bytes", "1 mb")
    daemon.check_greedy("modèle", case)
    daemon.deploy("https://huggingface.co/org/tiny/tree/main")
    daemon.check_greedy("tiny", case)
    assert "a folder in snapshots/" in daemon.post("/api/v1/models", {"source": str(entry)}).text

    parts = [{"type": "text", "text": "Hello"}]
    nulls = dict.fromkeys(("stop", "tools", "n", "stream", "logit_bias", "user", "a_parameter_of_next_year"))
    asked = {"model": "tiny", "max_tokens": 3, "temperature": 0}
    plain, other = (
        daemon.call("POST", "/v1/chat/completions", asked | fields)["choices"]
        for fields in (
            {"messages": [{"role": "user", "content": "Hello"}]},
            {"messages": [{"role": "user", "content": parts, "name": None}]} | nulls,
        )
    )
    assert plain == other
    change = {"replicas": None, "env": None, "kv_cache_bytes": None}  # only the last can be reset
    model = daemon.call("PATCH", "/api/v1/models/modèle/", change)
    assert (model["replicas"], model["kv_cache_bytes"]) == (1, None)
    body = json.dumps({"name": "café"}, ensure_ascii=False)
    assert daemon.post("/api/v1/clusters", data=body.encode("utf-8-sig")).json()["name"] == "café"
    for encoding in ("utf-16", "cp1252"):
        assert "UTF-8" in daemon.post("/api/v1/clusters", data=body.encode(encoding)).text
