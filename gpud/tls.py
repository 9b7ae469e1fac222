"""How a caller knows that it has reached a daemon of its pool, and the right one.

The pool has a certificate authority of its own, which gives each daemon a name. Whoever has a token can learn the
authority from a controller, which proves it with that token's hash. So the token itself goes to nobody else. Workers
know only the hash of that hash, so none can make a proof.
"""

import functools
import hmac
import socket
import ssl
from collections.abc import Iterable

from msgspec import Struct

from gpud.tokens import token_hash

CONTROLLER = 0
"""In place of a worker's id: any of the pool's controllers."""
DOMAIN = "gpud.invalid"
"""Of the daemons' names, which no DNS can give to anything else."""
AUTHORITY_PATH = "/api/v1/authority"
HINT_LENGTH = 16
_NO_CHECK_TIME = 0x200000
"""OpenSSL's X509_V_FLAG_NO_CHECK_TIME, for which `ssl` has no name."""


class ProvenAuthority(Struct, frozen=True):
    certificate: str
    proofs: list[str]
    """One for each token that fits the caller's hint."""

    def is_proven_by(self, token: str) -> bool:
        expected = _proof(token_hash(token), self.certificate).encode()
        return any(hmac.compare_digest(proof.encode(), expected) for proof in self.proofs)


def hint_at(token: str) -> str:
    """Says which token is meant. It is too little of the hash to make a proof with."""
    return token_hash(token)[:HINT_LENGTH]


def prove(certificate: str, hint: str, token_hashes: Iterable[str]) -> ProvenAuthority:
    """A proof that is replayed gains nothing, since the handshake takes a key that the authority has certified."""
    meant = [digest for digest in token_hashes if digest[:HINT_LENGTH] == hint]
    return ProvenAuthority(certificate, [_proof(digest, certificate) for digest in meant])


def _proof(digest: str, certificate: str) -> str:
    return hmac.digest(digest.encode(), f"authority {certificate}".encode(), "sha256").hex()


def daemon_name(daemon: int) -> str:
    return f"controller.{DOMAIN}" if daemon == CONTROLLER else f"worker-{daemon}.{DOMAIN}"


class _Socket(ssl.SSLSocket):
    def shutdown(self, how: int) -> None:
        """The inherited one first turns encryption off, so a thread that is sending would go on in clear."""
        socket.socket.shutdown(self, how)


@functools.lru_cache(8)
def trusting(authority: str) -> ssl.SSLContext:
    """For calls to the pool's daemons.

    Dates are not checked, or a wrong clock or a controller that is long away would part the daemons. What ends the
    trust in a worker is its deletion: its id, and so its name, is never called again.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_flags |= _NO_CHECK_TIME
    context.hostname_checks_common_name = False
    context.sslsocket_class = _Socket
    context.load_verify_locations(cadata=authority)
    return context


@functools.cache
def trusting_anybody() -> ssl.SSLContext:
    """Only to ask for the authority, which is checked by its proof."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
