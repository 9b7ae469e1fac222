"""gpud keys"""

import click

from gpud.cli.connection import list_all, with_client
from gpud.cli.output import json_option, print_json, print_table
from gpud.http import Client, path_of


@click.group()
def keys() -> None:
    """API keys. They can only infer, and are valid on every daemon."""


@keys.command()
@click.argument("name")
@json_option
@with_client
def create(client: Client, name: str, as_json: bool) -> None:
    """Print a new key. It is shown only this once."""
    key = client.call("POST", "/api/v1/keys", {"name": name})
    if as_json:
        print_json(key)
    else:
        click.echo(key["key"])


@keys.command("list")
@json_option
@with_client
def list_keys(client: Client, as_json: bool) -> None:
    """List the keys' names."""
    items = list_all(client, "keys")
    if as_json:
        print_json(items)
    else:
        print_table(("name", "created"), ((key["name"], key["created_at"]) for key in items))


@keys.command()
@click.argument("name")
@with_client
def revoke(client: Client, name: str) -> None:
    """Make a key invalid."""
    client.call("DELETE", path_of("keys", name))
    click.echo(f"Revoked {name}.")
