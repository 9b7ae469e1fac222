"""The controller as its pool's certificate authority."""

import ssl
from collections.abc import Callable

from msgspec.structs import replace

from gpud.certificates import RENEW_SECONDS, Authority, PrivateKey, own_hosts, publish_authority
from gpud.config import Settings
from gpud.loop import Loop
from gpud.protocol.certificates import CertificateRequest, IssuedCertificate
from gpud.tls import CONTROLLER
from gpud.tokens import new_token


class PoolAuthority:
    """Certifies the workers, and keeps this controller's own certificate fresh."""

    context: ssl.SSLContext
    """With the controller's certificate."""

    def __init__(self, settings: Settings, stored: Callable[[], tuple[str, str]]) -> None:
        """`stored` gives the authority's key and certificate."""
        self._settings, self._stored = settings, stored
        self.loop = Loop("certificate", self.renew, RENEW_SECONDS)
        self.renew()

    @property
    def certificate(self) -> str:
        return self._authority.certificate

    def for_calls(self) -> str | None:
        """See `Dialer`."""
        return self.certificate if self._settings.guarded else None

    def certify(self, worker: int, request: CertificateRequest) -> IssuedCertificate:
        return replace(self._authority.issue(worker, request), encrypt=self._settings.guarded)

    def renew(self) -> None:
        """Also after the database was replaced by another controller's."""
        authority, key = Authority(*self._stored()), PrivateKey(new_token())
        issued = authority.issue(CONTROLLER, key.request(own_hosts(self._settings)))
        self._authority, self.context = authority, key.server_context(issued.certificate)
        publish_authority(self._settings.folder, authority.certificate)
