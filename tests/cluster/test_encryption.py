"""Certificates as operators meet them: https, their own, a reverse proxy, impostors, and a restored backup."""

import contextlib
import re
import shutil
import signal
import socket
import subprocess

import pytest
import requests

import gpud
from gpud import tls
from gpud.certificates import Authority, PrivateKey, _pem, found_authority
from tests.support import daemons as commands
from tests.support.cluster import GREEDY, MODEL, QUICK, WHOLE, Pool
from tests.support.daemons import wait_for

pytestmark = pytest.mark.slow


def operators_certificate(folder):
    """Writes cert.pem, key.pem and the two together, for localhost. Returns the file of a new authority for them."""
    authority = Authority(*found_authority())
    key = PrivateKey(authority.certificate)
    certificate = authority.issue(999, key.request(["localhost", "127.0.0.1"])).certificate
    for name, text in {"cert": certificate, "key": _pem(key._key), "both": certificate + _pem(key._key)}.items():
        (folder / f"{name}.pem").write_text(text)
    (path := folder / f"authority-{len(list(folder.glob('authority-*')))}.pem").write_text(authority.certificate)
    return path


def https(daemon):
    return daemon.url.replace("http:", "https:")


def is_trusted(daemon, authority):
    with requests.Session() as session, contextlib.suppress(requests.exceptions.SSLError):
        session.trust_env = False
        return session.get(https(daemon) + "/readyz", verify=str(authority), timeout=300).ok
    return False


def guarded(daemons, *arguments, **settings):
    pool = Pool(daemons, *arguments, require_token=True, **settings)
    pool.controller.token = (pool.controller.folder / "admin.token").read_text().strip()
    return pool, pool.controller, ("--token-file", pool.controller.folder / "join.token")


def test_the_operators_certificate_is_shown_to_clients_and_reloaded(daemons, tmp_path):
    def reload(saying):
        controller.process.send_signal(signal.SIGHUP)
        wait_for(lambda: saying in controller.log)

    first = operators_certificate(tmp_path)
    pool, controller, token = guarded(daemons, tls_cert=tmp_path / "cert.pem", tls_key=tmp_path / "key.pem")
    worker = daemons.start("a", "--join", https(controller), *token)
    pool.deploy()
    assert is_trusted(controller, first) and is_trusted(worker, controller.folder / "ca.pem")
    assert (worker.folder / "ca.pem").read_text() == (controller.folder / "ca.pem").read_text()
    assert MODEL in commands.gpud("status", GPUD_URL=https(controller), GPUD_TOKEN=controller.token).stdout

    old_key, second = (tmp_path / "key.pem").read_text(), operators_certificate(tmp_path)
    reload("reloaded the certificate")
    assert is_trusted(controller, second) and not is_trusted(controller, first)
    (tmp_path / "key.pem").write_text(old_key)
    reload("is not the key of the certificate")
    assert is_trusted(controller, second)
    controller.check_greedy(MODEL, GREEDY)


@pytest.mark.skipif(not shutil.which("haproxy"), reason="this needs haproxy")
def test_a_worker_and_a_client_come_through_a_proxy_that_ends_tls(daemons, tmp_path, monkeypatch):
    authority, (pool, controller, token) = operators_certificate(tmp_path), guarded(daemons)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"https://localhost:{listener.getsockname()[1]}"
        (config := tmp_path / "haproxy.cfg").write_text(
            f"listen gpud\n mode http\n option forwardfor\n bind fd@{listener.fileno()} ssl crt {tmp_path}/both.pem\n"
            f" maxconn 100\n server only {controller.url.removeprefix('http://')}\nglobal\n maxconn 100\n"
        )
        proxy = subprocess.Popen(["haproxy", "-q", "-f", config], pass_fds=[listener.fileno()])
    try:
        wary = daemons.new("wary", "--join", url, *token).launch()
        wait_for(lambda: "shows a wrong certificate" in wary.log, explain=lambda: wary.log)
        daemons.start("a", "--join", url, *token, local_weights=False, env={"REQUESTS_CA_BUNDLE": str(authority)})
        pool.deploy()
        controller.check_greedy(MODEL, GREEDY)
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(authority))
        with gpud.ExpertClient(MODEL, url, controller.token) as client:
            assert client.num_experts == 8
        assert [record["name"] for record in controller.items("workers")] == ["a"]
    finally:
        proxy.kill()
        proxy.wait()


def test_no_hash_that_a_worker_has_proves_the_controller(daemons):
    pool, controller, token = guarded(daemons)
    key = controller.call("POST", "/api/v1/keys", {"name": "app"})["key"]
    (worker,) = pool.join(*token, a=WHOLE)
    worker.token = key
    wait_for(lambda: worker.get("/v1/models").ok and (worker.folder / "target.json").exists())
    known = re.findall("[0-9a-f]{64}", (worker.folder / "target.json").read_text())
    for secret in (key, controller.token, (controller.folder / "scrape.token").read_text().strip()):
        genuine = controller.get(f"{tls.AUTHORITY_PATH}?hint={tls.hint_at(secret)}").json()
        assert tls.ProvenAuthority(**genuine).is_proven_by(secret)
        forged = [tls.prove("own", digest[: tls.HINT_LENGTH], known) for digest in known]
        assert forged and not any(answer.is_proven_by(secret) for answer in forged)


def test_an_impostor_moves_no_worker_and_a_restored_backup_is_the_same_pool(daemons, tmp_path):
    pool, controller, token = guarded(daemons, heartbeat_seconds=QUICK["heartbeat_seconds"], missed_heartbeats=1000)
    (worker,) = pool.join(*token, a=WHOLE)
    pool.deploy()
    worker.token, authority = controller.token, (controller.folder / "ca.pem").read_text()
    assert controller.cli("backup", tmp_path / "backup.tar").returncode == 0
    controller.kill()

    address = {"listen": controller.settings["listen"], "require_token": True}
    impostor = daemons.start("impostor", "--no-worker", **address)
    impostor.token = (impostor.folder / "admin.token").read_text().strip()
    wait_for(lambda: "not this pool's controller" in worker.log, explain=lambda: worker.log)
    worker.check_greedy(MODEL, GREEDY)
    worker.kill()
    worker.start()
    assert is_trusted(worker, controller.folder / "ca.pem")
    newcomer = pool.new_worker("b", *token).launch()
    assert newcomer.process.wait(300) == 1 and "not this pool's controller" in newcomer.log
    assert impostor.items("workers") == []
    impostor.kill()

    assert commands.gpud("restore", tmp_path / "backup.tar", "--data-dir", tmp_path / "restored").returncode == 0
    restored = daemons.start("restored", "--no-worker", **address)
    restored.token = controller.token
    assert (restored.folder / "ca.pem").read_text() == authority
    wait_for(lambda: "in touch with the controller again" in worker.log)
    wait_for(lambda: restored.post("/v1/completions", {"model": MODEL, "prompt": "a", "max_tokens": 1}).ok)
