"""Lending pauses while it clearly loses."""

from gpud.experts.relief import FIRST_PAUSE, ReliefWatch


def run(watch, spent, alone, now=0.0):
    for _ in range(5000):
        if not watch.is_paused(now):
            watch.note(spent, alone, now)


def test_a_gain_a_slight_loss_or_one_stall_pauses_nothing():
    watch = ReliefWatch()
    for spent in (6e-4, 1.2e-3):
        watch.note(5.0, 1e-3, 0.0)
        run(watch, spent, 1e-3)
    assert not watch.is_paused(0.0)


def test_a_lasting_loss_brings_longer_and_longer_pauses_until_lending_pays_again():
    watch = ReliefWatch()
    run(watch, 4e-3, 1e-3)
    assert watch.is_paused(FIRST_PAUSE - 1) and not watch.is_paused(FIRST_PAUSE)
    run(watch, 4e-3, 1e-3, now=100)
    assert watch.is_paused(100 + FIRST_PAUSE)
    run(watch, 6e-4, 1e-3, now=200)
    run(watch, 4e-3, 1e-3, now=200)
    assert watch.is_paused(200) and not watch.is_paused(200 + FIRST_PAUSE)
