"""gpud alias"""

import click

from gpud.cli.connection import list_all, with_client
from gpud.cli.output import json_option, print_json, print_table
from gpud.errors import NotFound
from gpud.http import Client, path_of


@click.group("alias")
def aliases() -> None:
    """Further names for models. One can move to another model while clients use it."""


@aliases.command("set")
@click.argument("alias")
@click.argument("model")
@with_client
def set_alias(client: Client, alias: str, model: str) -> None:
    """Point an alias at a model. If another model has it, it moves in one step."""
    present = client.call("GET", path_of("models", model))["aliases"]
    if alias not in present:
        client.call("PATCH", path_of("models", model), {"aliases": [*present, alias]})
    click.echo(f"{alias} now stands for {model}.")


@aliases.command("list")
@json_option
@with_client
def list_aliases(client: Client, as_json: bool) -> None:
    """List the aliases, with their models."""
    pairs = sorted((alias, model["name"]) for model in list_all(client, "models") for alias in model["aliases"])
    if as_json:
        print_json([{"alias": alias, "model": model} for alias, model in pairs])
    else:
        print_table(("alias", "model"), pairs)


@aliases.command()
@click.argument("alias")
@with_client
def remove(client: Client, alias: str) -> None:
    """Take an alias away. Its model stays."""
    model = next((model for model in list_all(client, "models") if alias in model["aliases"]), None)
    if model is None:
        raise NotFound(f"there is no alias {alias!r}")
    others = [name for name in model["aliases"] if name != alias]
    client.call("PATCH", path_of("models", model["name"]), {"aliases": others})
    click.echo(f"Removed {alias} from {model['name']}.")
