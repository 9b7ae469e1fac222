"""The operations on several residual streams, against their definitions in float64."""

import numpy as np
import pytest

from gpud.device.streams import Mixing
from tests.device.test_sparse import F32, noise

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("count", [3, 4])]
TOKENS, HIDDEN = 3, 530


def sigmoid(x):
    return 1 / (1 + np.exp(-x.astype(float)))


def up(device, *arrays):
    return [device.upload(array.reshape(TOKENS, -1)) for array in arrays]


def check(device, found, wanted):
    np.testing.assert_allclose(device.download(found), wanted.reshape(TOKENS, -1), atol=1e-4)


def test_a_result_is_written_to_each_stream(device, count):
    streams, delta, weights = noise(TOKENS, count, HIDDEN), noise(TOKENS, 1, HIDDEN), noise(TOKENS, 1 + count, count)
    weighted = weights[:, 0, :, None] * delta
    for given, wanted in (
        (None, streams + delta),
        (weights[:, 0], streams + weighted),
        (weights, weights[:, 1:].swapaxes(1, 2) @ streams + weighted),
    ):
        target, added = up(device, streams, delta)
        device.streams().write(target, added, None if given is None else up(device, given)[0])
        check(device, target, wanted)


def test_gated_reading(device, count):
    streams, gates, logits = noise(TOKENS, count, HIDDEN), noise(TOKENS, count * HIDDEN), noise(TOKENS, 11)
    mixed, weights = device.streams().read_gated(*up(device, streams, gates, logits), count, F32)
    check(device, mixed, (streams * sigmoid(gates).reshape(streams.shape)).sum(1))
    check(device, weights, 2 * sigmoid(logits[:, -count:]))
    check(device, device.streams().silu(*up(device, logits), 7, F32), (logits * sigmoid(logits))[:, :7])


def test_mixed_reading(device, count):
    streams, raw = 2 * noise(TOKENS, count, HIDDEN), 3 * noise(TOKENS, (2 + count) * count)
    scales, biases = noise(2, raw.shape[1])
    mixing = Mixing(count, device.upload(scales), device.upload(biases), 3, 0.01, 0.5)
    logits = raw / np.sqrt((streams**2).mean((1, 2))[:, None] + 0.5) * scales + biases
    carried = np.exp(logits[:, 2 * count :].reshape(TOKENS, count, count))
    carried = carried / carried.sum(2, keepdims=True) + 0.01
    for axis in (1, 2, 1, 2, 1):
        carried /= carried.sum(axis, keepdims=True) + 0.01
    for given in (raw[:, :count], raw):
        mixed, weights = device.streams().read_mixed(*up(device, streams, given), mixing)
        check(device, mixed, ((sigmoid(logits[:, :count, None]) + 0.01) * streams).sum(1))
    check(device, weights, np.hstack([2 * sigmoid(logits[:, count : 2 * count]), carried.reshape(TOKENS, -1)]))


def test_values_are_gated_by_how_keys_match_queries(device, count):
    (keys, queries), values = noise(2, TOKENS, count, HIDDEN), noise(TOKENS, 1, HIDDEN)
    products = (keys * queries).sum(2, keepdims=True) / np.sqrt(HIDDEN)
    wanted = sigmoid(np.sign(products) * np.sqrt(abs(products))) * values
    check(device, device.streams().match(*up(device, keys, queries, values), count), wanted)
