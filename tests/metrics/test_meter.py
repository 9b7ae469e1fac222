from gpud.engine.meter import Meter, Stopwatch


def test_the_first_token_is_timed_from_the_start_and_the_others_from_the_one_before():
    meter = Meter(iter([10, 12, 12.25, 13]).__next__)
    stopwatch = Stopwatch(meter)
    for _ in range(3):
        stopwatch.tick()
    assert meter.registry.get_sample_value("gpud_time_to_first_token_seconds_sum") == 2
    assert meter.registry.get_sample_value("gpud_inter_token_latency_seconds_sum") == 1
    assert meter.registry.get_sample_value("gpud_inter_token_latency_seconds_bucket", {"le": "0.25"}) == 1
