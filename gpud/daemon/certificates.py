"""Which certificate a daemon shows to whom."""

import ssl

from gpud.api.http.encryption import choosing
from gpud.config import Settings
from gpud.control.fleet.authority import PoolAuthority
from gpud.errors import Invalid
from gpud.files import read_text
from gpud.tls import CONTROLLER, DOMAIN, daemon_name
from gpud.tokens import credential_path
from gpud.worker.certificate import WorkerCertificate


class ServerCertificates:
    """Other daemons ask for this one's name in the pool. Anybody else gets the operator's certificate, if any."""

    def __init__(self, controller: PoolAuthority | None, worker: WorkerCertificate | None) -> None:
        self.operators: ssl.SSLContext | None = None
        self._controller, self._worker = controller, worker
        self.context = choosing(self._context_for)

    def _context_for(self, name: str) -> ssl.SSLContext | None:
        controllers = self._controller.context if self._controller else None
        workers = self._worker.context if self._worker else None
        if name == daemon_name(CONTROLLER):
            return controllers or workers  # a worker then says where its controller is
        if name.endswith(DOMAIN):
            return workers
        return self.operators or controllers or workers


def load_operators_certificate(settings: Settings) -> ssl.SSLContext | None:
    """The one of `tls_cert` and `tls_key`."""
    if not settings.tls_cert:
        return None
    certificate, key = credential_path(settings.tls_cert), credential_path(settings.tls_key or settings.tls_cert)
    for setting, path in (("tls_cert", certificate), ("tls_key", key)):
        try:
            read_text(path)
        except (OSError, Invalid) as error:
            raise Invalid(f"{setting}: cannot read {path}: {error}") from None

    def refuse_password() -> str:
        raise Invalid(f"tls_key: {key} has a password; store it without one, readable only by gpud")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, refuse_password)
    except OSError as error:
        reason = getattr(error, "reason", None)
        if reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise Invalid(f"tls_key: {key} is not the key of the certificate in {certificate}") from None
        cause = f" ({reason.lower().replace('_', ' ')})" if reason else ""
        raise Invalid(f"tls_cert: {certificate} and {key} must hold a certificate and its key, in PEM{cause}") from None
    return context
