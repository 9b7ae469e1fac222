"""A request outlives its instance. Each answer is compared with the one that the same request gets undisturbed."""

import json
import secrets
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.cluster import MODEL, PATIENT, QUICK, Pool, allow_steps, fault, metric
from tests.support.daemons import wait_for
from tests.support.faulty import POISON
from tests.support.reciter import FIRST, WORDS, steering, write_reciter

pytestmark = pytest.mark.slow

ROOMY = {"devices": "cpu=1GiB"}
ASKED, NAMES = [{"role": "user", "content": "Q"}], ("get", "now")
PLAIN = {"prompt": "Hello", "max_tokens": 30, "ignore_eos": True}
RANDOM = {"seed": 7, "temperature": 1.5, "top_p": 0.9, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
CHAT = {"messages": ASKED, "tools": [{"type": "function", "function": {"name": name}} for name in NAMES]}
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 5, "maxItems": 6}
CONSTRAINED = {"structured_outputs": {"json": SCHEMA}, "logit_bias": {str(FIRST + WORDS.index("</think>")): 20}}
CASES = [
    ("completions", PLAIN | {"temperature": 0, "logprobs": 2}),
    ("completions", PLAIN | RANDOM | {"prompt": ["Hello", "Köln " * 9], "n": 3, "return_token_ids": True}),
    ("completions", PLAIN | RANDOM | {"prompt": "An echo " * 12, "echo": True, "logprobs": 1}),
    ("completions", {"prompt": "Q", "stop": "Wait.functions", "n": 2, "max_tokens": 20} | steering()),
    ("chat/completions", CHAT | steering()),
    ("chat/completions", RANDOM | CONSTRAINED | {"messages": ASKED, "n": 2, "max_tokens": 70}),
    ("responses", {"input": "Q", "tools": [{"type": "function", "name": name} for name in NAMES]} | steering()),
    ("messages", {"messages": ASKED, "tools": [{"name": name, "input_schema": {}} for name in NAMES], "max_tokens": 30}
        | steering()),
]  # fmt: skip
REQUESTS = [(path, body | {"stream": stream}) for path, body in CASES for stream in (False, True)]


def events_of(lines):
    return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]


def answer(daemon, path, body):
    """A stream's events are listed by choice. No request finds its prompt cached, which would show in its usage."""
    if body["stream"] and "completions" in path:
        body = body | {"stream_options": {"include_usage": True}}
    reply = daemon.post(f"/v1/{path}", body | {"cache_salt": secrets.token_hex()})
    assert reply.ok, reply.text
    if not body["stream"]:
        return reply.json()
    choices = defaultdict(list)
    for event in events_of(reply.content.splitlines()):
        assert "error" not in event, event
        (choice,) = event.get("choices") or [{"index": "all"}]
        is_pulse = "choices" in event and not any(choice.get(key) for key in choice.keys() - {"index"})
        choices[choice["index"]] += [] if is_pulse and "usage" not in event else [event]
    return dict(choices)


def essence(value, names, expected=False):
    """Without times, and with each id as the number of its first mention."""
    if isinstance(value, list):
        return [essence(item, names, expected) for item in value]
    if isinstance(value, dict):
        return {
            key: names.setdefault(item, len(names))
            if key in ("id", "call_id", "item_id")
            else essence(item, names, expected)
            for key, item in sorted(value.items(), key=lambda pair: str(pair[0]))
            if key not in ("created", "created_at")
        }
    return pytest.approx(value, abs=0.02) if expected and isinstance(value, float) else value


def sequences(worker):
    return sum(metric(worker, name) or 0 for name in ("gpud_running_sequences", "gpud_queue_length"))


def take_steps(worker, count):
    allow_steps(worker, count)
    wait_for(lambda: not any(Path(worker.env["FAULTS"]).glob("step-*")))


def wait_replicas(pool, count):
    pool.controller.call("PATCH", f"/api/v1/models/{MODEL}", {"replicas": count})
    wait_for(lambda: pool.controller.record("models", MODEL)["ready_replicas"] == count)
    pool.wait_model("ready")


def host(pool):
    (name,) = pool.instances().values()
    return pool.workers[name]


def drain(pool, worker):
    done = pool.controller.cli("drain", worker.name)
    assert done.returncode == 0, done.stderr


STRIKES = {
    "kill": lambda pool, worker: worker.kill(),
    "freeze": lambda pool, worker: worker.freeze(),
    "drain": drain,
    "terminate": lambda pool, worker: worker.process.terminate(),
}


@pytest.mark.parametrize(
    ("strike", "replicas", "steps"),
    [("kill", 2, 3), ("freeze", 2, 7), ("drain", 1, 9), ("terminate", 1, 5), ("kill", 1, 8)],
)
def test_every_dialect_gives_the_undisturbed_answer(daemons, tmp_path, strike, replicas, steps):
    pool = Pool(daemons, **PATIENT, drain_seconds=3600)
    pool.join(a=ROOMY | {"stop_seconds": 3600}, b=ROOMY | {"stop_seconds": 3600})
    pool.deploy(source=write_reciter(tmp_path), max_context=512, expert_copies=2)
    victim = host(pool)
    (other,) = (worker for worker in pool.workers.values() if worker is not victim)
    undisturbed = [answer(pool.controller, *request) for request in REQUESTS]
    assert [call["function"]["name"] for call in undisturbed[8]["choices"][0]["message"]["tool_calls"]] == list(NAMES)
    assert len(json.loads(undisturbed[10]["choices"][0]["message"]["content"])) >= 5
    taken = metric(victim, "gpud_requests_total")
    with ThreadPoolExecutor(len(REQUESTS)) as threads, fault(victim, "steps-counted"):
        entrances = [pool.controller, pool.controller, other] * len(REQUESTS)
        asked = [
            threads.submit(answer, entrance, *request) for entrance, request in zip(entrances, REQUESTS, strict=False)
        ]
        wait_for(lambda: metric(victim, "gpud_requests_total") == taken + len(REQUESTS))
        take_steps(victim, steps)
        wait_replicas(pool, replicas)
        STRIKES[strike](pool, victim)
        answers = [future.result(80) for future in asked]
    for request, got, wanted in zip(REQUESTS, answers, undisturbed, strict=True):
        assert essence(got, {}) == essence(wanted, {}, expected=True), request
    assert metric(other, "gpud_requests_total") >= len(REQUESTS) - 2, "all but those that a stop string had ended"


def test_both_kinds_of_reply_are_kept_alive_while_the_replacement_loads(daemons):
    pool = Pool(daemons, **PATIENT)
    pool.join(a=ROOMY, b=ROOMY)
    pool.deploy(expert_copies=2)
    victim, body = host(pool), PLAIN | RANDOM
    (other,) = (worker for worker in pool.workers.values() if worker is not victim)
    text = pool.controller.call("POST", "/v1/completions", body)["choices"][0]["text"]
    with ThreadPoolExecutor(2) as threads, fault(victim, "steps-counted"), fault(other, "instances-hang"):
        whole = threads.submit(pool.controller.post, "/v1/completions", body, stream=True)
        begun = threads.submit(pool.controller.post, "/v1/completions", body | {"stream": True}, stream=True)
        wait_for(lambda: sequences(victim) == 2)
        take_steps(victim, 5)
        lines = begun.result().iter_lines(None)
        victim.kill()
        late = pool.controller.post("/v1/completions", body | {"stream": True}, stream=True)
        before = list(iter(lines.__next__, b": keep-alive"))
        pieces = whole.result().iter_content(None)
        assert next(pieces).isspace()
    for events in (events_of([*before, *lines]), events_of(late.iter_lines())):
        assert "".join(event["choices"][0]["text"] for event in events) == text
    assert json.loads(b"".join(pieces))["choices"][0]["text"] == text


def test_a_request_goes_on_while_the_controller_is_away(daemons):
    pool = Pool(daemons, **PATIENT)
    pool.join(a=ROOMY, b=ROOMY)
    pool.deploy(replicas=2, expert_copies=2)
    (door,) = pool.join(door={"experts": 1})
    request = "completions", PLAIN | RANDOM | {"stream": True}
    undisturbed, workers = answer(door, *request), [pool.workers[name] for name in "ab"]
    pool.controller.kill()
    with ThreadPoolExecutor(1) as threads, fault(workers[0], "steps-counted"), fault(workers[1], "steps-counted"):
        asked = threads.submit(answer, door, *request)
        victim = wait_for(lambda: next(filter(sequences, workers), None))
        take_steps(victim, 4)
        victim.freeze()
        workers.remove(victim)
        allow_steps(workers[0], 30)
        assert essence(asked.result(80), {}) == essence(undisturbed, {})


@pytest.mark.parametrize("how", ["poison-kills", "poison-fails"])
def test_a_request_that_kills_two_instances_is_ended_and_those_beside_it_are_not(daemons, how):
    pool = Pool(daemons, **QUICK | {"grace_seconds": 600})
    workers = pool.join(a=ROOMY, b=ROOMY, c=ROOMY)
    pool.deploy(expert_copies=3, speculation="off")
    first, body = host(pool), {"max_tokens": 40, "ignore_eos": True, "logit_bias": {str(POISON): -100}, "seed": 3}
    innocents = [("completions", body | {"prompt": [7] * length, "stream": True}) for length in (2, 5, 30, 60)]
    undisturbed = [answer(pool.controller, *request) for request in innocents]
    for worker in workers:
        (Path(worker.env["FAULTS"]) / how).touch()
    with ThreadPoolExecutor(5) as threads:
        with fault(first, "steps-counted"):
            asked = [threads.submit(answer, pool.controller, *request) for request in innocents]
            wait_for(lambda: sequences(first) == 4)
            take_steps(first, 3)
            poisoned = threads.submit(pool.controller.post, "/v1/completions", body | {"prompt": [POISON] * 20})
            wait_for(lambda: sequences(first) == 5)
        assert [essence(future.result(80), {}) for future in asked] == [essence(each, {}) for each in undisturbed]
        refusal = poisoned.result(80)
    assert (refusal.status_code, refusal.headers["X-Should-Retry"]) == (503, "false")
    assert "the second instance lost on this request" in refusal.json()["error"]["message"]


def test_orderly_moves_are_not_held_against_a_request_but_two_deaths_are(daemons):
    pool = Pool(daemons, **PATIENT, drain_seconds=3600)
    workers = pool.join(a=ROOMY, b=ROOMY, c=ROOMY)
    pool.deploy(expert_copies=3, speculation="off")
    for worker in workers:
        (Path(worker.env["FAULTS"]) / "steps-counted").touch()

    def next_host():
        found = wait_for(lambda: next((w for w in workers if w.process.poll() is None and sequences(w)), None))
        take_steps(found, 6)
        return found

    with ThreadPoolExecutor(1) as threads:
        asked = threads.submit(pool.controller.post, "/v1/completions", PLAIN | {"max_tokens": 100, "stream": True})
        for _ in range(3):
            drain(pool, left := next_host())
            pool.controller.call("PATCH", f"/api/v1/workers/{left.name}", {"maintenance": False})
            pool.wait_copies(3)
        next_host().kill()
        next_host().kill()
        assert "the second instance lost" in events_of(asked.result(80).content.splitlines())[-1]["error"]["message"]
    assert metric(pool.controller, "gpud_request_moves_total") == 4


def test_a_chats_turns_find_their_prefix_through_any_entrance(daemons):
    pool = Pool(daemons, **PATIENT)
    entrances = [pool.controller, *pool.join(a=ROOMY, b=ROOMY)]
    pool.deploy(replicas=2, expert_copies=2, max_context=512)
    for entrance in entrances:
        entrance.call("GET", "/v1/models")  # which brings its directory up to date
    for chat in range(4):
        for turn, entrance in enumerate(entrances * 2):
            body = {"prompt": [chat + 1] * (64 * turn + 65), "max_tokens": 1}
            usage = entrance.call("POST", "/v1/completions", body)["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] == 64 * turn
