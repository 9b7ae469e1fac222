"""How a command finds its daemon."""

import functools
import os
from collections.abc import Callable
from typing import Any

import click

from gpud.config import DEFAULT_LISTEN, base_url
from gpud.errors import Unauthorized
from gpud.http import SYSTEM_DATA_DIR, Client, ControllerClient, Unreachable, WrongCertificate, local_token
from gpud.tokens import given_token


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --url and --token-file, and passes the command a client."""

    @click.option(
        "--url", envvar="GPUD_URL", default=f"http://{DEFAULT_LISTEN}", help="The controller.  [env: GPUD_URL]"
    )
    @click.option("--token-file", help="By default GPUD_TOKEN, or a local daemon's admin token.")
    @functools.wraps(command)
    def run(url: str, token_file: str | None, **options: Any) -> None:
        client = ControllerClient(url) if base_url(url).startswith("https://") else Client(url)
        client.token = given_token(token_file) or local_token(client.url)
        try:
            command(client, **options)
        except WrongCertificate as error:
            raise WrongCertificate(f"{error}. Set GPUD_TOKEN, or name its authority in REQUESTS_CA_BUNDLE.") from None
        except Unreachable as error:
            raise Unreachable(f"{error}. Start a daemon with `gpud serve`, or set GPUD_URL.") from None
        except Unauthorized as error:
            hidden = os.path.isdir(SYSTEM_DATA_DIR) and not os.access(SYSTEM_DATA_DIR, os.X_OK)
            sudo = " For this machine's service, use sudo." if hidden else ""
            local = "For a local daemon with its own --data-dir, set GPUD_DATA_DIR to that folder."
            raise Unauthorized(f"{error}. Set GPUD_TOKEN, or pass --token-file. {local}{sudo}") from None

    return run


def list_all(client: Client, collection: str, **query: object) -> list[dict[str, Any]]:
    items: list[dict[str, Any]] = []
    for page in range(1, 10**6):
        reply = client.call("GET", f"/api/v1/{collection}", page=page, per_page=1000, **query)
        items += reply["items"]
        if page * 1000 >= reply["pagination"]["total"]:
            break
    return items
