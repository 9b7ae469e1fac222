"""Waiting for a model to come to rest, as `deploy` and `scale` do."""

import time
from collections.abc import Callable
from datetime import datetime
from typing import Any

from gpud.cli.connection import list_all
from gpud.cli.output import progress_bar
from gpud.errors import Busy, GpudError, NotFound, Unavailable
from gpud.http import Client, path_of

SETTLE_SECONDS = 1.0
"""A model that has made no progress for so long, with nothing to wait for, will make none."""
PLACING_SECONDS = 10.0
"""A model is pending until the scheduler has seen it, which takes a while on a busy controller."""
BLIP_SECONDS = 30.0
"""So long may a worker or the controller be away. By then the work of a lost worker has gone to others."""
_POLL_SECONDS = 0.1

Record = dict[str, Any]


def wait_for_model(
    client: Client,
    model: Record,
    clock: Callable[[], float] = time.monotonic,
    sleep: Callable[[float], None] = time.sleep,
) -> Record:
    """Until nothing more will happen by itself. Raises unless the model then serves, or is meant not to."""
    name, asked_at = model["name"], datetime.fromisoformat(model["updated_at"])
    answered_at = progressed_at = disturbed_at = clock()
    with progress_bar() as bar:
        task = bar.add_task(name, total=1)
        while True:
            try:
                model = _fetch(client, model)
                if model["state"] in ("ready", "stopped"):
                    return model
                if _is_progressing(client, model):
                    progressed_at = clock()
                elif clock() - progressed_at < BLIP_SECONDS and _misses_a_worker(client, model, asked_at):
                    disturbed_at = clock()
            except (Unavailable, Busy):
                if clock() - answered_at > BLIP_SECONDS:
                    raise
                progressed_at = clock()  # for all that is known
            else:
                answered_at = clock()
                bar.update(task, completed=model["progress"], description=f"{name}: {_summary(model)}")
                patience = PLACING_SECONDS if model["state_message"] == "waiting to be placed" else SETTLE_SECONDS
                if clock() - max(progressed_at, disturbed_at) > patience:
                    break
            sleep(_POLL_SECONDS)
    if model["state"] != "degraded":
        raise GpudError(f"{_summary(model)}\ngpud keeps trying; `gpud remove {name}` gives up.")
    return model


def _summary(model: Record) -> str:
    return str(model["state_message"] or model["state"])


def _fetch(client: Client, model: Record) -> Record:
    """The controller deletes a model whose files turn out to be unusable, and says why in the event."""
    try:
        found: Record = client.call("GET", path_of("models", model["name"]))
    except NotFound:
        events = client.call("GET", "/api/v1/events", last=1000)["items"]
        causes = [e["message"] for e in events if e["type"] == "model.deleted" and e["subject"] == model["id"]]
        raise GpudError(causes[0] if any(causes) else f"{model['name']} was removed meanwhile") from None
    return found


def _is_progressing(client: Client, model: Record) -> bool:
    if model["state"] != "degraded":
        return model["state"] in ("loading", "unknown")  # the second ends within a few heartbeats
    return bool(model["experts"]["loading"] or list_all(client, "instances", model=model["name"], state="starting"))


def _misses_a_worker(client: Client, model: Record, asked_at: datetime) -> bool:
    """Whether one that the model may use is away, and was still there shortly before the command."""
    for state in ("not_ready", "unreachable"):
        for worker in list_all(client, "workers", state=state, cluster=model["cluster"]):
            if worker["heartbeat_at"] and model["worker_selector"].items() <= worker["labels"].items():
                silent_for = asked_at - datetime.fromisoformat(worker["heartbeat_at"])
                if silent_for.total_seconds() < BLIP_SECONDS:
                    return True
    return False
