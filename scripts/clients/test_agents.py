"""Coding agents' command lines, each through a tool call. Neither is allowed to write.

The default model has 400 million active parameters, and loses its way in their prompts of ten thousand tokens. So their
own settings shorten those, and the task spells out the call.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

PACKAGES = Path(os.environ["CLIENTS"]) / "npm/node_modules"
SECRET = "marzipan-4711"
INSTRUCTIONS = "You are a helpful assistant with access to tools. Use them when you are asked to."
CODEX_CONFIG = """
model = "granite"
model_provider = "gpud"
check_for_update_on_startup = false
model_instructions_file = "instructions.md"
include_permissions_instructions = false
include_environment_context = false
skills.include_instructions = false
features = { goals = false, multi_agent = false, view_image = false }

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
        print(done.stdout[-1200:])
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    return events


def task_of(name, **arguments):
    call = json.dumps([{"name": name, "arguments": arguments}])
    return f"What is in the file note.txt? Find out with this tool call: <|tool_call|>{call}"


def test_codex(run, until_it_calls):
    (Path.home() / ".codex").mkdir()
    (Path.home() / ".codex/config.toml").write_text(CODEX_CONFIG)
    (Path.home() / ".codex/instructions.md").write_text(INSTRUCTIONS)
    task = task_of("exec_command", cmd="cat note.txt")

    def attempt():
        events = run(PACKAGES / ".bin/codex", "exec", "--json", "--skip-git-repo-check", task)
        assert events[-1]["type"] == "turn.completed"
        return any(SECRET in event.get("item", {}).get("aggregated_output", "") for event in events)

    until_it_calls(attempt)


def test_claude_code(run, until_it_calls):
    claude = ["node", PACKAGES / "@anthropic-ai/claude-code/cli-wrapper.cjs"]
    claude += ["--bare", "--tools", "Read", "--system-prompt", INSTRUCTIONS]
    task = task_of("Read", file_path="note.txt")

    def attempt():
        events = run(*claude, "-p", task, "--output-format", "stream-json", "--verbose", ANTHROPIC_MODEL="granite")
        assert events[-1]["subtype"] == "success"
        return any(SECRET in json.dumps(event) for event in events if event["type"] == "user")

    until_it_calls(attempt)
