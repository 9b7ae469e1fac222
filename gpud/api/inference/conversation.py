"""A conversation from any API: its limits, and its parts as a chat template takes them."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from gpud.api.http.json_bodies import JsonAllowance
from gpud.engine.text.chat_formats import NAME
from gpud.errors import Invalid

MAX_MESSAGES = 16384
MAX_TOOLS = 1024
"""Also the most calls, and the most parts, in one message."""
MAX_DEPTH = 64
MAX_VALUES = 2**18
"""In the tools, in the template's variables, and in one call's arguments."""

Name = Annotated[str, Meta(pattern=f"^{NAME}$", max_length=256, description="a name of letters, digits and _ . : / -")]
Label = Annotated[str, Meta(max_length=1024)]


def earlier_call(
    call_id: str | None, name: str, arguments: str | dict[str, Any] | None, allowance: JsonAllowance
) -> dict[str, Any]:
    if isinstance(arguments, str):
        text = allowance.admit(arguments.strip().encode())
        try:
            arguments = msgspec.json.decode(text or b"{}", type=dict[str, Any] | None)
        except (msgspec.DecodeError, RecursionError):
            # Clients send a malformed call back with the complaint about it. Templates take only an object.
            arguments = {"malformed_arguments": arguments}
    check_nesting(f"messages: the `arguments` of a call to {name}", arguments)
    return {"id": call_id or "", "type": "function", "function": {"name": name, "arguments": arguments or {}}}


def check_nesting(field: str, value: object) -> None:
    level, room = [value], MAX_VALUES
    for _ in range(MAX_DEPTH + 1):
        groups = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not groups:
            return
        if (room := room - sum(map(len, groups))) < 0:
            raise Invalid(f"{field} may have at most {MAX_VALUES} values")
        level = [item for group in groups for item in group]
    raise Invalid(f"{field} may be nested at most {MAX_DEPTH} deep")
