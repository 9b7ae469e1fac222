"""The examples in docs/client.md run as they are written."""

import re
from pathlib import Path

import pytest

CLIENT, ADAPTER = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/client.md").read_text(), re.S)


@pytest.fixture
def run(guarded, monkeypatch):
    def run(example):
        exec(example, names := {})
        return names

    guarded.deploy("granitemoe", name="granite", backend="experts")
    monkeypatch.setenv("GPUD_URL", guarded.url)
    monkeypatch.setenv("GPUD_TOKEN", guarded.token)
    yield run
    guarded.call("DELETE", "/api/v1/models/granite")


def test_the_clients_example_gives_what_the_forward_route_does(run, guarded):
    names = run(CLIENT)
    arrays = {key: names[key].tolist() for key in ("hidden_states", "output")}
    guarded.check_forward("granite", names | arrays | {"layer": 0})


@pytest.mark.slow
def test_the_adapters_example_generates(run, capsys):
    run(ADAPTER)
    assert re.search(r"The capital of France is.+\n", capsys.readouterr().out, re.S)
