"""gpud keys"""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

import click

from gpud.cli.connection import list_all, with_client
from gpud.cli.output import json_option, print_json, print_table
from gpud.errors import Invalid
from gpud.http import Client, path_of

_LIMITS = ("models", "expires_at", "max_concurrency", "tokens_per_day")
_UNITS = {"m": "minutes", "h": "hours", "d": "days"}


@click.group()
def keys() -> None:
    """API keys. They can only infer, and are valid on every daemon."""


def _limit_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--tokens-per-day", type=int, help="Input and output together, in a day of UTC."),
        click.option("--max-concurrency", type=int, help="Open requests."),
        click.option("--expires-at", metavar="WHEN", help="Such as 30d, 12h, 2030-01-31 or 2030-01-31T12:00Z."),
        click.option("--model", "models", metavar="NAME", multiple=True, help="A model or alias that it may use."),
    ):
        command = option(command)
    return command


def _given_limits(options: dict[str, Any]) -> dict[str, Any]:
    limits = {name: value for name, value in options.items() if value not in (None, ())}
    if "expires_at" in limits:
        limits["expires_at"] = _moment(limits["expires_at"]).isoformat()
    return limits


def _moment(text: str) -> datetime:
    """A time without a zone is in UTC."""
    try:
        if span := re.fullmatch(r"([0-9]+)([mhd])", text):
            return datetime.now(UTC) + timedelta(**{_UNITS[span[2]]: int(span[1])})
        moment = datetime.fromisoformat(text)
    except (ValueError, OverflowError):
        raise Invalid(f"--expires-at {text!r} is neither a span such as 30d nor a time such as 2030-01-31") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


@keys.command()
@click.argument("name")
@_limit_options
@json_option
@with_client
def create(client: Client, name: str, as_json: bool, **options: Any) -> None:
    """Print a new key. It is shown only this once."""
    key = client.call("POST", "/api/v1/keys", {"name": name, **_given_limits(options)})
    if as_json:
        print_json(key)
    else:
        click.echo(key["key"])


@keys.command()
@click.argument("name")
@_limit_options
@click.option("--lift", "lifted", type=click.Choice(_LIMITS), multiple=True, help="Remove this limit.")
@with_client
def change(client: Client, name: str, lifted: tuple[str, ...], **options: Any) -> None:
    """Set or lift a key's limits. The others stay."""
    limits = _given_limits(options)
    if both := limits.keys() & lifted:
        raise Invalid(f"{min(both)} is both set and lifted")
    if not (limits or lifted):
        raise Invalid("give a limit, or --lift")
    _print_keys([client.call("PATCH", path_of("keys", name), limits | dict.fromkeys(lifted))])


@keys.command("list")
@json_option
@with_client
def list_keys(client: Client, as_json: bool) -> None:
    """List the keys, with their limits."""
    items = list_all(client, "keys")
    if as_json:
        print_json(items)
    else:
        _print_keys(items)


def _print_keys(items: list[dict[str, Any]]) -> None:
    columns = {
        "name": "name",
        "state": "state",
        "models": "models",
        "expires": "expires_at",
        "concurrency": "max_concurrency",
        "tokens/day": "tokens_per_day",
        "last used": "last_used_at",
        "created": "created_at",
    }
    shown = [key | {"models": key["models"] and ",".join(key["models"])} for key in items]
    print_table(list(columns), ([key[field] for field in columns.values()] for key in shown))


@keys.command()
@click.argument("name")
@with_client
def revoke(client: Client, name: str) -> None:
    """Make a key invalid."""
    client.call("DELETE", path_of("keys", name))
    click.echo(f"Revoked {name}.")
