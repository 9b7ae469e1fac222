"""Errors in OpenAI's shape."""

from gpud.api.http.routing import error_record
from gpud.errors import GpudError

_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
"""By status, for an error that has no code of its own."""


def openai_error(error: GpudError) -> dict[str, dict[str, str]]:
    details = {"code": error.code or _CODES.get(error.status), "param": error.param}
    return {"error": error_record(error)["error"] | {name: value for name, value in details.items() if value}}
