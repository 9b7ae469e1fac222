import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from tests.support.daemons import FORWARD_TOLERANCE, expected

CASE = expected("mixtral")["forward"]
PATH = f"/api/v1/models/mixtral/layers/{CASE['layer']}/forward"
BINARY = {"Content-Type": "application/octet-stream"}
ONE = {"hidden_states": [[0.5] * 64], "topk_ids": [[0, 7]], "topk_weights": [[0.5, 0.5]]}


def packed(case, floats=np.float32, integers=np.int64):
    return safetensors.numpy.save({key: np.array(case[key], integers if "ids" in key else floats) for key in ONE})


@pytest.mark.parametrize(
    ("floats", "integers"), [(np.float32, np.int32), (ml_dtypes.bfloat16, np.int64), (np.float64, np.uint8)]
)
def test_safetensors_in_and_out(served, floats, integers):
    reply = served.post(PATH, data=packed(CASE, floats, integers), headers=BINARY)
    output = safetensors.numpy.load(reply.content)["output"]
    assert np.linalg.norm(output - CASE["output"]) <= FORWARD_TOLERANCE * np.linalg.norm(CASE["output"])


def test_no_tokens_give_no_rows(served):
    empty = {key: np.array(value)[:0] for key, value in ONE.items()}
    reply = served.post(PATH, data=packed(empty), headers=BINARY)
    assert safetensors.numpy.load(reply.content)["output"].shape == (0, 64)


def test_an_expert_named_twice_counts_twice(served):
    twice = served.call("POST", PATH, ONE | {"topk_ids": [[3, 3]]})["output"]
    once = served.call("POST", PATH, ONE | {"topk_ids": [[3]], "topk_weights": [[1]]})["output"]
    assert np.any(once) and np.allclose(twice, once, atol=1e-5)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (ONE | {"topk_ids": [[0, 8]]}, "expert id 8 is out of range"),
        (ONE | {"topk_ids": [[-1, 2**32]]}, "expert id -1 is out of range"),
        (ONE | {"topk_ids": [[0.5, 1]]}, "topk_ids"),
        (ONE | {"topk_ids": [[]], "topk_weights": [[]]}, "topk_ids has shape"),
        (ONE | {"hidden_states": [[1.0] * 63]}, "must be [tokens, 64]"),
        (ONE | {"hidden_states": [[1.0] * 64, [1.0]]}, "rows differ"),
        (ONE | {"hidden_states": [[1e39] * 64]}, "hidden_states has values that are not finite"),
        (ONE | {"hidden_states": [[1e30] * 64]}, "the output has values that are not finite"),
        (ONE | {"topk_weights": [[1.0]]}, "topk_weights has shape"),
        (packed(ONE)[:-1], "not a safetensors file"),
        (packed(ONE, integers=np.float32), "topk_ids has dtype F32"),
        (packed(ONE | {"topk_ids": [0, 7]}), "two dimensions"),
        (packed(ONE | {"topk_ids": [[0, 2**63]]}, integers=np.uint64), "out of range"),
        (safetensors.numpy.save({"x": np.zeros(1)}), "but has x"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_cause(served, body, cause):
    reply = served.post(PATH, data=body, headers=BINARY) if isinstance(body, bytes) else served.post(PATH, body)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]
    served.check_forward("mixtral", CASE)


def test_an_unknown_layer_or_model_is_named(served):
    for path, cause in (("mixtral/layers/2", "layer 2"), ("absent/layers/0", "absent")):
        reply = served.post(f"/api/v1/models/{path}/forward", ONE)
        assert reply.status_code == 404 and cause in reply.json()["error"]["message"]
