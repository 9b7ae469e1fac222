import http.server
import ipaddress
import socket
import threading
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from gpud.config import Settings
from gpud.control.etcd.client import Delete, Etcd, EtcdFailure, Get, LeaseEnded, Put
from gpud.errors import Invalid
from tests.support.daemons import wait_for
from tests.support.etcd import EtcdCluster
from tests.support.fake_etcd import ModelEtcd

pytestmark = pytest.mark.slow


@pytest.fixture
def closed_url():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


def wait_for_failure(client, cause):
    """On a slow machine, a try may time out before it meets that cause."""

    def has_met_it():
        with pytest.raises(EtcdFailure) as failure:
            client.transact({}, [Get("a")], patience=0.01)
        return cause in str(failure.value)

    wait_for(has_met_it)


@pytest.mark.parametrize("real", [True, False], ids=["etcd", "the model"])
def test_transactions_and_leases(etcd, real):
    store = etcd.client() if real else ModelEtcd(lambda: 0)

    def values(*get):
        return [stored.value for stored in store.transact({}, [Get(*get)]).found[0]]

    made = store.transact({"a": 0}, [Put("a", b"1"), Put("b", b"\xff"), Put("c", b"")])
    assert made.succeeded and values("a", "c") == [b"1", b"\xff"] and values("a", "z", 1) == [b"1"]
    for wrong in ({"a": 0}, {"a": made.revision + 1}, {"a": b"2"}, {"absent": b""}):
        refused = store.transact(wrong, [Delete("a")], [Get("a")])
        assert (refused.succeeded, refused.found) == (False, [[("a", b"1", made.revision)]])
    assert store.transact({"a": made.revision, "b": b"\xff"}, [Delete("a", "c")]).revision > made.revision

    lease = store.grant(3600)
    store.transact({}, [Put("d", b"leased", lease)])
    assert store.keep_alive(lease) and values("a", "z") == [b"", b"leased"]
    store.revoke(lease)
    assert not store.keep_alive(lease) and values("a", "z") == [b""]
    with pytest.raises(LeaseEnded, match="lease not found"):
        store.transact({}, [Put("d", b"", lease)])


def test_it_goes_on_to_a_member_that_answers_and_else_names_each_cause(etcd, closed_url):
    assert etcd.client(etcd=f"{closed_url},{etcd.urls}").transact({}, [Put("a", b"")], patience=60).succeeded
    with pytest.raises(EtcdFailure, match=f"{closed_url}: Connection refused") as refused:
        etcd.client(etcd=closed_url).transact({}, [Put("a", b"")], patience=0.01)
    assert not refused.value.may_have_arrived


def test_another_kind_of_server_is_named():
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        other = Etcd(Settings(etcd=f"127.0.0.1:{server.server_port}"))
        wait_for_failure(other, "does not answer like etcd")
        server.shutdown()


def issue(folder, name, issuer=None):
    """Writes NAME.crt and NAME.key. Without an issuer it is an authority."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    signer, signed_by = issuer or (key, subject)
    draft = x509.CertificateBuilder(
        signed_by, subject, key.public_key(), x509.random_serial_number(), now - timedelta(1), now + timedelta(1)
    )
    draft = draft.add_extension(x509.BasicConstraints(issuer is None, None), True)
    draft = draft.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
    draft = draft.add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False)
    if issuer:
        loopback = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
        draft = draft.add_extension(x509.SubjectAlternativeName([loopback]), False)
    else:
        draft = draft.add_extension(x509.KeyUsage(*[False] * 5, True, *[False] * 3), True)
    pem = serialization.Encoding.PEM
    (folder / f"{name}.crt").write_bytes(draft.sign(signer, hashes.SHA256()).public_bytes(pem))
    (folder / f"{name}.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return key, subject


def test_https_with_client_certificates(tmp_path, monkeypatch):
    authority = issue(tmp_path, "ca")
    for name, issuer in (("server", authority), ("client", authority), ("other", None)):
        issue(tmp_path, name, issuer)
    flags = ["--cert-file", tmp_path / "server.crt", "--key-file", tmp_path / "server.key"]
    flags += ["--client-cert-auth", "--trusted-ca-file", tmp_path / "ca.crt"]
    files = {"etcd_ca": "ca.crt", "etcd_cert": "client.crt", "etcd_key": "client.key"}
    with EtcdCluster(tmp_path, *flags, **{name: tmp_path / file for name, file in files.items()}) as etcd:
        client = etcd.client()
        assert client.transact({}, [Put("a", b"1")], patience=60).succeeded and client.keep_alive(client.grant(3600))
        wait_for_failure(etcd.client(etcd_ca=str(tmp_path / "other.crt")), "certificate verify failed")
        with pytest.raises(EtcdFailure):
            etcd.client(etcd_cert="", etcd_key="").transact({}, [Get("a")], patience=0.01)
        with pytest.raises(Invalid, match=r"etcd_cert, etcd_key: cannot use .*other\.key"):
            etcd.client(etcd_key=str(tmp_path / "other.key"))
        with pytest.raises(Invalid, match=r"etcd_ca: cannot use .*absent"):
            etcd.client(etcd_ca=str(tmp_path / "absent"))
        monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
        assert etcd.client(**files).transact({}, [Put("a", b"2")], patience=60).succeeded
