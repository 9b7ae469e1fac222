"""gpud status"""

import contextlib
import json
import time
from typing import Any

import click

from gpud.cli.connection import list_all, with_client
from gpud.cli.output import json_option, print_json, print_table
from gpud.errors import Busy, Gone, NotFound
from gpud.http import Client, Unreachable
from gpud.sizes import format_size


@click.command()
@click.option("--watch", is_flag=True, help="Go on to print each event, until interrupted. With --json, only those.")
@json_option
@with_client
def status(client: Client, watch: bool, as_json: bool) -> None:
    """Show the workers, models and instances, and the controllers if there are several."""
    if not watch:
        _show(client, as_json)
        return
    position, away = None, False
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            try:
                if position is None:
                    position = client.call("GET", "/api/v1/events", last=1)["last_id"]
                    if not as_json:
                        _show(client, as_json)
                        click.echo()
                page = client.call("GET", "/api/v1/events", after=position, wait=30)
            except Gone:
                click.echo("Some events were missed, as they are no longer kept.", err=True)
                position = None
            except (Unreachable, Busy) as error:
                if position is None:
                    raise
                if not away:
                    click.echo(f"{error}; still trying", err=True)
                away = True
                time.sleep(1)
            else:
                position, away = page["last_id"], False
                for event in page["items"]:
                    click.echo(json.dumps(event, ensure_ascii=False) if as_json else _event(event))


def _event(event: dict[str, Any]) -> str:
    kind, _, what = event["type"].partition(".")
    line = f"{event['created_at'][:19]}Z {kind} {event['name']} {'is ' + event['state'] if what == 'state' else what}"
    return "".join(c if c.isprintable() else " " for c in line + (event["message"] and f": {event['message']}"))


def _show(client: Client, as_json: bool) -> None:
    found = {name: list_all(client, name) for name in ("workers", "models", "instances")}
    controllers: dict[str, Any] = {"items": []}
    with contextlib.suppress(NotFound):  # an older controller
        controllers = client.call("GET", "/api/v1/controllers")
    if as_json:
        print_json(found | {"controllers": controllers["items"]} if controllers["items"] else found)
        return
    if controllers["items"]:
        error = controllers["etcd_error"]
        lines = ([each["url"], each["state"], error if each["answering"] else ""] for each in controllers["items"])
        print_table(("controller", "state", "message"), lines)
        click.echo()
    print_table(
        ("worker", "state", "cluster", "address", "channel", "devices", "message"), map(_worker, found["workers"])
    )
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
    devices = ", ".join(map(_device, worker["devices"]))
    return [
        *(worker[key] for key in ("name", "state", "cluster", "address", "channel")),
        devices,
        worker["state_message"],
    ]


def _device(device: dict[str, Any]) -> str:
    if device["state"] == "failed":
        return f"{device['name']} failed: {device['state_message']}"
    used = "?" if device["state"] == "unknown" else format_size(device["used_bytes"])
    return f"{device['name']} {used} of {format_size(device['budget_bytes'])}"


def _model(model: dict[str, Any]) -> list[object]:
    counts = ", ".join(f"{count} {state}" for state, count in model["experts"].items() if count)
    ready = "?" if model["state"] == "unknown" else model["ready_replicas"]
    replicas = f"{ready}/{model['replicas']}" if model["backend"] != "experts" else None
    return [model["name"], model["state"], replicas, counts or None, model["state_message"]]
