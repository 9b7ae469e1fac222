"""Further names of models. Names and aliases share one space, so each means one model at every moment."""

from gpud.control.decide import views
from gpud.control.decide.rows import ModelRow
from gpud.control.state import ClusterState
from gpud.errors import Conflict, Invalid

_SERVING = ("ready", "degraded")


def check_names_are_free(state: ClusterState, model: ModelRow) -> None:
    """For a new model. It serves nothing yet, so it takes no alias from one that may."""
    _check_aliases_name_no_model(state, model)
    for other in state.store.models.listed():
        if model.name in other.aliases:
            raise Conflict(f"name: {model.name!r} is an alias of {other.name}; choose another, or remove that alias")
        if taken := _shared(model, other):
            advice = f"deploy without it, and move it with `gpud alias set {taken[0]} {model.name}` once that is ready"
            raise Conflict(f"aliases: {taken[0]!r} belongs to {other.name}; {advice}")


def take_aliases(state: ClusterState, model: ModelRow) -> None:
    """Other models lose those that `model` is to have. In one transaction with its change, this is a move."""
    _check_aliases_name_no_model(state, model)
    for other in state.store.models.listed():
        if other.id != model.id and (taken := _shared(model, other)):
            if (condition := _state_of(state, model)) not in _SERVING and _state_of(state, other) in _SERVING:
                raise Conflict(
                    f"aliases: {other.name} answers for {taken[0]!r}, and {model.name} is {condition}, so requests "
                    f"would fail; wait until it is ready, or first remove the alias from {other.name}"
                )
            state.store.models.change(other, aliases=[alias for alias in other.aliases if alias not in taken])


def _check_aliases_name_no_model(state: ClusterState, model: ModelRow) -> None:
    for place, alias in enumerate(model.aliases):
        if alias in model.aliases[:place]:
            raise Invalid(f"aliases: {alias!r} is given twice")
        if alias == model.name or alias in state.store.models.by_name:
            raise Conflict(f"aliases: {alias!r} is the name of a model; choose another")


def _shared(model: ModelRow, other: ModelRow) -> list[str]:
    return [alias for alias in model.aliases if alias in other.aliases]


def _state_of(state: ClusterState, model: ModelRow) -> str:
    return views.model(state.world(), state.notes(), model).state
