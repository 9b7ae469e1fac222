"""A daemon that is told to stop."""

import contextlib
import http.client
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import FAULTY, GREEDY, MODEL, fault, metric
from tests.support.daemons import wait_for

pytestmark = pytest.mark.slow

ASK = {"model": MODEL, "prompt": "a", "max_tokens": 4, "ignore_eos": True}


@pytest.fixture
def start(daemons, tmp_path):
    def started(**settings):
        daemon = daemons.start("solo", launcher=FAULTY, env={"FAULTS": str(tmp_path)}, **settings)
        daemon.deploy(MODEL)
        return daemon

    return started


def test_open_requests_finish_while_new_ones_are_refused(start):
    daemon, body = start(stop_seconds=600), json.dumps(ASK).encode()
    upload = http.client.HTTPConnection(daemon.settings["listen"], timeout=300)
    with ThreadPoolExecutor() as threads, contextlib.closing(upload):
        upload.request("POST", "/v1/completions", body[:-1], {"Content-Length": str(len(body))})
        with fault(daemon, "steps-hang"):
            whole = threads.submit(daemon.check_greedy, MODEL, GREEDY)
            stream = threads.submit(daemon.post, "/v1/completions", ASK | {"stream": True})
            wait_for(lambda: metric(daemon, "gpud_requests_total") == 2)
            daemon.process.terminate()
            wait_for(lambda: "for 3 open requests" in daemon.log, explain=lambda: daemon.log)
            daemon.process.send_signal(signal.SIGHUP)  # is no second signal
            assert [daemon.get(path).status_code for path in ("/readyz", "/healthz", "/health")] == [503, 200, 200]
            refusal = daemon.post("/v1/messages", {"model": MODEL})
            assert (refusal.status_code, refusal.json()["type"]) == (503, "error") and "is stopping" in refusal.text
        whole.result()
        assert '"finish_reason":"length"' in stream.result().text and stream.result().text.endswith("[DONE]\n\n")
        upload.send(body[-1:])
        assert json.load(upload.getresponse())["usage"]["completion_tokens"] == 4
    assert daemon.process.wait(120) == 0
    assert [row["requests"] for row in daemon.start().items("usage")] == [3]


def test_a_request_that_outlasts_stop_seconds_is_ended_with_the_cause(start):
    daemon = start(stop_seconds=0.2)
    with daemon.post("/v1/completions", ASK | {"max_tokens": 4000, "n": 128, "stream": True}, stream=True) as stream:
        daemon.process.terminate()
        *_, last, _ = filter(None, stream.iter_lines())
    assert "is stopping" in json.loads(last[6:])["error"]["message"]
    assert daemon.process.wait(120) == 0 and "stopping with 1 requests still open" in daemon.log
