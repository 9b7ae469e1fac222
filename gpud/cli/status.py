"""gpud status"""

from typing import Any

import click

from gpud.cli.connection import list_all, with_client
from gpud.cli.output import json_option, print_json, print_table
from gpud.http import Client
from gpud.sizes import format_size


@click.command()
@json_option
@with_client
def status(client: Client, as_json: bool) -> None:
    """Show the workers, models and instances."""
    found = {name: list_all(client, name) for name in ("workers", "models", "instances")}
    if as_json:
        print_json(found)
        return
    print_table(("worker", "state", "cluster", "address", "devices", "message"), map(_worker, found["workers"]))
    click.echo()
    if not found["models"]:
        click.echo("No model is deployed. `gpud deploy SOURCE` adds one.")
        return
    print_table(("model", "state", "replicas", "experts", "message"), map(_model, found["models"]))
    if found["instances"]:
        click.echo()
        columns = ("name", "state", "worker", "device", "max_context", "restart_count", "state_message")
        rows = ([instance[column] for column in columns] for instance in found["instances"])
        print_table(("instance", "state", "worker", "device", "context", "restarts", "message"), rows)


def _worker(worker: dict[str, Any]) -> list[object]:
    devices = ", ".join(
        f"{device['name']} failed: {device['state_message']}"
        if device["state"] == "failed"
        else f"{device['name']} {format_size(device['used_bytes'])} of {format_size(device['budget_bytes'])}"
        for device in worker["devices"]
    )
    return [worker["name"], worker["state"], worker["cluster"], worker["address"], devices, worker["state_message"]]


def _model(model: dict[str, Any]) -> list[object]:
    counts = ", ".join(f"{count} {state}" for state, count in model["experts"].items() if count)
    replicas = f"{model['ready_replicas']}/{model['replicas']}" if model["backend"] == "builtin" else None
    return [model["name"], model["state"], replicas, counts or None, model["state_message"]]
