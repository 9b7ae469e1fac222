from types import SimpleNamespace

from gpud.worker.trials import TRIAL_SECONDS, Trials


def test_suspects_go_one_at_a_time_the_shortest_first_and_none_holds_up_the_rest_for_long():
    clock = SimpleNamespace(now=0.0)
    trials, sizes = Trials(lambda: clock.now), {"long": 900, "short": 5, "gone": 1}

    def begin_each():
        return [name for name, size in list(sizes.items()) if trials.begin(name, size, 0) and sizes.pop(name)]

    assert trials.begin("first", 100, 0) and begin_each() == []
    del sizes["gone"]
    trials.end("gone")
    assert begin_each() == [] and trials.current == "first"
    trials.end("first")
    assert begin_each() == ["short"] and begin_each() == []
    clock.now += TRIAL_SECONDS
    assert begin_each() == ["long"]
    trials.end("short")
    assert trials.current == "long"
