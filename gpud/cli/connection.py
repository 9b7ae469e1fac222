"""How a command finds its daemon."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import click

from gpud.config import DEFAULT_LISTEN, default_data_dir, is_loopback
from gpud.errors import Invalid, Unauthorized
from gpud.http import Client, Unreachable
from gpud.tokens import given_token, read_token

SYSTEM_DATA_DIR = "/var/lib/gpud-moe"


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --url and --token-file, and passes the command a client."""

    @click.option(
        "--url", envvar="GPUD_URL", default=f"http://{DEFAULT_LISTEN}", help="The controller.  [env: GPUD_URL]"
    )
    @click.option("--token-file", help="By default GPUD_TOKEN, or a local daemon's admin token.")
    @functools.wraps(command)
    def run(url: str, token_file: str | None, **options: Any) -> None:
        client = Client(url)
        client.token = given_token(token_file) or _local_token(client.url)
        try:
            command(client, **options)
        except Unreachable as error:
            raise Unreachable(f"{error}. Start a daemon with `gpud serve`, or set GPUD_URL.") from None
        except Unauthorized as error:
            raise Unauthorized(f"{error}. Set GPUD_TOKEN, or pass --token-file.") from None

    return run


def path_of(collection: str, name: str, *rest: object) -> str:
    if not name.strip("."):
        raise Invalid(f"{name!r} is not a name")
    return "/".join(["/api/v1", collection, quote(name, safe=""), *map(str, rest)])


def list_all(client: Client, collection: str) -> list[dict[str, Any]]:
    items: list[dict[str, Any]] = []
    for page in range(1, 10**6):
        reply = client.call("GET", f"/api/v1/{collection}", page=page, per_page=1000)
        items += reply["items"]
        if page * 1000 >= reply["pagination"]["total"]:
            break
    return items


def _local_token(url: str) -> str:
    """A token goes only to the address of the daemon that it belongs to, which that daemon wrote beside it."""
    wanted = urlsplit(url)
    for folder in filter(None, (os.environ.get("GPUD_DATA_DIR"), str(default_data_dir()), SYSTEM_DATA_DIR)):
        with contextlib.suppress(OSError, ValueError, Invalid):
            own = urlsplit((Path(folder).expanduser() / "url").read_text().strip())
            if own.port == wanted.port and (own.hostname == wanted.hostname or is_loopback(wanted.hostname or "")):
                return read_token(Path(folder).expanduser() / "admin.token")
    return ""
