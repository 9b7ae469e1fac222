"""A worker's certificate, and the authority by which it knows the other daemons."""

import contextlib
import logging
import ssl
import time
from collections.abc import Callable

from gpud.certificates import RENEW_SECONDS, PrivateKey, own_hosts, publish_authority
from gpud.config import Settings
from gpud.errors import Invalid
from gpud.protocol import wire
from gpud.protocol.certificates import CertificateRequest, IssuedCertificate
from gpud.tokens import write_private

log = logging.getLogger(__name__)


class WorkerCertificate:
    """Renewed with each introduction and once a day. It is stored for a restart while the controller is away.

    The worker's credential is all that a renewal takes, so a certificate that has expired locks nobody out.
    """

    def __init__(self, settings: Settings, identity: str, clock: Callable[[], float] = time.time) -> None:
        self._authority: str | None = ""
        self.context: ssl.SSLContext | None = None
        self._settings, self._clock = settings, clock
        self._key, self._path = PrivateKey(identity), settings.folder / "certificate.json"
        self._renewed_at = 0.0
        with contextlib.suppress(OSError, Invalid):  # the controller gives another
            self._use(wire.decode(self._path.read_bytes(), IssuedCertificate))

    def authority_for_calls(self) -> str | None:
        """See `Dialer`."""
        return self._authority

    def request(self, introducing: bool) -> CertificateRequest | None:
        """What goes with the next report."""
        is_due = introducing or abs(self._clock() - self._renewed_at) >= RENEW_SECONDS
        return self._key.request(own_hosts(self._settings)) if is_due else None

    def take(self, issued: IssuedCertificate) -> None:
        self._use(issued)
        self._renewed_at = self._clock()
        publish_authority(self._settings.folder, issued.authority)
        try:
            write_private(self._path, wire.encode(issued))
        except OSError as error:
            log.error("cannot store the certificate, which a restart without the controller needs: %s", error)

    def _use(self, issued: IssuedCertificate) -> None:
        self.context = self._key.server_context(issued.certificate)
        self._authority = issued.authority if issued.encrypt else None
