"""The real llama-server, under the entry that conf/gpud.toml ships."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest
import requests

from tests.support.daemons import wait_for
from tests.support.engines import alive, write_gguf

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("llama-server"), reason="no llama-server on PATH")]
pytestmark += [pytest.mark.filterwarnings("ignore:deprecated")]  # by the openai package, of /v1/completions
EXAMPLE = Path(__file__).parents[2] / "conf" / "gpud.toml"


@pytest.fixture
def daemon(daemons, tmp_path):
    text = EXAMPLE.read_text().partition("# --- Outside engines")[2].partition("\n")[2]
    (config := tmp_path / "gpud.toml").write_text(re.sub(r"(?m)^#(?! \S)", "", text))
    daemon = daemons.start("solo", "--config", config, cpu_threads=1)
    daemon.token = (daemon.folder / "admin.token").read_text().strip()
    return daemon


@pytest.mark.parametrize("slots", [4, 1])
def test_long_requests_at_once_all_succeed_within_the_claimed_cache(daemon, tmp_path, slots):
    sizes = {"max_context": 256, "kv_cache_bytes": slots * 256 * 256}
    daemon.deploy(write_gguf(tmp_path / "tiny.gguf"), name="tiny", backend="llama.cpp", **sizes)

    def ask(prompt):
        return daemon.post("/v1/completions", {"prompt": prompt, "max_tokens": 100, "ignore_eos": True})

    with ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(ask, [letter * 150 for letter in "abcd"]))
    assert [reply.json().get("usage", {}).get("completion_tokens") for reply in replies] == [100] * 4
    assert ask("a" * 300).status_code == 400  # max_context holds, whatever the cache has room for
    printed = daemon.cli("logs", "tiny").stdout
    assert "prompt cache is disabled" in printed and "DEPRECATED" not in printed
    assert re.search(rf"n_slots = {slots}\b", printed) and re.search(r"n_ctx(_slot)? = 256\b", printed)


def test_it_is_deployed_asked_benchmarked_and_restarted(daemon, tmp_path):
    options = ("--backend", "llama.cpp", "--backend-parameter", "--parallel=1")
    deployed = daemon.cli("deploy", write_gguf(tmp_path / "tiny.gguf"), *options)
    assert deployed.stdout == "tiny is ready\n", deployed.stderr + daemon.log
    record = daemon.record("instances", "tiny-0")
    assert re.match(r"b\d+", record["version"]) and record["command"][-2:] == ["--parallel", "1"]

    def server():
        (found,) = [
            p for p in psutil.Process(daemon.process.pid).children(recursive=True) if p.name() == "llama-server"
        ]
        return found

    with requests.Session() as direct, openai.OpenAI(base_url=f"{daemon.url}/v1", api_key=daemon.token) as client:
        direct.trust_env = False
        order = {"model": "tiny", "max_tokens": 12, "temperature": 0}
        url, key = f"http://127.0.0.1:{record['port']}/v1/completions", server().environ()["LLAMA_API_KEY"]
        assert direct.post(url, json=order | {"prompt": "abc"}).status_code == 401
        own = direct.post(url, json=order | {"prompt": "abc"}, headers={"Authorization": f"Bearer {key}"}).json()
        whole = client.completions.create(prompt="abc", **order)
        assert (whole.model, whole.usage.completion_tokens) == ("tiny", 12)
        assert whole.choices[0].text == own["choices"][0]["text"]
        order["messages"] = [{"role": "user", "content": "abc"}]
        chunks = client.chat.completions.create(stream=True, **order)
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
        assert streamed and streamed == client.chat.completions.create(**order).choices[0].message.content
        with pytest.raises(openai.BadRequestError, match="context") as refusal:
            client.completions.create(model="tiny", prompt="abc " * 500)
        assert refusal.value.code == "context_length_exceeded"
        *_, last = client.responses.create(model="tiny", input="abc", max_output_tokens=4, stream=True)
        assert last.response.usage.output_tokens == 4
        events = daemon.post("/v1/messages", order | {"stream": True}).text
        assert events.endswith('{"type":"message_stop"}\n\n')
        assert daemon.call("POST", "/v1/messages/count_tokens", order)["input_tokens"] > 3

        wish = {"name": "b", "model": "tiny", "input_tokens": 16, "output_tokens": 8, "total_requests": 4}
        daemon.call("POST", "/api/v1/benchmarks", wish)
        result = daemon.wait_state("benchmarks", "b", "completed", "error")
        assert (result["state"], result["request_successful"]) == ("completed", 4), result["state_message"]
        assert result["output_tokens_per_second_mean"] > 0 and record["version"] in json.dumps(result["snapshot"])
        assert key not in json.dumps(result) + daemon.log + (printed := daemon.cli("logs", "tiny").stdout)
        assert "[gpud] starting llama-server" in printed and "listening" in printed

        server().kill()
        wait_for(lambda: (r := daemon.record("instances", "tiny-0"))["restart_count"] and r["state"] == "running")
        assert daemon.record("instances", "tiny-0")["restart_count"] == 1
        again = client.completions.create(model="tiny", prompt="abc", max_tokens=12, temperature=0)
        assert again.choices[0].text == whole.choices[0].text

    pid = server().pid
    daemon.kill()
    wait_for(lambda: not alive(pid))
