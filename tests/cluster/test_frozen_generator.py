import pytest

from tests.bench.test_failures import ENDLESS, SMALL, begin, failure
from tests.support.cluster import WHOLE, Pool
from tests.support.daemons import wait_for
from tests.support.engines import alive


@pytest.mark.slow
def test_a_benchmark_whose_generator_is_frozen_ends_and_the_next_one_runs(daemons):
    pool = Pool(daemons)
    pool.join(a=WHOLE)
    pool.deploy()
    generator = begin(pool, "frozen", ENDLESS)
    generator.suspend()
    pool.controller.call("POST", "/api/v1/benchmarks", {"name": "next"} | SMALL)
    assert failure(pool, "frozen") == "the load generator stood still for 20 s"
    wait_for(lambda: not alive(generator.pid))
    assert pool.controller.wait_state("benchmarks", "next", "completed", "error")["request_successful"] == 3
