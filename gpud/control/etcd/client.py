"""etcd's v3 API, through its JSON gateway."""

import base64
import ssl
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import requests
from urllib3.exceptions import ConnectTimeoutError

from gpud.config import Settings
from gpud.errors import Invalid, Unavailable, message_in
from gpud.http import direct_session
from gpud.loop import show_life
from gpud.tokens import credential_path

PATIENCE = 6.0
"""How long a call is tried. etcd takes up to two seconds to replace a leader of its own."""
FIRST_TIMEOUT = 0.7
"""For one member. It doubles once all have had their turn."""
PAUSE = 0.1


class EtcdFailure(Unavailable):
    def __init__(self, message: str, may_have_arrived: bool = True) -> None:
        super().__init__(message)
        self.may_have_arrived = may_have_arrived


class LeaseEnded(EtcdFailure):
    """No fault of etcd's: a new lease will do."""


class Put(NamedTuple):
    key: str
    value: bytes
    lease: int = 0


class Get(NamedTuple):
    key: str
    end: str = ""
    """The first key that is not meant. Without it, only `key` is."""
    limit: int = 0


class Delete(NamedTuple):
    key: str
    end: str = ""


class Stored(NamedTuple):
    key: str
    value: bytes
    revision: int
    """Of its last change."""


class Outcome(NamedTuple):
    succeeded: bool
    revision: int
    found: list[list[Stored]]
    """For each `Get` of the branch that was taken."""


Operation = Put | Get | Delete
Conditions = Mapping[str, int | bytes]
"""By key: the revision that it must have, which is 0 if it is absent, or its value."""


class Etcd:
    """Calls one member after another until one answers. So each call must be one that is safe to make twice."""

    def __init__(self, settings: Settings) -> None:
        self._urls, self._next = settings.etcd_urls, 0
        self._authority = settings.etcd_ca and str(credential_path(settings.etcd_ca).absolute())
        files = [str(credential_path(name).absolute()) for name in (settings.etcd_cert, settings.etcd_key) if name]
        self._certificate = (files[0], files[-1]) if files else None
        self._check_files()
        self._session = session = direct_session()  # one for all threads, so that they share a few connections
        session.verify, session.cert = self._authority or session.verify, self._certificate

    def __str__(self) -> str:
        return f"etcd at {', '.join(self._urls)}"

    def transact(
        self,
        conditions: Conditions,
        then: Sequence[Operation],
        otherwise: Sequence[Operation] = (),
        patience: float = PATIENCE,
    ) -> Outcome:
        request = {
            "compare": [_comparison(key, expected) for key, expected in conditions.items()],
            "success": [_request(operation) for operation in then],
            "failure": [_request(operation) for operation in otherwise],
        }
        reply = self._call("kv/txn", request, patience)
        ranges = [each["response_range"] for each in reply.get("responses", ()) if "response_range" in each]
        found = [[_stored(pair) for pair in each.get("kvs", ())] for each in ranges]
        return Outcome(reply.get("succeeded", False), int(reply["header"]["revision"]), found)

    def grant(self, seconds: int) -> int:
        """A new lease."""
        return int(self._call("lease/grant", {"TTL": seconds}, PATIENCE)["ID"])

    def keep_alive(self, lease: int) -> bool:
        """False if it has expired."""
        return int(self._call("lease/keepalive", {"ID": str(lease)}, PATIENCE).get("TTL", 0)) > 0

    def revoke(self, lease: int) -> None:
        self._call("lease/revoke", {"ID": str(lease)}, 2 * FIRST_TIMEOUT)

    def compact(self, revision: int) -> None:
        """Lets etcd forget what was overwritten or deleted before then."""
        self._call("kv/compaction", {"revision": str(revision)}, PATIENCE)

    def _call(self, path: str, request: object, patience: float) -> dict[str, Any]:
        """A time in which this process stood still does not count against etcd."""
        causes: dict[str, str] = {}
        spent, attempts, may_have_arrived = 0.0, 0, False
        while spent < patience:
            position, began = self._next, time.monotonic()
            timeout = max(min(FIRST_TIMEOUT * 2 ** min(attempts // len(self._urls), 3), patience - spent), 0.5)
            url = self._urls[position]
            try:
                return self._post(url, path, request, timeout)
            except OSError as error:
                causes[url] = _cause(error)
                may_have_arrived |= not _never_connected(error)
            self._next, attempts = (position + 1) % len(self._urls), attempts + 1
            if attempts % len(self._urls) == 0:
                time.sleep(PAUSE)
            spent += min(time.monotonic() - began, timeout + PAUSE)
            show_life()
        listed = "; ".join(f"{url}: {cause}" for url, cause in causes.items())
        raise EtcdFailure(f"etcd is unavailable ({listed})", may_have_arrived)

    def _post(self, url: str, path: str, request: object, timeout: float) -> dict[str, Any]:
        """Raises OSError if another member, or a later try, may do better."""
        response = self._session.post(f"{url}/v3/{path}", json=request, timeout=timeout, allow_redirects=False)
        try:
            reply = response.json()
            reply = reply.get("result", reply)  # as from a stream
            if "header" in reply:
                return dict(reply)
            cause = message_in(response.content)[:200]
        except (ValueError, AttributeError, TypeError):
            raise OSError(f"it does not answer like etcd: {response.text.strip()[:200]}") from None
        if "etcdserver:" not in cause or response.status_code == 200 or response.status_code >= 500:
            raise OSError(cause)
        kind = LeaseEnded if "lease not found" in cause else EtcdFailure
        raise kind(f"etcd at {url} refuses: {cause}")

    def _check_files(self) -> None:
        """Each new connection reads them again, so they can be renewed in place."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            if self._authority:
                context.load_verify_locations(self._authority)
        except OSError as error:
            raise Invalid(f"etcd_ca: cannot use {self._authority}: {error.strerror}") from None
        try:
            if self._certificate:
                context.load_cert_chain(*self._certificate, password="")
        except OSError as error:
            files = " and ".join(dict.fromkeys(self._certificate or ()))
            raise Invalid(f"etcd_cert, etcd_key: cannot use {files}: {error.strerror}") from None


def _text(data: str | bytes) -> str:
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


def _comparison(key: str, expected: int | bytes) -> dict[str, str]:
    if isinstance(expected, bytes):
        return {"key": _text(key), "target": "VALUE", "value": _text(expected)}
    return {"key": _text(key), "target": "MOD", "mod_revision": str(expected)}


def _request(operation: Operation) -> dict[str, Any]:
    key = {"key": _text(operation.key)}
    if isinstance(operation, Put):
        return {"request_put": key | {"value": _text(operation.value), "lease": str(operation.lease)}}
    keys = key | {"range_end": _text(operation.end)}
    if isinstance(operation, Get):
        return {"request_range": keys | {"limit": str(operation.limit)}}
    return {"request_delete_range": keys}


def _stored(pair: dict[str, str]) -> Stored:
    key, value = base64.b64decode(pair["key"]), base64.b64decode(pair.get("value", ""))
    return Stored(key.decode(errors="replace"), value, int(pair["mod_revision"]))


def _causes(error: BaseException | None) -> list[BaseException]:
    return [error, *_causes(error.__cause__ or error.__context__)] if error else []


def _cause(error: OSError) -> str:
    if not isinstance(error, requests.RequestException):
        return str(error)
    root = _causes(error)[-1]
    return str(getattr(root, "strerror", None) or root)


def _never_connected(error: OSError) -> bool:
    """urllib3 counts a connection that was refused among those that timed out."""
    return any(isinstance(cause, ConnectTimeoutError) for cause in _causes(error))
