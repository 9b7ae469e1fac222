"""What Gemma 4 and sliding windows add to the kernels, on each device."""

import dataclasses

import numpy as np
import pytest

from gpud.device.batch import Packer, Run
from gpud.device.cuda import reference
from gpud.device.interface import AttentionParameters, Phase, Routing

RNG = np.random.default_rng(0)


def test_scaled_sums_and_capped_logits(device):
    x, delta = 40 * RNG.standard_normal((2, 3, 6001), np.float32)
    x[0, :2] = 1e30, -1e30
    total = device.add(device.upload(x), device.upload(delta), -0.7)
    np.testing.assert_allclose(device.download(total), x - 0.7 * delta, rtol=1e-6, atol=1e-4)
    capped = device.download(device.soft_cap(total, 30.0))
    np.testing.assert_allclose(capped, 30 * np.tanh((x - 0.7 * delta) / 30), atol=1e-3)


def test_each_experts_scale_multiplies_its_normalised_weight(device):
    logits, scales = RNG.standard_normal((3, 11), np.float32), RNG.uniform(0.5, 2, 11).astype(np.float32)
    found = device.route(device.upload(logits), Routing(4, normalise=True), scales=device.upload(scales))
    ids, weights = map(device.download, found)
    assert (ids == np.argsort(-logits)[:, :4]).all()
    shares = np.exp(np.take_along_axis(logits, ids, 1))
    np.testing.assert_allclose(weights, shares / shares.sum(1, keepdims=True) * scales[ids], rtol=1e-4)


@pytest.mark.slow
def test_normalised_values_of_512_numbers(device):
    check_attention(device, 512, window=0, later_pages=[1, 0])


@pytest.mark.slow
def test_a_page_behind_the_window_is_not_read(device):
    check_attention(device, 24, window=4, later_pages=[2, 0])


def check_attention(device, depth, window, later_pages):
    """A prompt on pages 1 and 0, and then a token. Page 2 is full of NaN."""
    gain, frequencies = RNG.uniform(0.5, 1.5, depth).astype(np.float32), np.geomspace(1, 0.01, depth // 2)
    on_host = AttentionParameters(2, 1, depth, depth**-0.5, window, np.inf, gain, gain, 1e-6, v_norm=gain)
    layer = dataclasses.replace(on_host, **dict.fromkeys(("q_norm", "k_norm", "v_norm"), device.upload(gain)))
    cache, packer = device.cache(3, 1, depth, np.dtype(np.float16)), Packer(frequencies.tolist(), 1.0)

    def attend(rows, start, pages, phase):
        runs = [Run([0] * len(rows), start, np.array(pages, np.int32), phase)]
        batch = packer.unpack(device, device.upload(packer.pack(runs)), runs)
        return device.download(device.attend(device.upload(rows), layer, cache, batch)).astype(np.float32)

    qkv = 3 * RNG.standard_normal((37, 4 * depth), np.float32)
    if 2 in later_pages:
        with np.errstate(invalid="ignore"):
            attend(np.full_like(qkv[:32], np.nan), 0, [2], Phase.PREFILL)
    found = [attend(qkv[:36], 0, [1, 0], Phase.PREFILL), attend(qkv[36:], 36, later_pages, Phase.DECODE)]
    np.testing.assert_allclose(np.concatenate(found), reference.attention(qkv, on_host, frequencies), atol=0.02)
