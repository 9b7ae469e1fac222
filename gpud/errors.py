"""Errors meant for users. Each carries the HTTP status and type that the API answers with."""

import msgspec


class GpudError(Exception):
    """The message says what is wrong, where, and what to do."""

    status = 500
    type = "server_error"
    code: str | None = None
    """Tells a cause that a program may act on from the others of its type."""
    retry_after: int | None = None
    """In seconds, where it is known when the same request may succeed."""

    def __init__(self, message: str = "", param: str | None = None) -> None:
        """`param` is the request's field that is at fault."""
        super().__init__(message)
        self.param = param


class Invalid(GpudError):
    status = 400
    type = "invalid_request_error"


class ContextExceeded(Invalid):
    """Agents shorten their history on this. Those that read no code look for the words "prompt is too long"."""

    code = "context_length_exceeded"


class BadCheckpoint(Invalid):
    type = "checkpoint_error"


class NoSuchFolder(BadCheckpoint):
    code = "no_such_folder"


class Unauthorized(GpudError):
    status = 401
    type = "authentication_error"


class Forbidden(GpudError):
    status = 403
    type = "permission_error"


class NotFound(GpudError):
    status = 404
    type = "not_found_error"


class NoSuchModel(NotFound):
    code = "model_not_found"


class Conflict(GpudError):
    status = 409
    type = "conflict_error"


class AlreadyExists(Conflict):
    code = "already_exists"


class Gone(GpudError):
    status = 410
    type = "gone_error"


class Busy(GpudError):
    status = 429
    type = "rate_limit_error"


class TooManyOpenRequests(Busy):
    code = "max_concurrency_exceeded"


class DailyTokensExceeded(Busy):
    code = "tokens_per_day_exceeded"


class Unavailable(GpudError):
    status = 503
    type = "unavailable_error"


class NoLiveCopy(Unavailable):
    """Another instance would fare no better, since all of a model's instances share its experts."""

    type = "no_live_copy_error"
    code = "no_live_copy"


class NotLeader(Unavailable):
    """Nothing was changed, and the controller that leads may well take the same request."""

    code = "not_leader"


class OutcomeUnknown(Unavailable):
    """The change may have been made, so the caller should look before it asks again."""

    code = "outcome_unknown"


def from_reply(status: int, message: str, code: str | None = None, param: str | None = None) -> GpudError:
    """The error that another daemon's reply stands for."""
    coded = {kind.code: kind for kind in (AlreadyExists, ContextExceeded, NoLiveCopy, NoSuchFolder, NoSuchModel)}
    kinds = {kind.status: kind for kind in GpudError.__subclasses__()}
    error = (coded.get(code or "") or kinds.get(status, GpudError))(message, param)
    error.code = code or error.code
    return error


def message_in(body: bytes) -> str:
    """Of any server's error, where it is `error.message`, `error`, `message`, `detail`, or the whole text."""
    try:
        found = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return body.decode(errors="replace")
    for key in ("error", "message", "detail"):
        found = found.get(key, found) if isinstance(found, dict) else found
    return str(found)


def describe(error: BaseException) -> str:
    """One line for a state message. An unexpected error keeps its class name, which is often half of the cause."""
    return str(error) if isinstance(error, GpudError) else f"{type(error).__name__}: {error}"
