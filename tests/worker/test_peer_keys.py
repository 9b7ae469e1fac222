"""Keys that one worker takes from another."""

from msgspec.structs import replace

from gpud.control.fleet.credentials import NEIGHBOURS, credentials_by_worker
from gpud.protocol.seals import peer_token, to_pass_on
from gpud.protocol.wire import Credentials, KeyLimits, Target
from gpud.tokens import INFER, WORKER, lookup_hash
from gpud.worker.peer_keys import with_newest_keys
from tests.support.simulation import worker_row

WORKERS = [replace(worker_row(f"w{n}", {"cpu": 1}), id=n, secret=bytes([n] * 32)) for n in range(1, 101)]


def targets(serial, key, workers=WORKERS[:3]):
    shared = Credentials(guarded=True, roles={key: INFER}, keys={key: KeyLimits(name=key, models=["m"])}, serial=serial)
    credentials = credentials_by_worker(shared, workers)
    return [Target(worker_id=row.id, channel_secret=row.secret, credentials=credentials[row.id]) for row in workers]


def test_the_newest_keys_win_and_can_be_passed_on_again():
    first, second, third = targets(1, "old")[0], targets(2, "newer")[1], targets(3, "newest")[2]
    answers = [to_pass_on(target.credentials) for target in (third, second)]
    assert answers[0].roles == {"newest": INFER}
    taken = with_newest_keys(first, answers)
    assert taken == targets(3, "newest")[0]
    assert with_newest_keys(second, [to_pass_on(taken.credentials)]) == targets(3, "newest")[1]
    assert with_newest_keys(third, [to_pass_on(first.credentials)]) is third


def test_keys_that_the_controller_did_not_seal_count_for_nothing():
    target, honest = targets(2, "held")[0], to_pass_on(targets(3, "new")[1].credentials)
    old = to_pass_on(targets(1, "revoked")[1].credentials)
    altered = [replace(honest, roles={"other": INFER}), replace(old, serial=9), replace(honest, seals={1: "é"})]
    altered.append(replace(honest, keys={"new": KeyLimits(name="new")}))
    assert with_newest_keys(target, altered) is target


def test_in_a_large_fleet_a_worker_knows_a_few_others_and_each_of_them_answers_it():
    by_address = {row.info.address: target for row, target in zip(WORKERS, targets(1, "key", WORKERS), strict=True)}
    for target in by_address.values():
        digest = lookup_hash(peer_token(target.channel_secret))
        roles = [by_address[at].credentials.roles[digest] for at in target.credentials.neighbours.values()]
        assert roles == [WORKER] * NEIGHBOURS
