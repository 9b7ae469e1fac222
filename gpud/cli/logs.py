"""gpud logs"""

import time

import click

from gpud.cli.connection import list_all, with_client
from gpud.errors import Invalid, NotFound, Unavailable
from gpud.http import Client, path_of

_FOLLOW_SECONDS = 0.5


@click.command()
@click.argument("name")
@click.option("-n", "--tail", type=click.IntRange(0), help="Only so many of the last lines.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing, through restarts, until the instance is deleted.")
@with_client
def logs(client: Client, name: str, tail: int | None, follow: bool) -> None:
    """Print what an outside engine has written. NAME is an instance, or a model that has one."""
    path = path_of("instances", _instance(client, name), "logs")
    reply = client.call("GET", path, tail=tail)
    while True:
        for line in reply["lines"]:
            click.echo(line)
        if not follow:
            return
        time.sleep(_FOLLOW_SECONDS)
        try:
            reply = client.call("GET", path, after=reply["next"])
        except Unavailable:  # its worker or the controller may come back
            reply["lines"] = []
        except NotFound:
            return


def _instance(client: Client, name: str) -> str:
    instances = list_all(client, "instances")
    if any(instance["name"] == name for instance in instances):
        return name
    names: list[str] = [instance["name"] for instance in instances if instance["model"] == name]
    if not names:
        raise NotFound(f"there is no instance named {name!r}, and no model of that name has one")
    if len(names) > 1:
        raise Invalid(f"{name} has several instances; name one of {', '.join(names)}")
    return names[0]
