"""Making the pool's authority and the certificates that it signs, and turning one into a server's context."""

import contextlib
import hashlib
import ipaddress
import logging
import os
import re
import secrets
import socket
import ssl
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psutil
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from gpud.config import Settings
from gpud.errors import Invalid
from gpud.protocol.certificates import MOST_HOSTS, CertificateRequest, IssuedCertificate
from gpud.tls import DOMAIN, daemon_name

log = logging.getLogger(__name__)

AUTHORITY_FILE = "ca.pem"
"""In every data folder, for clients."""
LIFETIME = timedelta(days=90)
RENEW_SECONDS = 86400.0
_AUTHORITY_LIFETIME = timedelta(days=36500)
_CLOCK_SKEW = timedelta(days=1)
_CURVE = ec.SECP256R1()
_HOST_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")


class PrivateKey:
    """A daemon's. The same secret gives the same key, which so needs no file."""

    def __init__(self, secret: str) -> None:
        number = int.from_bytes(hashlib.sha256(f"tls {secret}".encode()).digest()[:31]) + 1
        self._key = ec.derive_private_key(number, _CURVE)

    def request(self, hosts: list[str]) -> CertificateRequest:
        point = self._key.public_key().public_bytes(
            serialization.Encoding.X962, serialization.PublicFormat.UncompressedPoint
        )
        return CertificateRequest(public_key=point, hosts=hosts[:MOST_HOSTS])

    def server_context(self, certificate: str) -> ssl.SSLContext:
        """`ssl` loads only files, so this goes through one in memory."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        with open(os.memfd_create("certificate"), "w") as file:
            print(_pem(self._key), certificate, sep="", file=file, flush=True)
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context


class Authority:
    """Signs the certificates of one pool."""

    def __init__(self, key: str, certificate: str) -> None:
        """Both in PEM."""
        loaded = serialization.load_pem_private_key(key.encode(), None)
        assert isinstance(loaded, ec.EllipticCurvePrivateKey)
        self.certificate, self._key = certificate, loaded
        self._name = x509.load_pem_x509_certificate(certificate.encode()).subject

    def issue(self, daemon: int, request: CertificateRequest, now: datetime | None = None) -> IssuedCertificate:
        try:
            public_key = ec.EllipticCurvePublicKey.from_encoded_point(_CURVE, request.public_key)
        except ValueError:
            raise Invalid("certificate_request: the public key is not a point on P-256") from None
        name = daemon_name(daemon)
        names = x509.SubjectAlternativeName([x509.DNSName(name), *_names_for_clients(request.hosts)])
        draft = (
            _draft(_common_name(name), self._name, public_key, now or datetime.now(UTC), LIFETIME)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False)
            .add_extension(names, critical=False)
        )
        return IssuedCertificate(certificate=_sign(draft, self._key), authority=self.certificate)


def found_authority() -> tuple[str, str]:
    """A new pool's key and certificate."""
    key, name = ec.generate_private_key(_CURVE), _common_name(f"gpud pool {secrets.token_hex(8)}")
    usage = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )
    draft = (
        _draft(name, name, key.public_key(), datetime.now(UTC), _AUTHORITY_LIFETIME)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(usage, critical=True)
    )
    return _pem(key), _sign(draft, key)


def publish_authority(folder: Path, certificate: str) -> None:
    """The daemons do not read this file, so they go on if it cannot be written."""
    path = folder / AUTHORITY_FILE
    try:
        if not path.exists() or path.read_bytes() != certificate.encode():
            path.write_text(certificate)
    except OSError as error:
        log.error("cannot write %s, which clients need for https: %s", path, error.strerror)


def own_hosts(settings: Settings) -> list[str]:
    """The names and addresses by which a client may reach this daemon."""
    hosts = [settings.advertise.strip("[]"), settings.address[0], socket.gethostname(), "localhost"]
    if settings.address[0] in ("0.0.0.0", "::"):
        entries = [entry for interface in psutil.net_if_addrs().values() for entry in interface]
        hosts += [entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)]
    return [host for host in dict.fromkeys(hosts) if host not in ("", "0.0.0.0", "::") and "%" not in host]


def _names_for_clients(hosts: Iterable[str]) -> list[x509.GeneralName]:
    """A worker chooses these, so none may be, or match, a name by which the daemons know each other."""
    names: list[x509.GeneralName] = []
    for host in map(str.lower, hosts):
        with contextlib.suppress(ValueError):
            names.append(x509.IPAddress(ipaddress.ip_address(host)))
            continue
        if _HOST_NAME.fullmatch(host) and not host.endswith(DOMAIN):
            names.append(x509.DNSName(host))
    return names


def _draft(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, now: datetime, lifetime: timedelta
) -> x509.CertificateBuilder:
    draft = x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number())
    draft = draft.not_valid_before(now - _CLOCK_SKEW).not_valid_after(now + lifetime)
    return draft.add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)


def _common_name(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _sign(draft: x509.CertificateBuilder, key: ec.EllipticCurvePrivateKey) -> str:
    return draft.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()


def _pem(key: ec.EllipticCurvePrivateKey) -> str:
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return key.private_bytes(*form).decode()
