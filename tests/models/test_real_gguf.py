"""The default model in Q4_K_M, as llama.cpp's own quantiser makes it."""

import json
import shutil
import subprocess

import pytest

from gpud.checkpoint import source
from gpud.checkpoint.manifest import read_manifest
from gpud.engine.text.tokenizer import Tokenizer
from tests.models import test_real_model as original
from tests.support.daemons import DEVICE, GRANITE, Daemons
from tests.support.gguf_files import Converted

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("llama-quantize"), reason="no llama-quantize")]


@pytest.fixture(scope="module")
def checkpoint():
    folder = source.download_config(source.Repository(GRANITE, None))
    source.download_rest(GRANITE, folder, lambda *_: None)
    return folder


@pytest.fixture(scope="module")
def quantised(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    plain, path = Converted(checkpoint).write(folder / "bf16.gguf"), folder / "Q4_K_M.gguf"
    subprocess.run(["llama-quantize", plain, path, "Q4_K_M"], check=True, capture_output=True)
    plain.unlink()
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def granite(quantised, tmp_path_factory):
    with Daemons(tmp_path_factory.mktemp("granite")) as made:
        daemon = made.start(devices=f"{DEVICE}=2GiB")
        daemon.deploy(quantised, name=original.NAME, max_context=2048)
        yield daemon


def test_prompts_have_the_originals_tokens(checkpoint, quantised):
    ours, theirs = (Tokenizer(read_manifest(folder).texts, ()) for folder in (quantised.parent, checkpoint))
    texts = [case["completion"] for case in original.CASES]
    texts += ["x =  12,345\n\n    67 naïve 日本語 🦙<|tool_call|>", json.dumps(original.CASES, indent=2)]
    assert [ours.encode(text) for text in texts] == [theirs.encode(text) for text in texts]
    assert ours.eos_tokens == theirs.eos_tokens


def test_a_chat_ends_by_itself(granite):
    original.test_a_chat_ends_by_itself(granite)


def test_a_tool_call_round_trip(granite):
    original.test_the_openai_client_completes_a_tool_call_round_trip(granite, stream=False)
