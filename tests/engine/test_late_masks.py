"""The batcher with constrained sequences, whose readers may be slow to say which tokens can come next."""

import numpy as np

from tests.engine.test_batcher import Rig, continued, received


def only(token):
    return np.frombuffer((1 << token).to_bytes(8, "little"), np.uint32)


def constrained(rig, prompt, count, first):
    group = rig.submit(prompt, count)
    (sequence,) = group.sequences
    sequence.is_constrained, sequence.mask = True, only(first)
    return group, sequence


def test_a_mask_that_is_late_holds_up_only_its_own_request():
    rig = Rig()
    (slow, sequence), free = constrained(rig, [1], 3, first=40), rig.submit([2], 9)
    for _ in range(9):
        rig.batcher.step()
    assert received(free) == continued([2], 9) and received(slow) == [40]
    for token in (7, 8):
        rig.batcher.allow(sequence, only(token))
        rig.batcher.step()
    assert received(slow) == [7, 8]
    assert sum(count for step in rig.steps for _, count in step) == 9 + 3  # no row was computed twice
    rig.finish()


def test_a_request_whose_mask_is_late_gives_way_and_goes_on_afterwards():
    rig = Rig(sequences=1, seconds_per_look=1)
    (slow, sequence), other = constrained(rig, [1], 2, first=40), rig.submit([2], 5)
    for _ in range(20):
        rig.batcher.step()
    assert received(other) == continued([2], 5)
    rig.batcher.allow(sequence, only(7))
    rig.finish()
    assert received(slow) == [40, 7]
