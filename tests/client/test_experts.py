"""The Python client, against real daemons."""

import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import psutil
import pytest

import gpud
from gpud.errors import Conflict, Forbidden, Gone, Invalid, NoLiveCopy, NotFound, Unauthorized, Unavailable
from gpud.experts.channel import messages
from gpud.experts.channel.client import Channel
from gpud.experts.lease import Lease
from gpud.http import Unproven
from gpud.protocol import wire
from tests.support.cluster import ALL, EXPERTS, FORWARD, MODEL, PATIENT, QUICK, Pool, Traffic
from tests.support.daemons import FORWARD_TOLERANCE, wait_for

LAYER = FORWARD["layer"]
INPUTS = {key: np.array(FORWARD[key]) for key in ("hidden_states", "topk_ids", "topk_weights")}
X, IDS, WEIGHTS = INPUTS.values()


def check(client, copies=1, **inputs):
    output = client.forward(LAYER, **{key: np.tile(array, (copies, 1)) for key, array in INPUTS.items()} | inputs)
    wanted = np.tile(FORWARD["output"], (copies, 1))
    assert output.dtype == np.float32
    assert (np.linalg.norm(output - wanted, axis=1) <= FORWARD_TOLERANCE * np.linalg.norm(wanted, axis=1)).all()


def raised(kind, client):
    try:
        check(client)
    except kind as error:
        return str(error)
    except NoLiveCopy:  # the worker has heard before the client
        return None


@pytest.fixture
def client(guarded):
    with gpud.ExpertClient(MODEL, guarded.url, guarded.token) as made:
        yield made


def new_key(daemon, name):
    return daemon.call("POST", "/api/v1/keys", {"name": name})["key"]


def test_it_gives_the_reference_sum_for_any_size_dtype_or_strides(client):
    assert (client.layers, client.hidden_size, client.num_experts, client.top_k) == ((0, 1), X.shape[1], 8, 2)
    check(client)
    check(client, copies=500)  # more than one message holds
    check(client, hidden_states=X.astype(ml_dtypes.bfloat16), topk_ids=IDS.astype(np.uint8))
    check(client, hidden_states=np.asfortranarray(X, np.float32), topk_ids=np.asfortranarray(IDS, np.int32))
    check(client, topk_ids=IDS.tolist(), topk_weights=WEIGHTS.tolist())
    assert client.forward(LAYER, X[:0], IDS[:0], WEIGHTS[:0]).shape == (0, client.hidden_size)


def test_threads_that_share_a_client_each_get_their_own_answer(client):
    with ThreadPoolExecutor(12) as threads:
        outputs = list(threads.map(lambda n: client.forward(LAYER, X, IDS, n * WEIGHTS), range(200)))
    for n, output in enumerate(outputs):
        assert np.allclose(output, n * outputs[1], rtol=1e-4, atol=1e-3)


def test_bad_input_is_refused_with_its_cause(client):
    for inputs, cause in [
        ({"topk_ids": IDS - 9}, "out of range"),
        ({"topk_ids": IDS + 2**32}, "out of range"),
        ({"topk_ids": IDS + 0.5}, "must hold integers"),
        ({"hidden_states": X[None]}, "hidden_states has shape"),
        ({"hidden_states": X * np.nan}, "hidden_states has values that are not finite"),
        ({"hidden_states": X * 1j}, "must hold real numbers"),
        ({"hidden_states": X.astype(str)}, "must hold real numbers"),
        ({"topk_weights": [[1.0], [1.0, 2.0]]}, "rows differ"),
        ({"topk_weights": WEIGHTS[:, :1]}, "topk_weights has shape"),
    ]:
        with pytest.raises(Invalid, match=cause):
            check(client, **inputs)
    with pytest.raises(NotFound, match="layer -1 of qwen3_moe has no experts"):
        client.forward(-1, **INPUTS)
    with pytest.raises(Invalid, match="layer must be an integer"):
        client.forward("1", **INPUTS)
    check(client)


def test_a_client_that_cannot_start_says_why(guarded, monkeypatch):
    monkeypatch.delenv("GPUD_TOKEN", raising=False)
    with pytest.raises(NotFound, match="absent"):
        gpud.ExpertClient("absent", guarded.url, guarded.token)
    with pytest.raises(Unauthorized, match="set GPUD_TOKEN"):
        gpud.ExpertClient(MODEL, guarded.url, "wrong")
    with pytest.raises(Forbidden):
        gpud.ExpertClient(MODEL, guarded.url, (guarded.folder / "scrape.token").read_text())
    reply = guarded.post(f"/api/v1/models/{MODEL}/lease", {"protocol": 99, "tokens": []})
    assert reply.status_code == 409 and "protocol 99" in reply.text


def test_it_finds_its_daemon_and_token_as_commands_do(guarded, monkeypatch):
    monkeypatch.delenv("GPUD_TOKEN", raising=False)
    monkeypatch.setenv("GPUD_URL", guarded.url)
    monkeypatch.setenv("GPUD_DATA_DIR", str(guarded.folder))
    with gpud.ExpertClient(MODEL) as client:
        check(client)


@pytest.mark.slow
def test_the_token_that_an_earlier_daemon_left_does_not_bar_one_that_needs_none(daemons, tmp_path, monkeypatch):
    daemon = daemons.start(**PATIENT)
    daemon.deploy(MODEL, backend="experts")
    (earlier := tmp_path / "earlier").mkdir()
    (earlier / "url").write_text(daemon.url)
    (earlier / "admin.token").write_text("gpud_earlier")
    monkeypatch.delenv("GPUD_TOKEN", raising=False)
    monkeypatch.setenv("GPUD_DATA_DIR", str(earlier))
    with gpud.ExpertClient(MODEL, daemon.url) as client:
        check(client)


def test_an_impostor_at_the_controllers_address_stops_no_client(client, monkeypatch):
    def impostor(*_, **__):
        raise Unproven("it cannot prove that it knows the token")

    monkeypatch.setattr(client._http, "send", impostor)
    client._feed._loop.wake()
    wait_for(lambda: isinstance(client._feed._failure, Unproven))
    check(client)


def test_token_counts_reach_the_controller_while_it_runs_and_when_it_closes(guarded, client):
    def counts():
        return np.array([e["tokens"] for e in guarded.call("GET", f"/api/v1/models/{MODEL}/experts")["experts"]])

    before, each = counts(), np.bincount(8 * LAYER + IDS.ravel(), minlength=16)
    check(client, copies=3)
    wait_for(lambda: np.array_equal(counts() - before, 3 * each))
    check(client)
    client.close()
    wait_for(lambda: np.array_equal(counts() - before, 4 * each))


def test_a_revoked_key_stops_its_client_and_its_channel_key_and_no_other(guarded):
    def lease_of(key):
        body, headers = {"protocol": wire.PROTOCOL}, {"Authorization": f"Bearer {key}"}
        return wire.decode(guarded.post(f"/api/v1/models/{MODEL}/lease", body, headers=headers).content, Lease)

    keys = [new_key(guarded, name) for name in ("revoked", "kept")]
    lease, channel = lease_of(keys[0]), Channel()
    assert lease.peers[0].key not in (b"", lease_of(keys[1]).peers[0].key)
    channel.caller = lease.caller
    with gpud.ExpertClient(MODEL, guarded.url, keys[0]) as one, gpud.ExpertClient(MODEL, guarded.url, keys[1]) as two:
        check(one)
        assert not channel.ask(lease.peers, messages.call("ping"))[lease.peers[0]].error
        guarded.call("DELETE", "/api/v1/keys/revoked")
        assert "not valid" in wait_for(lambda: raised(Unauthorized, one))
        wait_for(lambda: "not among" in channel.ask(lease.peers, messages.call("ping"))[lease.peers[0]].error)
        check(two)


def test_a_model_that_is_deployed_anew_is_followed_only_if_its_checkpoint_is_the_same(guarded):
    guarded.deploy(MODEL, name="m", backend="experts")
    with gpud.ExpertClient("m", guarded.url, guarded.token, heal_seconds=0.3) as client:
        guarded.call("PATCH", "/api/v1/models/m", {"replicas": 0})
        wait_for(lambda: "it is stopped" in (raised(Unavailable, client) or ""))
        guarded.call("DELETE", "/api/v1/models/m")
        wait_for(lambda: raised(NotFound, client))
        guarded.deploy("qwen3_moe_fused", name="m", backend="experts")
        wait_for(lambda: "another checkpoint" in (raised((NotFound, Conflict), client) or ""))
        guarded.call("DELETE", "/api/v1/models/m")
        guarded.deploy(MODEL, name="m", backend="experts")
        wait_for(lambda: not raised((NotFound, Conflict, NoLiveCopy), client))
        check(client)
    guarded.call("DELETE", "/api/v1/models/m")


def test_a_closed_or_forgotten_client_leaves_no_thread_or_connection(guarded):
    def held():
        return set(threading.enumerate()), {c.laddr for c in psutil.Process().net_connections() if c.raddr}

    threads, connections = held()
    closed, forgotten = (gpud.ExpertClient(MODEL, guarded.url, guarded.token) for _ in range(2))
    check(closed)
    check(forgotten)
    closed.close()
    closed.close()
    with pytest.raises(Gone, match="is closed"):
        check(closed)
    del forgotten
    gc.collect()
    wait_for(lambda: held()[0] <= threads and held()[1] <= connections, explain=held)


def test_a_client_made_before_a_fork_is_refused_in_the_child(client, monkeypatch):
    with monkeypatch.context() as child, pytest.raises(Gone, match="before a fork"):
        child.setattr(os, "getpid", lambda: 1)
        check(client)


def test_importing_gpud_is_light_and_the_client_needs_no_torch():
    code = "import sys, gpud; assert 'numpy' not in sys.modules; gpud.ExpertClient; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "zmq" in modules and not {"torch", "numba", "flask", "gpud.control", "gpud.worker"} & set(modules)


def test_it_answers_right_through_a_drain_a_lost_copy_and_the_controllers_absence(daemons):
    pool = Pool(daemons, **QUICK)
    controller = pool.controller
    pool.join(a=ALL, b=ALL, c=ALL)
    pool.deploy(backend="experts")
    with gpud.ExpertClient(MODEL, controller.url) as client:
        with Traffic(lambda: check(client)) as traffic:
            (drained,) = pool.holders()
            controller.call("POST", f"/api/v1/workers/{drained}/drain")
            controller.wait_state("workers", drained, "maintenance")
            traffic.flows()

            (killed,) = pool.holders()  # the only copy, so the calls wait for healing
            pool.workers[killed].kill()
            traffic.flows()

            controller.call("PATCH", f"/api/v1/workers/{drained}", {"maintenance": False})
            controller.call("PATCH", f"/api/v1/models/{MODEL}", {"expert_copies": 2})
            pool.wait_copies(2, without=killed)
            holders = pool.holders()
            # A route may first cover only the experts that had loaded by then.
            router, whole = client._feed._router, dict.fromkeys(holders, EXPERTS)
            wait_for(lambda: {peer.name: len(experts) for peer, experts in router.dispatcher.routes.items()} == whole)
            controller.kill()
            traffic.flows()
            pool.workers[holders[0]].kill()
            traffic.flows()
            controller.start()
            traffic.flows()

        pool.workers[holders[1]].kill()
        with ThreadPoolExecutor(1) as thread:
            waiting = thread.submit(check, client)
            wait_for(lambda: client._feed._calls)
            client.close()
            assert isinstance(waiting.exception(), Gone)
