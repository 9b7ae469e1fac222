"""Properties of gpud's own parsers: what is sound reads back exactly, and anything else is refused, never a crash."""

import contextlib
import copy
import json
import struct

import gguf
import msgspec
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from gpud.bench.sharegpt import read_openings
from gpud.checkpoint.external.checkpoint import read_external
from gpud.checkpoint.external.source import parse_external_source, parse_stored
from gpud.checkpoint.gguf.files import header_of
from gpud.checkpoint.manifest import read_manifest
from gpud.checkpoint.shards import INDEX, SINGLE, read_tensors
from gpud.checkpoint.source import Repository
from gpud.errors import BadCheckpoint, Invalid, Unauthorized
from gpud.experts.channel import messages
from gpud.experts.channel.cipher import Cipher
from gpud.experts.lease import Outline
from gpud.protocol import wire
from gpud.sizes import LARGEST, format_size, parse_size
from tests.support.checkpoints import altered
from tests.support.daemons import CHECKPOINTS
from tests.support.engines import write_gguf
from tests.support.properties import STEADY

quick = settings(STEADY, max_examples=50)
EDGES = [0, 1, -1, 3, 4096, 2**24, 2**31, 2**63, 2**64, 10**400, 1e-320, 1e300, -1e300, float("inf"), "\ud800"]
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.sampled_from(EDGES),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=3),
    max_leaves=4,
)


@st.composite
def edited(draw, document):
    """A JSON document with a few values replaced or removed, at any depth."""
    document = copy.deepcopy(document)
    for _ in range(draw(st.integers(1, 2))):
        holder = document
        while holder:
            key = draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
            if isinstance(holder[key], dict | list) and holder[key] and draw(st.integers(0, 3)):
                holder = holder[key]
                continue
            if draw(st.integers(0, 4)):
                holder[key] = draw(values)
            else:
                del holder[key]
            break
    return document


@st.composite
def damaged(draw, data, within=None):
    start = draw(st.integers(0, (within or len(data)) - 1))
    patch = draw(st.binary(min_size=1, max_size=8))
    return draw(st.sampled_from([data[:start], data[:start] + patch + data[start + len(patch) :]]))


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers")


def check_inside(folder):
    """Whatever is accepted lies within the folder's files."""
    with contextlib.suppress(BadCheckpoint):
        manifest = read_manifest(folder)
        for weight in (*manifest.layout.experts, *(dense.weight for dense in manifest.layout.dense.values())):
            for span in weight.spans:
                assert 8 <= span.offset <= span.offset + span.size <= (folder / span.file).stat().st_size
        outline = Outline.of(manifest, heal_seconds=1.0)
        assert wire.decode(wire.encode(outline), Outline) == outline  # as a Python client gets it


tensors = arrays.arrays(st.sampled_from(["f4", "f2", "u1", "i8"]), arrays.array_shapes(min_dims=0, min_side=0))


@quick
@given(st.dictionaries(st.text(max_size=8), tensors, max_size=4))
def test_a_header_gives_the_bytes_that_the_library_wrote(scratch, written):
    safetensors.numpy.save_file(written, scratch / SINGLE, metadata={"format": "pt"})
    found = {name: (t.shape, t.span.under(scratch).read()) for name, t in read_tensors(scratch).items()}
    assert found == {name: (array.shape, array.tobytes()) for name, array in written.items()}


def test_a_damaged_header_or_index(tmp_path):
    folder = altered(tmp_path / "model", "qwen3_moe")
    shard = (path := sorted(folder.glob("*.safetensors"))[0]).read_bytes()
    end, index = 8 + int.from_bytes(shard[:8], "little"), (folder / INDEX).read_bytes()

    def with_header(header):
        return struct.pack("<Q", len(text := json.dumps(header).encode())) + text + shard[end:]

    @quick
    @given(damaged(shard, end) | edited(json.loads(shard[8:end])).map(with_header))
    def header(data):
        path.write_bytes(data)
        check_inside(folder)

    @quick
    @given(damaged(index) | edited(json.loads(index)).map(lambda changed: json.dumps(changed).encode()))
    def names(data):
        (folder / INDEX).write_bytes(data)
        check_inside(folder)

    header()
    path.write_bytes(shard)
    names()


YARN = {"rope_type": "yarn", "factor": 10.0, "mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32}


@pytest.mark.parametrize("checkpoint", ["deepseek_v3", "gpt_oss_mxfp4", "granitemoe", "qwen3_moe_fp8"])
def test_an_edited_config(tmp_path, checkpoint):
    folder = altered(tmp_path / "model", checkpoint)
    config = json.loads((CHECKPOINTS / checkpoint / "config.json").read_text())

    @quick
    @given(edited(config) | edited(YARN).map(lambda scaling: config | {"rope_scaling": scaling}))
    @example(config | {"rope_scaling": YARN | {"mscale_all_dim": 1e300}})
    @example(config | {"rope_scaling": YARN | {"mscale_all_dim": -1 / (0.1 * np.log(10))}})
    @example(config | {"rope_scaling": YARN | {"factor": 1e-320}})
    @example(config | {"logits_scaling": 1e-320})
    @example(config | {"partial_rotary_factor": 1e300})
    def check(changed):
        (folder / "config.json").write_text(json.dumps(changed))
        check_inside(folder)
        with contextlib.suppress(BadCheckpoint):
            checkpoint, _ = read_external(folder, "", ["safetensors"])
            assert 0 < checkpoint.kv_token_bytes <= LARGEST and 0 < checkpoint.max_context < 2**31

    check()


numbers = st.integers(0, 2**31 - 1)
settings_of_gguf = numbers | st.booleans() | st.text(min_size=1) | st.lists(numbers, min_size=1, max_size=5)


@quick
@given(st.dictionaries(st.text("abc._", min_size=1), settings_of_gguf, max_size=5))
def test_a_gguf_header_gives_what_the_library_wrote(scratch, fields):
    writer = gguf.GGUFWriter(scratch / "model.gguf", "some")
    writer.add_token_list(["a", "▁b"])
    for key, value in fields.items():
        writer.add_key_value(f"some.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    common = {"general.architecture": "some", "tokenizer.ggml.tokens": ["a", "▁b"]}
    assert header_of(scratch, "model.gguf").metadata == common | {f"some.{key}": v for key, v in fields.items()}


def test_a_damaged_gguf_header(tmp_path):
    data = (path := write_gguf(tmp_path / "model.gguf")).read_bytes()[:10_000]

    @quick
    @given(damaged(data, 500))
    def check(changed):
        path.write_bytes(changed)
        with contextlib.suppress(BadCheckpoint):
            checkpoint, _ = read_external(tmp_path, "", ["gguf"])
            assert 0 < checkpoint.kv_token_bytes <= LARGEST and 0 < checkpoint.max_context < 2**31

    check()


@quick
@given(st.data(), st.integers(1, 5), st.integers(1, 9), st.integers(1, 3), st.text(max_size=7))
def test_a_channel_message_arrives_whole_or_not_at_all(data, tokens, hidden, top_k, fingerprint):
    shapes = [("f4", (tokens, hidden)), ("i4", (tokens, top_k)), ("f4", (tokens, top_k))]
    sent = [data.draw(arrays.arrays(*shape)) for shape in shapes]
    call = messages.ExpertCall(protocol=1, fingerprint=fingerprint, tokens=tokens, top_k=top_k)
    encrypts = data.draw(st.booleans())
    frame = bytes(Cipher(b"key", 1, "caller", encrypts).seal(messages.pack(call, sent)))
    worker = Cipher(b"key", 1, "worker", encrypts)
    header, payload = messages.unpack(worker.open(frame), messages.ExpertCall)
    assert header == call
    assert [array.tobytes() for array in messages.call_arrays(header, payload, hidden)] == [a.tobytes() for a in sent]

    if (changed := data.draw(damaged(frame))) != frame:
        with pytest.raises((Invalid, Unauthorized)):
            worker.open(changed)
    changed = memoryview(data.draw(damaged(bytes(worker.open(frame)))))  # by a caller that has the key
    with contextlib.suppress(Invalid):
        messages.unpack(changed, messages.ExpertReply)
    with contextlib.suppress(Invalid):
        header, payload = messages.unpack(changed, messages.ExpertCall)
        x, ids, weights = messages.call_arrays(header, payload, hidden)
        assert x.nbytes + ids.nbytes + weights.nbytes == len(payload)


@quick
@given(st.integers(0, 10**5), st.sampled_from("kMGT"), st.sampled_from(["", " ", "\xa0"]), st.booleans())
def test_a_size_means_its_unit(count, prefix, space, lower):
    for suffix, base in (("", 1024), ("i", 1024), ("iB", 1024), ("B", 1000)):
        text = f"{count}{space}{prefix}{suffix}"
        assert parse_size(text.lower() if lower else text) == count * base ** ("kMGT".index(prefix) + 1)


@quick
@given(st.integers(0, 10**17), st.text("0123456789.,e -_kKmgtibB\u212a٣") | st.text())
def test_a_shown_size_reads_back_and_any_text_is_a_size_or_refused(count, text):
    assert parse_size(format_size(count)) == pytest.approx(count, rel=0.006)
    with contextlib.suppress(Invalid):
        assert 0 <= parse_size(text) <= LARGEST


@quick
@given(
    st.lists(st.tuples(st.text(min_size=1).filter(str.strip), st.text()), min_size=1, max_size=4),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([None, "\n", "\r\n"]),
    st.data(),
)
def test_a_dataset_reads_back_however_it_is_saved(pairs, encoding, line_end, data):
    entries = [{"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a in pairs]
    texts = [json.dumps(part, ensure_ascii=False) for part in (entries if line_end else [entries])]
    saved = (line_end or "").join(texts).encode(encoding)
    assert read_openings(saved) == pairs
    for changed in (data.draw(damaged(saved)), json.dumps(data.draw(edited(entries))).encode()):
        with contextlib.suppress(Invalid):
            assert all(opening.question.strip() and msgspec.json.encode(opening) for opening in read_openings(changed))


@quick
@given(
    st.lists(
        st.sampled_from(["https://", "hf.co/", "a", "/", "@", ":", "..", ".gguf", "/tree/", "%2F", "~", "x" * 300])
    )
)
def test_a_source_is_a_path_or_a_repository_that_reads_back(parts):
    with contextlib.suppress(BadCheckpoint):
        source = parse_external_source("".join(parts))
        msgspec.convert(source.default_name, wire.Name)
        if isinstance(source.origin, Repository):
            assert parse_stored(str(source)) == source and ".." not in (source.origin.revision or "").split("/")
        else:
            assert source.origin.is_absolute()
