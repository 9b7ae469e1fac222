"""One daemon at the default address, for scripts/check-clients."""

import os
import socket
from pathlib import Path

import pytest

from tests.support.daemons import Daemons

os.environ |= {
    "OPENAI_BASE_URL": "http://127.0.0.1:8620/v1",
    "OPENAI_API_KEY": "unused",
    "ANTHROPIC_BASE_URL": "http://127.0.0.1:8620",
    "ANTHROPIC_API_KEY": "unused",
    # No client reports to its maker, or fetches anything.
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}


@pytest.fixture(scope="session", autouse=True)
def daemon(tmp_path_factory):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run scripts/check-clients"
    launcher = (Path(".venv/bin/python").absolute(), "-m", "gpud")
    options = {"launcher": launcher, "env": {"PYTHONPATH": os.getcwd()}}
    with Daemons(tmp_path_factory.mktemp("clients")) as daemons:
        started = daemons.start(listen="127.0.0.1:8620", devices="cpu=7GiB", **options)
        started.deploy(os.environ["MODEL"], name="granite", max_context=4096)
        yield started


@pytest.fixture
def until_it_calls(request):
    """A model this small, sampled at its default temperature, does not take up a tool every time.

    So `attempt` is repeated until it says that the tool ran. An error is never repeated.
    """

    def repeat(attempt, most=8):
        tries = next((n for n in range(1, most + 1) if attempt()), None)
        assert tries, f"the tool did not run in {most} tries"
        print(f"{request.node.name}: the tool ran in try {tries}")

    return repeat
