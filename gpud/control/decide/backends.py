"""Which workers can run a model under an outside engine. Each has its own entries, so each is asked. Pure."""

import contextlib
from collections.abc import Iterable

from gpud.control.decide.rows import ExternalPin, ModelRow, WorkerRow
from gpud.errors import Invalid
from gpud.protocol.wire import OWN_BACKENDS, BackendSpec, Format


def backend_specs(workers: Iterable[WorkerRow], model: ModelRow) -> dict[int, BackendSpec]:
    """By worker."""
    checkpoint = model.pinned.checkpoint if isinstance(model.pinned, ExternalPin) else None
    found = {}
    for worker in workers:
        spec = worker.info.backends.get(model.backend)
        if spec and (not checkpoint or checkpoint.format in spec.formats):
            with contextlib.suppress(Invalid):
                spec.arguments(model.backend_parameters, model.env)
                found[worker.id] = spec
    return found


def check(workers: Iterable[WorkerRow], model: ModelRow) -> set[Format]:
    """Raises unless a worker of its cluster would run it. Returns the formats that those take."""
    members = [worker for worker in workers if worker.cluster == model.cluster]
    if not (offering := [worker for worker in members if model.backend in worker.info.backends]):
        names = sorted({name for worker in members for name in worker.info.backends})
        raise Invalid(
            f"backend {model.backend!r} is unknown in cluster {model.cluster}; choose among "
            f"{', '.join([*OWN_BACKENDS, *names])}, or add an entry for it to a worker's config file"
        )
    if model.expert_copies != 1:
        raise Invalid(f"expert_copies: the {model.backend} backend holds its own experts; raise replicas instead")
    if not (specs := backend_specs(offering, model)):
        try:
            offering[0].info.backends[model.backend].arguments(model.backend_parameters, model.env)
        except Invalid as error:
            raise Invalid(f"{error} (backends.{model.backend} of worker {offering[0].name})") from None
    return {kind for spec in specs.values() for kind in spec.formats}
