import pytest

from gpud.checkpoint.manifest import read_manifest
from gpud.control.placement.footprint import Sizing, measure
from gpud.device.interface import LOGIT_ROWS
from gpud.protocol.wire import InstanceTarget
from gpud.worker.limits import instance_limits
from tests.support.daemons import CHECKPOINTS

MANIFEST = read_manifest(CHECKPOINTS / "qwen3_moe")


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
@pytest.mark.parametrize("context", [32, 256, 2048])
@pytest.mark.parametrize("max_batch", [1, 64, 65, 256])
def test_the_logits_of_a_full_batch_fit_in_the_claim(max_batch, context, device):
    footprint = measure(MANIFEST)
    memory = Sizing(footprint, context).instance_memory(device, context)
    target = InstanceTarget(id=1, name="one", attempt=0, device=device, **memory._asdict())
    limits = instance_limits(target, MANIFEST, max_batch)
    spare_tokens, extra_rows = memory.step_tokens - limits.step_tokens, limits.sequences - LOGIT_ROWS
    assert extra_rows * 4 * MANIFEST.spec.vocab <= spare_tokens * footprint.step_token_bytes
    assert spare_tokens <= (memory.step_tokens // 2 if max_batch > LOGIT_ROWS else 0)
    assert limits.sequences == max_batch or (context < 2048 and LOGIT_ROWS < limits.sequences < max_batch)
