"""Settings for Hypothesis: the same examples on every run, and no verdict on how long they take."""

from hypothesis import HealthCheck, settings

STEADY = settings(derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow])
