"""The operations of layers with a recurrent state, against their definitions in float64."""

import numpy as np
import pytest

from gpud.device.batch import Packer, Run, StateSlots
from gpud.device.interface import Phase, padded_head
from gpud.device.recurrence import Columns, Convolution, Gate, HeadColumns, Scan, blocks_of

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)], indirect=True)
F32, PAGES = np.dtype(np.float32), np.zeros(4, np.int32)


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def sigmoid(x):
    return 1 / (1 + np.exp(-x.astype(float)))


def columns_on(device, runs):
    starts, block = blocks_of(runs)
    return Columns(device.upload(starts), block), np.concatenate([np.arange(at, at + count) for at, count in runs])


def check_steps(device, operation, x, wanted):
    """One sequence in chunks, and two that go on from states which it saved. Nothing may change a bit."""

    def step(*parts):
        phase = Phase.DECODE if all(end - start == 1 for start, end, _ in parts) else Phase.PREFILL
        runs = [Run([0] * (end - start), start, PAGES, phase, state=slots) for start, end, slots in parts]
        packer, rows = Packer([0.0], 1.0), np.concatenate([np.arange(start, end) for start, end, _ in parts])
        batch = packer.unpack(device, device.upload(packer.pack(runs)), runs)
        return rows, device.download(operation(x[rows], batch))

    _, whole = step((0, 23, StateSlots(0, 0, 1, 2)))
    np.testing.assert_allclose(whole, wanted, atol=1e-4, rtol=1e-4)
    for parts in (
        [(0, 1, StateSlots(1, 0)), (2, 21, StateSlots(1, 2, 3, 19))],
        [(21, 22, StateSlots(3, 4)), (1, 2, StateSlots(0, 0, 1, 1))],
        [(2, 5, StateSlots(0, 0, 3, 1)), (22, 23, StateSlots(4, 4)), (2, 4, StateSlots(1, 2))],
        [(3, 6, StateSlots(3, 3)), (5, 7, StateSlots(0, 0))],
    ):
        rows, found = step(*parts)
        np.testing.assert_allclose(found, whole[rows], rtol=0, atol=0 if device.name == "cpu" else 1e-6)


@pytest.mark.parametrize(("count", "dilation", "biased"), [(4, 1, False), (2, 1, True), (4, 3, True)])
def test_convolution(device, count, dilation, biased):
    (columns, picked), ops = columns_on(device, [(80, 70), (3, 70), (150, 70)]), device.recurrence()
    x, taps, bias, reach = noise(23, 222), noise(count, 210), noise(210), (count - 1) * dilation
    padded = np.pad(x[:, picked], ((reach, 0), (0, 0)))
    total = sum(taps[n] * padded[n * dilation :][:23] for n in range(count)) + (bias if biased else 0)
    history = ops.states(5, reach, 210)
    convolution = Convolution(columns, device.upload(taps), device.upload(bias) if biased else None, history, dilation)
    check_steps(device, lambda x, batch: ops.convolve(device.upload(x), convolution, batch), x, total * sigmoid(total))
    np.testing.assert_array_equal(device.download(ops.pick(device.upload(x), columns)), x[:, picked])


@pytest.mark.parametrize(("delta_rule", "key", "value"), [(True, 20, 36), (False, 16, 7)])
def test_scan(device, delta_rule, key, value):
    ops, channels = device.recurrence(), 2 * key + 2 * value
    heads = [HeadColumns(0, key, 2 * key + n * value, 3 - n, n) for n in range(2)]
    x, rates = noise(23, channels + 4), np.array([[-0.2, 0.5, 0.7], [-30, -7, 0]], np.float32)
    wanted = np.zeros((23, 2, value))
    for n, (head, (rate, step_bias, skip)) in enumerate(zip(heads, rates, strict=True)):
        matrix = np.zeros((key, value))
        for t, row in enumerate(x.astype(float)):
            q, k, v, raw = row[:key], row[key : 2 * key], row[head.value :][:value], row[channels:]
            step = np.logaddexp(0, raw[head.step] + step_bias)
            matrix *= np.exp(rate * step)
            if delta_rule:
                q, k = q / np.sqrt((q @ q + 1e-6) * key), k / np.sqrt(k @ k + 1e-6)
            matrix += np.outer(k, sigmoid(raw[head.strength]) * (v - k @ matrix) if delta_rule else step * v)
            wanted[t, n] = q @ matrix + skip * v
    matrices = ops.states(5, 2, key, padded_head(value))
    scan = Scan(device.upload(np.array(heads, np.int32)), device.upload(rates), 1, key, value, delta_rule, matrices)

    def operation(x, batch):
        return ops.scan(device.upload(x[:, :channels]), device.upload(x[:, channels:]), scan, batch)

    check_steps(device, operation, x, wanted.reshape(23, -1))


@pytest.mark.parametrize(("is_sigmoid", "norm"), [(True, None), (False, "first"), (True, "first"), (False, "last")])
def test_gate(device, is_sigmoid, norm):
    columns, picked = columns_on(device, [(50, 30), (5, 30)])
    x, projected, gain = noise(18, 60), noise(18, 90), noise(60)
    wanted = x * sigmoid(projected[:, picked]) * (1 if is_sigmoid else projected[:, picked])
    if norm:
        squares = np.square(x if norm == "first" else wanted).reshape(18, 3, 20).mean(-1).repeat(20, 1)
        wanted = wanted * gain / np.sqrt(squares + 0.1)
    gate = Gate(columns, 20, is_sigmoid, device.upload(gain) if norm else None, norm == "first", 0.1)
    found = device.recurrence().gate(device.upload(x), device.upload(projected), gate, F32)
    np.testing.assert_allclose(device.download(found), wanted, atol=1e-4, rtol=1e-4)
