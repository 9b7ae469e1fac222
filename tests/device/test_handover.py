"""Recordings in segments, and what passes between a device and the host at their ends."""

import numpy as np
import pytest

from gpud.device.batch import Run
from gpud.device.cuda.device import CudaDevice
from gpud.device.interface import ExpertTable, Phase, Routing
from gpud.formats.format import DTYPES
from tests.support.daemons import CHECKPOINTS
from tests.support.decoders import Model
from tests.support.idle_cupy import Stream, idle_driver


def wait(device):
    if device.is_gpu:
        device.mark()()


@pytest.mark.parametrize("hidden", [7, 1100])
def test_the_pairs_that_a_device_lacks_reach_the_host_and_their_sums_come_back(device, hidden):
    rng, dtype = np.random.default_rng(0), DTYPES["BF16" if device.is_gpu else "F32"]
    x, start = (rng.standard_normal((4, hidden), np.float32) for _ in range(2))
    ids, weights = np.int32([[0, 2, 1], [0, 2, 3], [1, 4, 0], [-1, -1, -1]]), rng.random((4, 3), np.float32)
    table = ExpertTable(device.upload(np.int64([64, 0, 2**40, 128, 0])), None)
    inputs, total = [device.upload(array) for array in (x.astype(dtype), ids, weights)], device.upload(start)
    recorder, handover = device.recorder(), device.handover(6, hidden, 4)

    def work():
        device.add(total, total)
        pairs = handover.send(*inputs, table)
        recorder.cut()
        add = handover.receive(total, inputs[1], table)
        device.add(total, total)
        return pairs, add

    (pairs, add), replay = recorder.record(work)
    replay(0, 1)
    wait(device)
    assert np.array_equal(pairs.ids, ids) and np.array_equal(pairs.weights, weights)
    assert np.array_equal(pairs.x[::2], x[::2].astype(dtype))
    add(sums := x[:3] * np.float32([[1], [0], [3]]))
    replay(1, 2)
    assert np.array_equal(device.download(total), 2 * (2 * start + np.pad(sums, ((0, 1), (0, 0)))))


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_gpu_takes_nothing_for_a_token_whose_experts_it_has(device):
    table, ids = ExpertTable(device.upload(np.int64([64, 0])), None), device.upload(np.int32([[0], [1], [-1]]))
    recorder, handover, total = device.recorder(), device.handover(3, 4, 1), device.upload(np.ones((3, 4), np.float32))
    add, replay = recorder.record(lambda: handover.receive(total, ids, table))
    add(np.full((3, 4), 5, np.float32))  # as an earlier layer may have left it
    replay(0, 1)
    assert device.download(total)[:, 0].tolist() == [1, 6, 1]


def test_padding_is_routed_nowhere_and_not_counted(device):
    logits, tally = device.upload(np.float32([[1, 3, 2]] * 3)), device.upload(np.zeros(3, np.int64))
    ids, _ = device.route(logits, Routing(2), tally=tally, real_rows=device.upload(np.int32([2])))
    assert device.download(ids).tolist() == [[1, 2], [1, 2], [-1, -1]]
    assert device.download(tally).tolist() == [0, 2, 2]


def test_a_split_layer_takes_two_graphs_and_one_wait_that_leaves_out_its_own_experts(monkeypatch):
    """With the real driver."""
    model = Model(CudaDevice("cuda:0", idle_driver()), CHECKPOINTS / "qwen3_moe")
    monkeypatch.setattr(Stream, "log", log := [])
    model.router.while_waiting = lambda moe_index: log.append("host")
    runs = [Run([0], 0, np.zeros(1, np.int32), Phase.DECODE)]
    for held, expected in (
        (model.all, "graph"),
        (model.all[::2], "graph event graph wait host " * 2 + "graph"),
        (model.all[: model.spec.experts], "graph graph graph event graph wait host graph"),
    ):
        model.hold(held)
        log.clear()
        model.decoder.step(runs)
        assert log == expected.split()
