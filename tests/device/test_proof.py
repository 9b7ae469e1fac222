"""A GPU's trials: right kernels pass them, and a stand-in that computes wrongly fails the load."""

import re

import numpy as np
import pytest

from gpud.device.cuda import proof
from gpud.device.cuda.launch import Buffer
from gpud.device.cuda.proof import ProvenDevice
from gpud.device.interface import ExpertTable, Linear
from gpud.device.samples import random_memory
from gpud.device.streams import Mixing
from gpud.errors import GpudError
from gpud.formats.format import DTYPES
from gpud.formats.matrix import Matrix, Stack
from tests.device.test_decoder import build
from tests.support.daemons import DEVICE
from tests.support.interpreter import Interpreter
from tests.support.matrices import PANELS, mlp_layout

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="a real GPU takes its trials in every other test")
FOUR, SIX = PANELS["4 bits"], PANELS["6 bits"]


class Wrong(Interpreter):
    """Multiplies the last row that one kernel writes by `factor`, if that kernel writes at least so many `rows`."""

    def __init__(self, kernel=None, rows=1, factor=1.1, written=-1):
        super().__init__()
        self.fault, self.launched, self._written = (kernel, rows, factor), [], written

    def run(self, variant, grid, *arguments):
        super().run(variant, grid, *arguments)
        self.launched.append(variant.kernel.__name__)
        kernel, rows, factor = self.fault
        out = [argument for argument in arguments if isinstance(argument, Buffer)][self._written]
        if self.launched[-1] == kernel and out.shape[0] >= rows:
            (values,) = self.read(out)
            values[-1] *= factor
            self.write(values, out.address)


def multiply(device, form=FOUR):
    stack = Stack((Matrix(form, 16, 256),))
    memory = random_memory(np.random.default_rng(0), stack.matrices)
    return device.linear(device.upload(np.ones((1, 256), np.float32)), Linear(stack, device.upload(memory)))


def load(checkpoint, driver):
    device = ProvenDevice("cuda:0", driver)
    decoder, store = build(checkpoint, device)
    decoder.limits = decoder.limits._replace(step_tokens=1)  # the trials come with the first step
    decoder._graphs.forms.clear()  # which have a trial of their own
    store.warm_up(device)
    decoder.warm_up()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (("vector_panels", 1, 1.1), "1 token(s), a result is 10% off"),
        (("vector_panels", 1, np.nan), "1 token(s), a result is not a finite number"),
        (("linear", 2, 1.1), "5 token(s), a result is 10% off"),
        pytest.param(("linear", 100, 1.1), "140 token(s), a result is 10% off", marks=pytest.mark.slow),
    ],
)
def test_a_wrong_product_is_refused_every_time_with_its_cause(fault, cause):
    device = ProvenDevice("cuda:0", Wrong(*fault))
    for _ in range(2):
        with pytest.raises(GpudError, match=r"cuda:0 \(sm_90\) computes 4 bits products wrongly.*" + re.escape(cause)):
            multiply(device)


def test_each_format_is_tried_once(monkeypatch):
    monkeypatch.setattr(proof, "TOKENS", (1,))
    device = ProvenDevice("cuda:0", driver := Wrong())
    for form, products in ((FOUR, 2), (FOUR, 3), (PANELS["8 bits"], 5)):
        multiply(device, form)
        assert driver.launched.count("vector_panels") == products


@pytest.mark.slow
def test_wrong_experts_are_named_by_their_formats():
    device = ProvenDevice("cuda:0", Wrong("sum_parts"))
    inputs = map(device.upload, (np.zeros((1, 256), np.float32), np.int32([[-1]]), np.float32([[0]])))
    table = ExpertTable(device.upload(np.zeros(1, np.int64)), mlp_layout(256, 256, FOUR, down=SIX))
    with pytest.raises(GpudError, match="computes 4 bits and 6 bits experts wrongly"):
        device.experts(*inputs, table)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("checkpoint", "kernel", "what"),
    [
        ("qwen3_moe", "merge", "attention"),
        ("deepseek_v3", "head_linear", "latent attention"),
        ("qwen3_moe", "vector_outer", r"\w+ experts"),
    ],
)
def test_a_wrong_kernel_fails_the_load(monkeypatch, checkpoint, kernel, what):
    monkeypatch.setattr(proof, "TOKENS", (5,) if "attention" in what else (1,))
    with pytest.raises(GpudError, match=f"computes {what} wrongly"):
        load(checkpoint, Wrong(kernel))


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", ["olmoe", "gpt_oss_mxfp4", "deepseek_v3"])
def test_right_kernels_pass_with_room_to_spare(monkeypatch, checkpoint):
    monkeypatch.setattr(proof, "TOLERANCE", proof.TOLERANCE / 3)
    monkeypatch.setattr(proof, "TOKENS", (5, 140))
    load(checkpoint, driver := Wrong())
    assert {"attend", "expert_product", "linear"} <= set(driver.launched)


@pytest.mark.slow
def test_sparse_attention_is_tried_before_a_layer_gets_it():
    ProvenDevice("cuda:0", Wrong()).sparse()
    with pytest.raises(GpudError, match="computes sparse attention wrongly"):
        ProvenDevice("cuda:0", Wrong("attend_picked")).sparse()


def use_streams(device):
    """Each operation once, with 3 streams of 20 numbers."""
    streams, float32 = device.streams(), np.dtype(np.float32)
    wide, narrow, logits = (device.upload(np.ones((1, width), float32)) for width in (60, 20, 15))
    vector = device.upload(np.ones(15, float32))
    streams.silu(logits, 12, DTYPES["BF16"])
    streams.write(wide, narrow, streams.read_gated(wide, wide, logits, 3, DTYPES["BF16"])[1])
    streams.write(wide, narrow, streams.read_mixed(wide, logits, Mixing(3, vector, vector, 20, 1e-6, 1e-6))[1])
    streams.read_mixed(wide, device.upload(np.ones((1, 3), float32)), Mixing(3, vector, vector, 20, 1e-6, 1e-6))
    streams.write(wide, wide, None)
    streams.match(wide, wide, narrow, 3)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["silu", "read_gated", "write_streams", "read_mixed", "match"])
def test_a_wrong_kernel_of_the_residual_streams_is_refused(kernel):
    with pytest.raises(GpudError, match="residual streams wrongly"):
        use_streams(ProvenDevice("cuda:0", Wrong(kernel, written=0 if kernel == "write_streams" else -1)))


@pytest.mark.slow
def test_right_kernels_of_the_residual_streams_pass_with_room_to_spare(monkeypatch):
    monkeypatch.setattr(proof, "TOLERANCE", proof.TOLERANCE / 3)
    use_streams(ProvenDevice("cuda:0", driver := Wrong()))
    assert driver.launched.count("write_streams") == 2 * 3
