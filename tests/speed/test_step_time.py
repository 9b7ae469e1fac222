"""The step model, against arithmetic that can be done by hand and against the routers' real division."""

import numpy as np
import pytest
from msgspec.structs import replace

from gpud.checkpoint.manifest import read_manifest
from gpud.experts.division import Division, Holder
from gpud.protocol.speeds import DeviceSpeed, LinkSpeed
from gpud.speed.lending import best_lending
from gpud.speed.picks import typical_picks
from gpud.speed.shares import owners_by_token
from gpud.speed.step_time import StepModel, Teammate, group_layers
from gpud.speed.work import Work, work_of
from tests.support.daemons import CHECKPOINTS

LAYERS, EXPERTS, SIZE = 20, 32, 10**7
WORK = Work(top_k=8, hidden=2048, layers=LAYERS, dense_bytes=4 * 10**8, dense_weights=2 * 10**8)
SPEED = DeviceSpeed(reads=1e10, floats=1e12, integers=1e12)
FAST, FAR, THIN = LinkSpeed(5e-5, 5e9), LinkSpeed(0.05, 5e9), LinkSpeed(5e-5, 1e6)
HOME = Teammate(SPEED, gpu=False, processor="home")
EVERYTHING, LOW = np.ones(EXPERTS, bool), np.arange(EXPERTS) < EXPERTS // 2


def helper(link=FAST, **traits):
    return Teammate(SPEED, False, "helper", link, idle=True)._replace(**traits)


def lending(*holdings, work=WORK):
    members, held = zip(*holdings, strict=True)
    layers = group_layers(np.tile(np.stack(held, -1), (LAYERS, 1, 1)), [SIZE] * LAYERS, work.top_k)
    return best_lending(StepModel(work, members), layers)


ALONE = lending((HOME, EVERYTHING)).outlook


def test_alone_a_token_waits_for_its_weights_and_a_prompt_on_a_slow_multiplier_for_its_products():
    read = WORK.dense_bytes + LAYERS * WORK.top_k * SIZE
    assert ALONE.one_stream.seconds == pytest.approx(read / SPEED.reads, rel=0.03)
    assert ALONE.one_stream.bound[:2] == ("memory", 0)
    prompt = lending((HOME._replace(speed=replace(SPEED, floats=1e10)), EVERYTHING)).outlook.prompt
    assert prompt.seconds == pytest.approx(512 * read / 1e10, rel=0.03)  # bf16 has one operation for each byte
    assert prompt.bound[0] == "arithmetic"


def test_an_equal_helper_with_every_expert_halves_the_experts_time():
    found = lending((HOME, EVERYTHING), (helper(), EVERYTHING))
    experts = LAYERS * WORK.top_k * SIZE / SPEED.reads
    assert found.outlook.one_stream.seconds == pytest.approx(ALONE.one_stream.seconds - experts / 2, rel=0.05)
    one_stream, streams, prompt = found.outlook.gains_over(ALONE)
    assert min(one_stream, streams) > 1.4 and prompt > 1.2  # a prompt here is mostly reading, which both then do


def test_the_instances_worker_gets_less_of_a_prompt_since_it_has_attention_too():
    speed = DeviceSpeed(1e11, 1e11, 1e11)
    plan = lending((HOME._replace(speed=speed), EVERYTHING), (helper(speed=speed), EVERYTHING)).prompts
    attention, experts = 2 * WORK.dense_weights, LAYERS * WORK.top_k * SIZE
    assert plan.weights[0] / plan.weights.sum() == pytest.approx((experts - attention) / (2 * experts), abs=0.02)


def test_copies_divide_a_token_more_evenly_than_fixed_halves_do():
    halves, copies = lending((HOME, LOW), (helper(), ~LOW)), lending((HOME, EVERYTHING), (helper(), EVERYTHING))
    assert ALONE.one_stream.seconds > halves.outlook.one_stream.seconds > 1.1 * copies.outlook.one_stream.seconds


@pytest.mark.parametrize(
    "other", [helper(THIN), helper(processor="home"), helper(idle=False)], ids=["thin", "rival", "busy"]
)
def test_a_copy_that_would_not_help_is_not_called(other):
    found = lending((HOME, EVERYTHING), (other, EVERYTHING))
    assert not found.decoding.borrowers.any() and not found.prompts.borrowers.any()
    assert found.outlook.gains_over(ALONE) == pytest.approx([1, 1, 1])


@pytest.mark.parametrize(("link", "cause"), [(FAR, "link delay"), (THIN, "link rate")])
def test_a_link_that_bounds_a_step_is_named(link, cause):
    assert lending((HOME, LOW), (helper(link), ~LOW)).outlook.one_stream.bound[:2] == (cause, 1)


def test_a_prompt_goes_in_halves_only_where_reading_the_weights_twice_costs_less_than_it_hides():
    def chunks(speed):
        return lending((HOME._replace(speed=speed), ~EVERYTHING), (helper(speed=speed), EVERYTHING)).prompts.chunks

    assert (chunks(DeviceSpeed(1e11, 1e11, 1e11)), chunks(DeviceSpeed(1e9, 1e13, 1e13))) == (2, 1)


@pytest.mark.parametrize("seed", range(5))
def test_it_gives_each_holder_as_many_of_a_tokens_experts_as_a_router_does(seed):
    chance = np.random.default_rng(seed)
    held = np.stack([EVERYTHING, EVERYTHING if seed % 2 else LOW, ~LOW], -1)
    seconds, delays = chance.uniform(0.5, 2, 3), np.array([0, *chance.uniform(0, 2, 2)])
    holders = [Holder(n or None, held[:, n], seconds[n], delays[n]) for n in range(3)]
    ids = typical_picks(EXPERTS, 8).ids[:8].reshape(-1, 8).astype(np.int32)
    shares, _ = Division(holders, EXPERTS, caller=1).divide(ids)
    owners = owners_by_token(ids, held, seconds, delays)
    for share in shares:
        assert np.array_equal((share.ids >= 0).sum(1), (owners == (share.peer or 0)).sum(1))


def test_a_checkpoints_work_counts_its_head_once_and_no_embedding():
    manifest = read_manifest(CHECKPOINTS / "mixtral")
    spec, work = manifest.spec, work_of(manifest)
    routed = spec.expert_count * 3 * spec.hidden * spec.expert_width
    assert work.head_weights == spec.vocab * spec.hidden
    assert work.dense_weights + 2 * work.head_weights + routed == manifest.parameters
    assert work.weights_per_byte * manifest.expert_bytes == pytest.approx(routed)


def test_a_delay_that_one_stream_cannot_afford_is_paid_only_by_several():
    near, far = (lending((HOME, EVERYTHING), (helper(LinkSpeed(delay, 5e9)), EVERYTHING)) for delay in (5e-5, 8e-3))
    assert near.decoding.fewest_streams == 1 < far.decoding.fewest_streams <= 8
    one_stream, streams, _ = far.outlook.gains_over(ALONE)
    assert one_stream == pytest.approx(1) and streams > 1.1
