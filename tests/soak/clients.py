"""The soak's users. Each checks what it gets, and notes every request that fails."""

import contextlib
import functools
import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import requests

from gpud.api.http.json_bodies import CONTAINERS, LIMITS
from tests.soak.entrances import Entrances
from tests.soak.rounds import HEAL_SECONDS, Failure
from tests.support import hogs
from tests.support.cluster import FORWARD, GREEDY, MODEL
from tests.support.daemons import CHECKPOINTS, FORWARD_TOLERANCE, LOGPROB_TOLERANCE

DEADLINE = 2 * HEAL_SECONDS
"""A request may wait out a freeze, and then the healing."""
TOKENS = 48


class Refused(Exception):
    """With an error status, an error event or a stream that broke off."""


class Journal:
    def __init__(self):
        self.counts, self.failures, self.slowest = Counter(), [], 0.0
        self.entrances = Entrances()
        self._lock = threading.Lock()

    def count(self, what, number=1):
        with self._lock:
            self.counts[what] += number

    def attempt(self, entry, ask):
        """Returns what `ask` does, or None if it fails."""
        began = time.monotonic()
        try:
            return ask()
        except (Refused, requests.RequestException) as error:
            self.failures.append(Failure(entry.name, began, time.monotonic(), str(error)))
        finally:
            self.slowest = max(self.slowest, seconds := time.monotonic() - began)
            assert seconds < DEADLINE, f"a request to {entry.name} hung for {seconds:.0f} s"
        return None

    def at_a_controller(self, pool, random, ask):
        with self.entrances.one_of(pool.controllers.values(), random) as controller:
            return self.attempt(controller, lambda: ask(controller))


def send(daemon, method, path, body=None, allow=(), **options):
    reply = daemon.request(method, path, body, timeout=DEADLINE, **options)
    if reply.ok or reply.status_code in allow:
        return reply
    assert reply.status_code in (404, 503), f"{method} {path} on {daemon.name}: {reply.status_code} {reply.text}"
    raise Refused(reply.json()["error"]["message"])


class Asker:
    """Greedy streams with an API key, at any daemon or where the coordinator points, and `forward`."""

    def __init__(self, pool, motor, journal, random):
        self._pool, self._motor, self._journal = pool, motor, journal
        self.streaming = threading.Event()
        key = pool.controller.call("POST", "/api/v1/keys", {"name": "asker"})["key"]
        self._headers = {"Authorization": f"Bearer {key}"}
        self._prompts = [GREEDY["prompt"], *(random.choices(range(256), k=random.randint(1, 70)) for _ in range(7))]
        self._answers = []

    def learn(self):
        """The right answers are the undisturbed cluster's, once that has matched the reference."""
        self._pool.controller.check_greedy(MODEL, GREEDY)
        for prompt in self._prompts:
            (choice,) = self._pool.controller.call("POST", "/v1/completions", self._body(prompt))["choices"]
            self._answers.append((prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"]))
        for daemon in self._pool.daemons:  # so that the usual memory of each includes an entrance's
            daemon.check_greedy(MODEL, GREEDY)

    def through_any(self, random):
        self._stream(self._pool.daemons, random)

    def through_coordinator(self, random):
        ports = self._motor.ports().values()
        self._stream(
            [worker for worker in self._pool.workers.values() if str(urlsplit(worker.url).port) in ports], random
        )

    def forward(self, random):
        path = f"/api/v1/models/{MODEL}/layers/{FORWARD['layer']}/forward"
        body = {key: FORWARD[key] for key in ("hidden_states", "topk_ids", "topk_weights")}
        if reply := self._journal.at_a_controller(self._pool, random, lambda entry: send(entry, "POST", path, body)):
            error = np.linalg.norm(np.subtract(reply.json()["output"], FORWARD["output"]))
            assert error <= FORWARD_TOLERANCE * np.linalg.norm(FORWARD["output"]), "forward gave a wrong sum"
            self._journal.count("right sums")

    def _body(self, prompt):
        body = {"model": MODEL, "prompt": prompt, "max_tokens": TOKENS, "temperature": 0}
        return body | {"ignore_eos": True, "logprobs": 0, "return_token_ids": True}

    def _stream(self, daemons, random):
        with contextlib.ExitStack() as unanswered:
            if entry := unanswered.enter_context(self._journal.entrances.one_of(daemons, random)):
                self._journal.attempt(entry, lambda: self._read(entry, unanswered, *random.choice(self._answers)))

    def _read(self, entry, unanswered, prompt, tokens, logprobs):
        body, seen = self._body(prompt) | {"stream": True}, 0
        with send(entry, "POST", "/v1/completions", body, headers=self._headers, stream=True) as reply:
            unanswered.close()
            for line in filter(None, reply.iter_lines()):
                if line == b"data: [DONE]":
                    assert seen == len(tokens), f"a stream ended after {seen} tokens with no error"
                    return self._journal.count("whole streams")
                if line.startswith(b":"):  # which keeps the connection alive through a pause
                    continue
                if "error" in (event := json.loads(line.removeprefix(b"data: "))):
                    raise Refused(event["error"]["message"])
                if not seen:
                    self.streaming.set()
                (choice,) = event["choices"]
                for token, logprob in zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True):
                    assert token == tokens[seen], f"token {seen} from {entry.name} is wrong"
                    assert abs(logprob - logprobs[seen]) <= LOGPROB_TOLERANCE, f"logprob {seen} is wrong"
                    seen += 1
                self._journal.count("right tokens", len(choice["token_ids"]))
        raise Refused("the stream broke off")


class Abuser:
    """A key of its own, with bad bodies and manners. It may be refused, but the others must not notice.

    Its bodies stay near 1 MB, since a high peak of memory would hide a leak.
    """

    def __init__(self, pool, journal):
        self._controllers, self._journal = list(pool.controllers.values()), journal
        self._key = pool.controller.call("POST", "/api/v1/keys", {"name": "abuser"})["key"]
        wide = {"model": MODEL, "prompt": "x", "n": 128, "max_tokens": 4, "logprobs": 20, "ignore_eos": True}
        endless = wide | {"max_tokens": 100, "stream": True}
        self._abuses = [
            hogs.Abuse(lambda: hogs.too_many_lists(LIMITS[CONTAINERS])),
            hogs.Abuse(lambda: json.dumps({"model": MODEL, "prompt": [[1]] * 50_000}).encode()),
            hogs.Abuse(lambda: json.dumps(wide).encode()),
            hogs.Abuse(lambda: json.dumps(endless).encode(), connections=4, manner="never reads"),
            hogs.Abuse(lambda: hogs.longest_text(2**19), connections=4, manner="stalls"),
        ]

    def try_each(self):
        with ThreadPoolExecutor() as threads:
            for abuse in self._abuses:
                list(threads.map(functools.partial(self._keep_up, abuse, 1), self._controllers))

    def abuse(self, random):
        self._keep_up(random.choice(self._abuses), random.uniform(0.1, 1), random.choice(self._controllers))

    def _keep_up(self, abuse, seconds, entry):
        with contextlib.closing(hogs.Hog(entry.url, self._key, abuse)) as hog:
            time.sleep(seconds)
        assert hog.statuses.keys() <= {200, 400, 429, 503}, f"the abuser got {hog.statuses}"
        self._journal.count("abuses")


class Writer:
    """Creates, changes and deletes records. A write with no answer may have happened, or not."""

    def __init__(self, pool, journal):
        self._pool, self._journal, self._turn = pool, journal, 0
        self.created = []
        """The type and subject of the event that each acknowledged creation must have."""
        absent = [*(f"clusters/c{n}" for n in range(6)), "keys/k0", "keys/k1", "models/side"]
        self._possible = {path: [None] for path in absent} | {f"workers/{name}": [{}] for name in pool.workers}

    def write(self, random):
        path = random.choice(list(self._possible))
        # Each at a controller of its own, so that one must show what the other has acknowledged.
        if found := self._journal.at_a_controller(self._pool, random, lambda entry: [self._check(entry, path)]):
            self._journal.at_a_controller(self._pool, random, lambda entry: self._change(entry, path, *found, random))

    def check_all(self):
        for path in self._possible:
            self._check(self._pool.controller, path)

    def _check(self, entry, path):
        reply, possible = send(entry, "GET", f"/api/v1/{path}", allow=[404]), self._possible[path]
        record = reply.json() if reply.ok else None
        fitting = [p for p in possible if (p is None) == (record is None) and (not p or p.items() <= record.items())]
        assert fitting, f"an acknowledged write is lost: {path} is {record}, not one of {possible}"
        return fitting[-1]

    def _change(self, entry, path, before, random):
        self._turn += 1
        kind, name = path.split("/")
        fields = {
            "clusters": {"provider": f"turn {self._turn}"},
            "workers": {"labels": {"turn": str(self._turn)}},
            "models": {"expert_copies": 1},
            "keys": {},
        }[kind]
        if before is None:
            side = {"source": str(CHECKPOINTS / MODEL), "backend": "experts"} if kind == "models" else {}
            request = "POST", f"/api/v1/{kind}", {"name": name} | fields | side
        elif kind == "workers" or (kind == "clusters" and random.random() < 0.7):
            request = "PATCH", f"/api/v1/{path}", fields
        else:
            request, fields = ("DELETE", f"/api/v1/{path}"), None
        self._possible[path] = [before, fields]
        reply = send(entry, *request)
        self._possible[path] = [fields and fields | {"id": reply.json()["id"]}]
        if before is None:
            self.created.append((f"{kind[:-1]}.created", reply.json()["id"]))
        self._journal.count("acknowledged writes")


class Reader:
    """Follows the events, and resumes where it was."""

    def __init__(self, pool, journal):
        self._pool, self._journal = pool, journal
        self.events = []

    def read(self, random):
        self._journal.at_a_controller(self._pool, random, lambda entry: self._extend(entry, self.events, wait=1))

    def check_all(self, created):
        stored = []
        for events in (self.events, stored):
            while self._extend(self._pool.controller, events, wait=0):
                pass
        assert self.events == stored[: len(self.events)], "the reader saw other events than are stored"
        births = Counter((event["type"], event["subject"]) for event in stored if event["type"].endswith(".created"))
        assert max(births.values()) == 1, f"an id was used twice: {births.most_common(1)}"
        assert set(created) <= births.keys(), f"writes have no event: {set(created) - births.keys()}"
        self._journal.count("events", len(self.events))

    def _extend(self, entry, events, wait):
        after = events[-1]["id"] if events else 0
        page = send(entry, "GET", f"/api/v1/events?after={after}&wait={wait}").json()["items"]
        assert [event["id"] for event in page] == list(range(after + 1, after + 1 + len(page))), "events were skipped"
        events += page
        return page
