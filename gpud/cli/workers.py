"""Commands on workers."""

import time

import click

from gpud.cli.connection import with_client
from gpud.cli.output import print_moves, progress_bar
from gpud.errors import GpudError
from gpud.http import Client, path_of


@click.command()
@click.argument("worker")
@click.option("--dry-run", is_flag=True, help="Print the moves, and make none.")
@with_client
def drain(client: Client, worker: str, dry_run: bool) -> None:
    """Move everything off a worker, wait for that, and leave it in maintenance."""
    print_moves(client.call("POST", path_of("workers", worker, "drain"), {"dry_run": dry_run}))
    if dry_run:
        return
    with progress_bar() as bar:
        task = bar.add_task(worker, total=None)
        while (record := client.call("GET", path_of("workers", worker)))["state"] == "draining":
            bar.update(task, description=f"{worker}: {record['state_message']}")
            time.sleep(0.1)
    if record["state"] == "ready":
        raise GpudError(record["state_message"] or f"{worker} was resumed before its drain had ended")
    if record["state"] != "maintenance":
        raise GpudError(f"{worker} was lost while it was draining: {record['state_message']}")
    click.echo(f"{worker} is in maintenance. `gpud resume {worker}` puts it back to work.")


@click.command()
@click.argument("worker")
@with_client
def resume(client: Client, worker: str) -> None:
    """End a worker's maintenance, or call off its drain."""
    click.echo(f"{worker} is {client.call('PATCH', path_of('workers', worker), {'maintenance': False})['state']}.")
