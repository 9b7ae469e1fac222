"""How a worker gets its certificate: it asks with a report, and the reply has it."""

from typing import Annotated

from msgspec import Meta, Struct

MOST_HOSTS = 64


class CertificateRequest(Struct, frozen=True, kw_only=True):
    public_key: Annotated[bytes, Meta(max_length=65)]
    """A point on P-256."""
    hosts: Annotated[list[Annotated[str, Meta(max_length=253)]], Meta(max_length=MOST_HOSTS)]
    """The names and addresses by which clients may know this worker. Daemons go by its id."""


class IssuedCertificate(Struct, frozen=True, kw_only=True):
    certificate: str
    authority: str
    """Both in PEM."""
    encrypt: bool = True
    """Whether the worker calls the others over TLS, as it does while the pool's tokens are on."""
