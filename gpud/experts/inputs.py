"""A call on one layer's experts from outside, by the `forward` route or the Python client. Nothing in it is trusted."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from gpud.errors import Invalid, NotFound
from gpud.experts.router import Router


def row_of(model: str, layers: Sequence[int], layer: int) -> int:
    """Which of the MoE `layers` the checkpoint's `layer` is."""
    if not isinstance(layer, int | np.integer):
        raise Invalid(f"layer must be an integer, not {layer!r}")
    if layer not in layers:
        raise NotFound(f"layer {layer} of {model} has no experts; these have: {', '.join(map(str, layers))}")
    return layers.index(layer)


def checked_forward(
    router: Router, row: int, hidden_states: ArrayLike, topk_ids: ArrayLike, topk_weights: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the float32 sum [T,H], and how many tokens each of the layer's experts was given [E]."""
    spec = router.store.spec
    x, weights = _finite("hidden_states", hidden_states), _finite("topk_weights", topk_weights)
    ids = _array("topk_ids", topk_ids)
    if x.ndim != 2 or x.shape[1] != spec.hidden:
        raise Invalid(f"hidden_states has shape {list(x.shape)}, but must be [tokens, {spec.hidden}]")
    if ids.ndim != 2 or len(ids) != len(x) or not 0 < ids.shape[1] <= spec.experts:
        raise Invalid(f"topk_ids has shape {list(ids.shape)}, but must be [{len(x)}, 1 to {spec.experts}]")
    if weights.shape != ids.shape:
        raise Invalid(f"topk_weights has shape {list(weights.shape)}, but topk_ids has {list(ids.shape)}")
    if ids.dtype.kind not in "iu":
        raise Invalid(f"topk_ids has dtype {ids.dtype}, but must hold integers")
    if len(wrong := ids[(ids < 0) | (ids >= spec.experts)]):
        raise Invalid(f"topk_ids: expert id {wrong[0]} is out of range; the layer has {spec.experts} experts")
    ids = np.ascontiguousarray(ids, np.int32)
    return _finite("the output", router.forward(row, x, ids, weights)), np.bincount(ids.ravel(), None, spec.experts)


def _array(name: str, values: ArrayLike) -> np.ndarray:
    try:
        return np.asarray(values)
    except ValueError:
        raise Invalid(f"{name}: its rows differ in length") from None


def _finite(name: str, values: ArrayLike) -> np.ndarray:
    array = _array(name, values)
    if array.dtype != np.float32:
        if not np.can_cast(array.dtype, np.float64):
            raise Invalid(f"{name} has dtype {array.dtype}, but must hold real numbers")
        with np.errstate(over="ignore"):
            array = array.astype(np.float32)
    if not np.isfinite(array).all():
        raise Invalid(f"{name} has values that are not finite in float32")
    return np.ascontiguousarray(array)
