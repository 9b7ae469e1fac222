"""A step of prompts is computed in halves while other workers are called, and gives what it does in one."""

import numpy as np
import pytest

from gpud.device import open_device
from gpud.device.batch import Run, StateSlots
from gpud.device.interface import CpuOptions, Phase
from gpud.errors import NoLiveCopy
from tests.engine.test_graphs import MODELS, QWEN
from tests.support.daemons import CHECKPOINTS
from tests.support.decoders import LIMITS, Model

PROMPT = np.random.default_rng(0).integers(1, 90, 200).tolist()
PAGES = np.arange(24, dtype=np.int32)


def split_model(*source, overlaps=True, limits=LIMITS):
    model = Model(open_device("cpu", CpuOptions(2)), *source, limits=limits)
    model.hold(model.all[::2])
    model.router.overlaps = overlaps
    return model


def check_halves(*source, saved_after=32, limits=LIMITS):
    """With a decoding sequence and a second prompt beside it. Later steps read all that the halves have left."""
    windows = PAGES[7::-1] if limits.window_pages else None
    long = Run(PROMPT[:150], 0, PAGES[:8], Phase.PREFILL, 100, StateSlots(0, 0, 1, saved_after), window_pages=windows)
    short = Run(PROMPT[170:177], 0, PAGES[8:9], Phase.PREFILL, 1, StateSlots(2, 2))
    decoding = Run([5], 7, PAGES[8:9], Phase.DECODE, 1, StateSlots(2, 2), PROMPT[170:177])
    beside = Run(PROMPT[180:], 0, PAGES[9:10], Phase.PREFILL, 0, StateSlots(3, 3))

    def after(start, slot):
        return long._replace(
            tokens=[6], start=start, logit_rows=1, state=StateSlots(slot, 4), before=PROMPT[start - 7 : start]
        )

    steps = [[short], [decoding, long, beside], [after(150, 0)], [after(saved_after, 1)]]
    in_one, in_halves = (split_model(*source, overlaps=overlaps, limits=limits) for overlaps in (False, True))
    for runs in steps:
        assert np.array_equal(in_halves.logits(runs), in_one.logits(runs))
    assert np.array_equal(in_halves.decoder.tally(), in_one.decoder.tally())
    assert len(in_halves.router.events) > len(in_one.router.events)


@pytest.mark.parametrize("name", MODELS)
def test_halves_change_no_logit(name):
    check_halves(*MODELS[name])


@pytest.mark.parametrize("saved_after", [83, 84, 85, 128])
def test_a_state_is_saved_by_the_half_that_passes_it(saved_after):
    check_halves(*MODELS["recurrent"], saved_after=saved_after)


def test_halves_with_pages_for_a_window():
    check_halves(CHECKPOINTS / "gpt_oss_mxfp4", limits=LIMITS._replace(window_pages=10))


def test_one_half_computes_while_the_other_waits():
    model = split_model(*QWEN)
    model.decoder.step([Run(PROMPT, 0, PAGES, Phase.PREFILL, logit_rows=200)])
    assert [f"{event} {layer}" for event, layer in model.router.events] == [
        *("begin 0", "begin 0", "finish 0", "begin 1", "finish 0", "begin 1", "finish 1", "finish 1")
    ]


def test_a_half_that_fails_gives_up_the_others_calls():
    def fail(moe_index):
        raise NoLiveCopy("gone")

    model = split_model(*QWEN)
    model.router.while_waiting = fail
    with pytest.raises(NoLiveCopy):
        model.decoder.step([Run(PROMPT, 0, PAGES, Phase.PREFILL)])
    assert model.router.events[2:] == [("finish", 0), ("abandon", 0)]
