"""Real daemons, as separate processes on loopback."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import requests

DATA = Path(__file__).parent.parent / "data"
CHECKPOINTS = DATA / "checkpoints"
DEVICE = os.environ.get("GPUD_TEST_DEVICE", "cpu")
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LOGPROB_TOLERANCE, FORWARD_TOLERANCE = (0.05, 0.01) if DEVICE == "cpu" else (0.15, 0.02)


def wait_for(condition, seconds=300, explain=lambda: "", pause=0.02):
    """Returns the first true value of condition(). The limit only ends a hang; it measures nothing."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s\n{explain()}"
        time.sleep(pause)
    return value


def expected(checkpoint):
    return json.loads((CHECKPOINTS / checkpoint / "expected.json").read_text())


def clean_environment(**extra):
    kept = {key: value for key, value in os.environ.items() if not key.startswith(("GPUD_", "TRITON_INTERPRET"))}
    return kept | {"PYTHONFAULTHANDLER": "1"} | extra  # so that a crash leaves its stack in the log


def gpud(*arguments, stdin="", **environment):
    """Run a command to its end."""
    command = [sys.executable, "-m", "gpud", *map(str, arguments)]
    return subprocess.run(
        command, env=clean_environment(**environment), input=stdin, capture_output=True, text=True, timeout=600
    )


class ServerProcess:
    """A server that tests can strike. It is named after its data folder, and its log lies beside that."""

    def __init__(self, folder):
        self.folder, self.process = Path(folder), None
        self.name = self.folder.name
        self._log = self.folder.with_name(self.name + ".log")

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def tracebacks(self):
        """The entries of the log that have one."""
        return [entry for entry in re.split(r"\n(?=\d{4}-\d\d-\d\d )", self.log) if "Traceback" in entry]


class Daemon(ServerProcess):
    """`gpud serve ARGUMENTS`. Keywords are settings, passed as GPUD_* variables."""

    def __init__(self, folder, *arguments, launcher=(sys.executable, "-m", "gpud"), env=None, **settings):
        super().__init__(folder)
        self.launcher, self.arguments = list(launcher), list(map(str, arguments))
        self.settings = {"name": self.name, "listen": "127.0.0.1:0", "devices": f"{DEVICE}=1GiB"} | settings
        self.env = env or {}
        self.token = self.url = None

    def launch(self):
        (self.folder / "url").unlink(missing_ok=True)
        variables = {f"GPUD_{key.upper()}": str(value) for key, value in self.settings.items()}
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                [*self.launcher, "serve", "--data-dir", str(self.folder), *self.arguments],
                env=clean_environment(**variables, **self.env),
                cwd=self.folder.parent,
                stdout=log,
                stderr=log,
            )
        return self

    def wait_ready(self):
        def ready():
            assert self.process.poll() is None, self.log
            try:
                self.url = (self.folder / "url").read_text().strip()
                return self.get("/readyz").ok
            except OSError:
                return False

        wait_for(ready, explain=lambda: self.log)
        self.settings["listen"] = self.url.removeprefix("http://")  # a restart keeps the port
        return self

    def start(self):
        return self.launch().wait_ready()

    def stop(self):
        self.process.terminate()
        return self.process.wait(30)

    def request(self, method, path, body=None, headers=None, timeout=300, **options):
        headers = ({"Authorization": f"Bearer {self.token}"} if self.token else {}) | (headers or {})
        with requests.Session() as session:
            session.trust_env = False
            return session.request(method, self.url + path, json=body, headers=headers, timeout=timeout, **options)

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def post(self, path, body=None, **options):
        return self.request("POST", path, body, **options)

    def call(self, method, path, body=None):
        """A request that must succeed."""
        reply = self.request(method, path, body)
        assert reply.ok, f"{reply.status_code} {reply.text}\n{self.log}"
        return reply.json() if reply.content else None

    def record(self, collection, name):
        return self.call("GET", f"/api/v1/{collection}/{name}")

    def items(self, collection):
        return self.call("GET", f"/api/v1/{collection}?per_page=10000")["items"]

    def wait_state(self, collection, name, *states, saying="", seconds=300):
        """A state can come a moment before its cause is worked out, so `saying` is waited for too."""

        def reached():
            record = self.get(f"/api/v1/{collection}/{name}").json()
            return record if record.get("state") in states and saying in record["state_message"] else None

        return wait_for(reached, seconds, lambda: f"{self.get(f'/api/v1/{collection}/{name}').text}\n{self.log}")

    def deploy(self, source, state="ready", **fields):
        """`source` is a path, a hub id, or the name of a checkpoint in tests/data."""
        source = CHECKPOINTS / source if (CHECKPOINTS / source).exists() else source
        name = self.call("POST", "/api/v1/models", {"source": str(source), **fields})["name"]
        return self.wait_state("models", name, state, seconds=600)

    def cli(self, *arguments, **options):
        return gpud(*arguments, GPUD_URL=self.url, GPUD_TOKEN=self.token or "", **options)

    def check_greedy(self, model, case):
        """`case` has a prompt, and the reference's token_ids and logprobs."""
        body = {"model": model, "prompt": case["prompt"], "max_tokens": len(case["token_ids"]), "temperature": 0}
        body |= {"ignore_eos": True, "logprobs": 0, "return_token_ids": True}
        (choice,) = self.call("POST", "/v1/completions", body)["choices"]
        assert choice["token_ids"] == case["token_ids"]
        assert np.abs(np.subtract(choice["logprobs"]["token_logprobs"], case["logprobs"])).max() <= LOGPROB_TOLERANCE
        return choice

    def check_forward(self, model, case):
        body = {key: case[key] for key in ("hidden_states", "topk_ids", "topk_weights")}
        output = self.call("POST", f"/api/v1/models/{model}/layers/{case['layer']}/forward", body)["output"]
        assert np.linalg.norm(np.subtract(output, case["output"])) <= FORWARD_TOLERANCE * np.linalg.norm(case["output"])


class Daemons:
    """Makes daemons in a folder, and kills them all at the end."""

    def __init__(self, folder):
        self.folder, self.all = Path(folder), []

    def new(self, name, *arguments, **options):
        self.all.append(Daemon(self.folder / name, *arguments, **options))
        return self.all[-1]

    def start(self, name="solo", *arguments, **options):
        return self.new(name, *arguments, **options).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for daemon in self.all:
            daemon.kill()
