"""Coding agents' command lines, each through a tool call. Neither is allowed to write."""

import json
import os
import subprocess
from pathlib import Path

import pytest

PACKAGES = Path(os.environ["CLIENTS"]) / "npm/node_modules"
SECRET = "marzipan-4711"
CODEX_CONFIG = """
model = "granite"
model_provider = "gpud"
check_for_update_on_startup = false

[model_providers.gpud]
name = "gpud"
base_url = "http://127.0.0.1:8620/v1"

[analytics]
enabled = false

[feedback]
enabled = false
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "note.txt").write_text(SECRET)

    def events(*command, **variables):
        options = {"cwd": tmp_path, "env": os.environ | variables, "stdin": subprocess.DEVNULL, "timeout": 800}
        done = subprocess.run(command, capture_output=True, text=True, **options)
        print(done.stdout[-3000:])
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    return events


def test_codex(run, until_it_calls):
    (Path.home() / ".codex").mkdir()
    (Path.home() / ".codex/config.toml").write_text(CODEX_CONFIG)
    task = 'Call the tool exec_command with the arguments {"cmd": "cat note.txt"}. Start your answer with the call.'

    def attempt():
        events = run(PACKAGES / ".bin/codex", "exec", "--json", "--skip-git-repo-check", task)
        assert events[-1]["type"] == "turn.completed"
        return any(SECRET in event.get("item", {}).get("aggregated_output", "") for event in events)

    until_it_calls(attempt)


def test_claude_code(run, until_it_calls, tmp_path):
    claude = ["node", PACKAGES / "@anthropic-ai/claude-code/cli-wrapper.cjs"]
    arguments = json.dumps({"file_path": str(tmp_path / "note.txt")})
    task = f"Call the tool Read with the arguments {arguments}. Start your answer with the call."

    def attempt():
        events = run(*claude, "-p", task, "--output-format", "stream-json", "--verbose", ANTHROPIC_MODEL="granite")
        assert events[-1]["subtype"] == "success"
        return any(SECRET in json.dumps(event) for event in events if event["type"] == "user")

    until_it_calls(attempt)
