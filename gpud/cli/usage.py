"""gpud usage"""

import click

from gpud.cli.connection import list_all, with_client
from gpud.cli.output import json_option, print_json, print_table
from gpud.http import Client

_COUNTS = ("requests", "input_tokens", "cached_tokens", "output_tokens")


@click.command()
@click.option("--key", help="Only this key's.")
@click.option("--model", help="Only this model's.")
@click.option("--since", metavar="YYYY-MM-DD", help="The first day, in UTC.")
@click.option("--until", metavar="YYYY-MM-DD", help="The last day.")
@json_option
@with_client
def usage(client: Client, as_json: bool, **filters: str | None) -> None:
    """Show requests and tokens, by day, key and model."""
    items = list_all(client, "usage", sort_by="day", **filters)
    if as_json:
        print_json(items)
        return
    rows = [[item[field] for field in ("day", "key", "model", *_COUNTS)] for item in items]
    total = ["total", "", "", *(sum(item[count] for item in items) for count in _COUNTS)]
    print_table(("day", "key", "model", "requests", "input", "cached", "output"), [*rows, total])
