from types import SimpleNamespace

import pytest

from gpud.certificates import LIFETIME, Authority, found_authority
from gpud.config import Settings
from gpud.errors import Invalid, Unauthorized
from gpud.http import Unproven
from gpud.protocol import wire
from gpud.protocol.certificates import CertificateRequest
from gpud.protocol.wire import Status, Target
from gpud.worker.certificate import WorkerCertificate
from gpud.worker.link import HttpLink
from gpud.worker.sync import Sync
from tests.worker.test_sync import follower_with

AUTHORITY = Authority(*found_authority())


def test_a_certificate_is_renewed_long_before_it_expires_and_outlasts_a_restart(tmp_path):
    settings, now = Settings(data_dir=str(tmp_path)), 1e9
    held = WorkerCertificate(settings, "identity", lambda: now)
    assert held.authority_for_calls() == ""
    held.take(AUTHORITY.issue(7, held.request(introducing=False)))
    assert held.request(introducing=False) is None
    assert held.request(introducing=True)
    now += LIFETIME.total_seconds() / 10
    assert held.request(introducing=False)
    restarted = WorkerCertificate(settings, "identity")
    assert restarted.authority_for_calls() == (tmp_path / "ca.pem").read_text() == AUTHORITY.certificate
    assert restarted.context


def test_a_stored_certificate_that_is_of_no_use_is_done_without(tmp_path):
    settings = Settings(data_dir=str(tmp_path))
    held = WorkerCertificate(settings, "identity")
    held.take(AUTHORITY.issue(7, held.request(introducing=True)))
    assert WorkerCertificate(settings, "another identity").context is None
    (tmp_path / "certificate.json").write_text('{"certificate": "')
    assert WorkerCertificate(settings, "identity").context is None


def test_a_request_with_a_malformed_key_is_refused():
    with pytest.raises(Invalid, match="public key"):
        AUTHORITY.issue(7, CertificateRequest(public_key=b"\x04" + bytes(64), hosts=[]))


def test_without_a_token_a_worker_tells_another_machine_nothing():
    link = HttpLink(["http://controller.invalid"], "")
    with pytest.raises(Unauthorized, match="has not enrolled"):
        link.exchange(None)
    with pytest.raises(Unauthorized, match="needs a token"):
        link.enrol(None)


@pytest.mark.parametrize(("first_refusal", "serves"), [(Unproven, True), (Unauthorized, False)])
def test_only_a_proven_controller_turns_away_a_worker_that_has_served(tmp_path, first_refusal, serves):
    def refuse(kind):
        raise kind("no")

    (tmp_path / "target.json").write_bytes(wire.encode(Target(version="stored")))
    link = SimpleNamespace(exchange=lambda _: refuse(first_refusal), enrol=lambda _: refuse(Unproven))
    follower, refusals = follower_with(Status), []
    follower.set_target = lambda _: None
    sync = Sync(Settings(data_dir=str(tmp_path), join="http://controller.invalid"), link, follower, "identity", "boot")
    sync.on_refusal = refusals.append
    sync._step()
    assert (sync.admitted.is_set(), not refusals) == (serves, serves)
