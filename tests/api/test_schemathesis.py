"""Requests generated from /openapi.json, valid and invalid, get no 5xx and no reply outside the description."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.daemons import CHECKPOINTS, DATA, clean_environment

pytestmark = pytest.mark.slow
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
SERVING = "^GET |completions$|responses$|messages$|count_tokens$|embeddings$|rerank$|forward$|verify$|lease$"
"""These go first, while the model serves, so that not even a 503 is excused."""


def test_generated_requests(daemons, tmp_path):
    daemon = daemons.start(env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf")})
    daemon.deploy("mixtral", max_context=64)
    daemon.call("POST", "/api/v1/keys", {"name": "key"})
    load = {"name": "run", "model": "mixtral", "total_requests": 2, "input_tokens": 4, "output_tokens": 2}
    daemon.call("POST", "/api/v1/benchmarks", load)
    daemon.wait_state("benchmarks", "run", "completed")
    names = {"clusters": "default", "workers": "solo", "models": "mixtral", "keys": "key", "benchmarks": "run"}
    names |= {"instances": daemon.items("instances")[0]["name"], "static": "page.css"}
    names["source"] = str(CHECKPOINTS / "mixtral")
    environment = clean_environment(
        SCHEMATHESIS_HOOKS="tests.support.steering",
        PYTHONPATH=str(DATA.parent.parent),
        REAL_NAMES=json.dumps(names),
        no_proxy="*",
    )
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{daemon.url}/openapi.json", "--checks", CHECKS]
    command += ["--seed", os.environ.get("FUZZ_SEED", "1"), "--max-examples", os.environ.get("FUZZ_EXAMPLES", "25")]
    command += ["--phases", "coverage,fuzzing", "--suppress-health-check", "all", "--max-redirects", "0"]
    command += ["--no-shrink", "--continue-on-failure", "--request-timeout", "120"]
    for selection in ("--include-name-regex", "--exclude-name-regex"):
        done = subprocess.run(
            [*command, selection, SERVING], env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        print(done.stdout, done.stderr)
        assert done.returncode == 0 and "generated" in done.stdout
    assert not daemon.tracebacks
    assert daemon.get("/healthz").ok
