import pytest
from cryptography.hazmat.primitives import serialization

from gpud.config import Settings
from gpud.daemon.certificates import load_operators_certificate
from gpud.errors import Invalid
from tests.cluster.test_encryption import operators_certificate


@pytest.mark.parametrize(
    ("certificate", "key", "cause"),
    [
        ("absent.pem", "key.pem", "tls_cert: cannot read .*absent.pem: .*No such file"),
        ("cert.pem", ".", "tls_key: cannot read .*Is a directory"),
        ("key.pem", "cert.pem", "must hold a certificate and its key, in PEM"),
        ("cert.pem", "", "must hold a certificate and its key, in PEM"),
        ("authority-0.pem", "key.pem", "key.pem is not the key of the certificate in"),
        ("cert.pem", "locked.pem", "has a password"),
        ("", "key.pem", "`tls_key` needs `tls_cert`"),
    ],
)
def test_a_certificate_that_is_of_no_use_is_refused_with_the_cause(tmp_path, monkeypatch, certificate, key, cause):
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    operators_certificate(tmp_path)
    assert load_operators_certificate(Settings(tls_cert="both.pem"))
    plain = serialization.load_pem_private_key((tmp_path / "key.pem").read_bytes(), None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"x")
    (tmp_path / "locked.pem").write_bytes(plain.private_bytes(*form))
    with pytest.raises(Invalid, match=cause):
        load_operators_certificate(Settings(tls_cert=certificate, tls_key=key))
