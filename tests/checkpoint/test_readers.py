"""Quantised safetensors become gpud's formats without loss, or are refused with the cause."""

import json
import tracemalloc

import numpy as np
import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st

from gpud.checkpoint import packer
from gpud.checkpoint.finder import find_declared, find_mlps
from gpud.checkpoint.manifest import read_manifest
from gpud.checkpoint.quantisation import MODELOPT_FILE, parse_quantisation
from gpud.checkpoint.readers import repacking
from gpud.checkpoint.shards import SINGLE, Tensor, read_tensors
from gpud.checkpoint.tensors import TensorTable
from gpud.device.interface import Linear
from gpud.errors import BadCheckpoint
from gpud.formats.format import STORED
from gpud.formats.weight import Span
from gpud.layers.layer import Projection
from tests.support import codings
from tests.support.checkpoints import altered
from tests.support.codings import CODINGS, encoded
from tests.support.daemons import CHECKPOINTS
from tests.support.properties import STEADY
from tests.support.quantised import write_tensors

FIXTURES = sorted((CHECKPOINTS.parent / "quantised").glob("*.safetensors"))
every_fixture = pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
every_coding = pytest.mark.parametrize("coding", CODINGS.values(), ids=CODINGS)


def table_of(folder, tensors, config):
    write_tensors(folder / SINGLE, tensors)
    return TensorTable(read_tensors(folder), parse_quantisation(config))


def find_matrix(table, rows, depth):
    return find_declared(table, "", {"key": Projection({"matrix": rows}, depth)})["key"]


def decode(folder, found):
    return found.layout.dequantise(found.weight.under(folder).read())


def random_matrix(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def read_fixture(folder, path):
    (folder / SINGLE).symlink_to(path)
    with safetensors.safe_open(path, "numpy") as file:
        config, decoded = json.loads(file.metadata()["quantization_config"]), file.get_tensor("decoded")
    table = TensorTable(read_tensors(folder), parse_quantisation(config))
    found = find_matrix(table, *decoded.shape)
    assert table.unused == {"decoded"}
    return found, decoded


@every_fixture
def test_every_code_means_what_its_own_library_says(tmp_path, path):
    found, decoded = read_fixture(tmp_path, path)
    assert np.array_equal(decode(tmp_path, found), decoded)


def test_the_zero_bias_that_autogptq_gives_each_matrix_is_no_stray(tmp_path):
    coding = codings.gptq("gptq", 4, 32)
    tensors, _ = encoded("matrix", random_matrix(16, 64), coding)
    table = table_of(tmp_path, tensors | {"matrix.bias": np.zeros(16, np.float16)}, coding.config)
    find_matrix(table, 16, 64)
    assert not table.unused


@pytest.mark.slow
@every_fixture
def test_each_device_multiplies_by_those_values(device, tmp_path, path):
    found, decoded = read_fixture(tmp_path, path)
    linear = Linear(found.layout, device.load(found.weight.under(tmp_path)))
    products = device.download(device.linear(device.upload(np.eye(len(decoded), dtype=np.float32)), linear))
    tolerance = 1e-6 if device.name == "cpu" else 2**-7
    assert (np.abs(products.T - decoded) <= tolerance * np.abs(decoded).max(1, keepdims=True)).all()


groups = st.sampled_from([16, 32, 48, 64, 128, 512, -1])
widths = st.sampled_from([4, 8])
any_coding = st.one_of(
    st.sampled_from(list(CODINGS.values())),
    st.builds(codings.awq, groups),
    st.builds(codings.gptq, st.sampled_from(["gptq", "gptq_v2"]), widths, groups),
    st.builds(codings.compressed_integers, widths, groups, st.booleans()),
    st.builds(codings.compressed_integers, st.just(8), groups, st.booleans(), st.just(False)),
)


@pytest.mark.slow
@settings(STEADY, max_examples=100)
@given(any_coding, st.integers(1, 70), st.sampled_from([32, 96, 160, 256, 768]))
def test_any_shape_and_group_is_read_across_bands_and_stripes(tmp_path_factory, coding, rows, depth):
    folder, (tensors, values) = tmp_path_factory.mktemp("any"), encoded("matrix", random_matrix(rows, depth), coding)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packer, "BAND_WEIGHTS", 1)
        patch.setattr(repacking, "STRIPE_BYTES", 20 * depth)
        found = find_matrix(table_of(folder, tensors, coding.config), rows, depth)
        assert np.allclose(decode(folder, found), values, rtol=3e-7, atol=0)


@every_coding
@pytest.mark.parametrize("width", [32, 21])
def test_fused_experts_are_split_where_up_would_begin_inside_a_panel(tmp_path, coding, width):
    tensors, values = encoded("first", random_matrix(3, 2 * width, 128), coding)
    table = table_of(tmp_path, tensors | {"down.weight": random_matrix(3, 128, width)}, coding.config)
    mlps = find_mlps(table, ["first.weight", "down.weight"], 128, width, 3)
    for (weight, layout), own in zip(mlps, values, strict=True):
        memory = weight.under(tmp_path).read()
        assert len(layout.gate_up) == (2 if width == 21 and coding.title != "FP8" else 1)
        assert np.allclose(np.vstack([part.dequantise(memory) for part in layout.places.gate_up]), own, 3e-7, 0)


@pytest.mark.parametrize("name", ["nvfp4", "fp8-tensor"])
def test_fused_gate_and_up_keep_a_scale_each(tmp_path, name):
    """As compressed-tensors fuses them."""
    coding = CODINGS[name]
    (gate, gates), (up, ups) = (encoded("first", n * random_matrix(3, 16, 32), coding) for n in (1, 5))
    tensors = {
        key: np.concatenate([own[key].reshape(3, -1, *own[key].shape[2:]) for own in (gate, up)], 1) for key in gate
    }
    table = table_of(tmp_path, tensors | {"down.weight": random_matrix(3, 32, 16)}, coding.config)
    weight, layout = find_mlps(table, ["first.weight", "down.weight"], 32, 16, 3)[2]
    found = np.vstack([part.dequantise(weight.under(tmp_path).read()) for part in layout.places.gate_up])
    assert np.allclose(found, np.vstack([gates[2], ups[2]]), 3e-7, 0)


@every_coding
@pytest.mark.parametrize("depth", [768, 2880])
def test_a_matrix_is_resident_at_about_its_stored_size(tmp_path, coding, depth):
    tensors, _ = encoded("matrix", random_matrix(64, depth), coding)
    found = find_matrix(table_of(tmp_path, tensors, coding.config), 64, depth)
    assert found.size <= 1.1 * sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["awq", "gptq", "int4", "nvfp4"])
def test_repacking_needs_less_memory_than_the_matrix(tmp_path, monkeypatch, name):
    monkeypatch.setattr(repacking, "STRIPE_BYTES", 2**18)
    monkeypatch.setattr(packer, "BAND_WEIGHTS", 2**16)
    tensors, _ = encoded("matrix", random_matrix(8192, 1024), CODINGS[name])
    weight = find_matrix(table_of(tmp_path, tensors, CODINGS[name].config), 8192, 1024).weight.under(tmp_path)
    memory = weight.read()
    tracemalloc.start()
    weight.read(memory)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < memory.size


def test_modules_may_have_schemes_of_their_own(tmp_path):
    config = CODINGS["gptq"].config | {"dynamic": {"+:.*matrix": {"bits": 8, "group_size": 32}, "-:.*gate": {}}}
    tensors, values = encoded("matrix", random_matrix(16, 128), codings.gptq("gptq", 8, 32))
    assert np.array_equal(decode(tmp_path, find_matrix(table_of(tmp_path, tensors, config), 16, 128)), values)


def with_weights(name, **changes):
    config = CODINGS[name].config
    return config | {"config_groups": {"group_0": {"weights": config["config_groups"]["group_0"]["weights"] | changes}}}


@pytest.mark.parametrize(
    ("name", "config", "tensors", "cause"),
    [
        ("gptq", {"desc_act": True}, {}, "desc_act True"),
        ("gptq", {"dynamic": {"+:.*": {"desc_act": True}}}, {}, "desc_act True"),
        ("gptq", {"bits": 3}, {}, "bits 3.*4 or 8"),
        ("gptq", {"bits": 8}, {}, r"qweight has shape \[16, 32\], but config.json implies \[32, 32\]"),
        ("gptq", {"checkpoint_format": "marlin"}, {}, "checkpoint_format 'marlin'"),
        ("gptq", {"group_size": 32}, {}, r"qzeros has shape \[2, 4\], but config.json implies \[4, 4\]"),
        ("gptq", {"group_size": 8}, {}, "group_size 8.*multiple of 16"),
        ("gptq", {}, {"g_idx": np.int32([0, 1] * 64)}, "g_idx puts the inputs in groups out of order"),
        ("gptq", {}, {"g_idx": np.int32([0] * 32 + [1] * 96)}, "g_idx puts the inputs"),
        ("gptq", {"quant_method": "awq"}, {}, "qweight has shape"),
        ("gptq", {"quant_method": "fp8"}, {}, "AWQ or GPTQ, but config.json does not say which"),
        ("awq", {"version": "gemv"}, {}, "version 'gemv'"),
        ("awq", {"bits": 8}, {}, "bits 8"),
        ("awq", {"zero_point": False}, {}, "zero_point False"),
        ("awq", {}, {"qzeros": None}, "qzeros is missing"),
        ("int4", with_weights("int4", num_bits=3), {}, "num_bits 3"),
        ("int4", with_weights("int4", actorder="group"), {}, "actorder 'group'"),
        ("int4", with_weights("int4", symmetric=False), {}, "weight_zero_point is missing"),
        ("int4", with_weights("int4", group_size=64), {}, r"weight_scale has shape \[32, 4\].*\[32, 2\]"),
        ("int4", {}, {"weight_g_idx": np.zeros(128, np.int32)}, "weight_g_idx reorders"),
        ("int4", {"format": "marlin-24"}, {}, "format 'marlin-24'"),
        ("int4", {"transform_config": {"config_groups": {"u": {}}}}, {}, "transform_config"),
        ("int8", {"quant_method": "fp8"}, {}, "holds integers, but config.json"),
        ("nvfp4", {}, {"weight_global_scale": None}, "weight_global_scale is missing"),
        ("nvfp4", {}, {"weight_global_scale": np.ones(3, "f4")}, r"weight_global_scale has shape \[3\]"),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, {}, "quant_algo 'NVFP4_AWQ'"),
        ("modelopt-nvfp4", {"group_size": 32}, {}, "group_size 32"),
        (
            "modelopt-nvfp4",
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}},
            {},
            "W4A8_AWQ",
        ),
        (
            "fp8-small-tiles",
            {"weight_block_size": [64, 64]},
            {},
            r"has shape \[1, 4\], but config.json implies \[1, 2\]",
        ),
        ("fp8-small-tiles", {"weight_block_size": [96, 96]}, {}, r"weight_block_size \[96, 96\]"),
        ("fp8-tensor", {"weight_block_size": [128, 128]}, {}, r"weight_scale has shape \[\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_with_its_cause(tmp_path, name, config, tensors, cause):
    changed = CODINGS[name].encode(random_matrix(32, 128))[0] | tensors
    kept = {f"matrix.{end}": tensor for end, tensor in changed.items() if tensor is not None}
    with pytest.raises(BadCheckpoint, match=cause):
        decode(tmp_path, find_matrix(table_of(tmp_path, kept, CODINGS[name].config | config), 32, 128))


odd_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 2**70)
    | st.floats()
    | st.sampled_from([4.0, 8, 32, "", "group", "int"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["bits", "weights"]), inner),
    max_leaves=3,
)


@settings(STEADY, max_examples=200)
@given(st.sampled_from(list(CODINGS.values())), st.data())
def test_any_config_and_tensor_table_is_refused_or_has_the_stated_size(coding, data):
    config = json.loads(json.dumps(coding.config))
    section = data.draw(
        st.sampled_from([config, *(one["weights"] for one in config.get("config_groups", {}).values())])
    )
    keys = st.sampled_from([*section, "dynamic", "quantization", "block_structure", "weight_block_size"])
    section.update(data.draw(st.dictionaries(keys, odd_values, max_size=1)))
    names = {dtype: name for name, dtype in STORED.items()}
    kinds = {end: (names[one.dtype], one.shape) for end, one in coding.encode(random_matrix(32, 128))[0].items()}
    shapes = st.lists(st.sampled_from([0, 1, 2, 4, 16, 32, 128]), max_size=3).map(tuple)
    odd_kinds = st.tuples(st.sampled_from(list(STORED)), shapes)
    kinds |= data.draw(st.dictionaries(st.sampled_from(list(kinds)), odd_kinds, max_size=1))
    tensors = {
        f"matrix.{end}": Tensor(Span("/dev/zero", 0, int(np.prod(shape)) * STORED[dtype].itemsize), dtype, shape)
        for end, (dtype, shape) in kinds.items()
    }
    try:
        found = find_matrix(TensorTable(tensors, parse_quantisation(config)), 32, 128)
        with np.errstate(divide="ignore"):
            memory = found.weight.read()
    except BadCheckpoint:
        return
    assert memory.size == found.layout.size


def quantised_experts(folder, coding, extra=None, **changes):
    altered(folder, "mixtral", **changes)
    tensors = {}
    for name, stored in read_tensors(folder).items():
        array = np.frombuffer(stored.span.under(folder).read(), STORED[stored.dtype]).reshape(stored.shape)
        tensors |= encoded(name[:-7], array.astype("f4"), coding)[0] if ".experts." in name else {name: array}
    write_tensors(folder / SINGLE, tensors | (extra or {}))
    return folder


def test_modelopt_may_describe_a_checkpoint_in_a_file_of_its_own(tmp_path):
    def described(algorithm):
        mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"model.layers.0": {"quant_algo": algorithm}}}
        files = {MODELOPT_FILE: {"quantization": mixed}}
        return read_manifest(quantised_experts(tmp_path / algorithm, CODINGS["modelopt-nvfp4"], files=files))

    assert described("NVFP4").dtype == "NVFP4"
    with pytest.raises(BadCheckpoint, match=f"{MODELOPT_FILE}.*quant_algo 'INT4_AWQ'"):
        described("INT4_AWQ")


def test_reordered_inputs_are_refused_before_any_load_though_the_config_is_silent(tmp_path):
    extra = {"model.layers.1.block_sparse_moe.experts.7.w2.g_idx": np.int32([0, 1] * 56)}
    with pytest.raises(BadCheckpoint, match=r"experts\.7\.w2\.g_idx puts the inputs in groups out of order"):
        read_manifest(
            quantised_experts(tmp_path / "m", CODINGS["gptq"], extra, quantization_config=CODINGS["gptq"].config)
        )


def test_scales_of_activations_and_caches_are_skipped_and_other_companions_are_not(tmp_path):
    def backends(name):
        extra = {f"model.layers.0.{name}": np.ones(1, "f4")}
        return read_manifest(quantised_experts(tmp_path / name, CODINGS["modelopt-nvfp4"], extra)).backends

    assert "builtin" in backends("self_attn.k_proj.k_scale") and "builtin" in backends("self_attn.v_scale")
    assert backends("self_attn.o_proj.pre_quant_scale") == ["experts"]
    with pytest.raises(BadCheckpoint, match="pre_quant_scale has no part"):
        backends("block_sparse_moe.experts.0.w1.pre_quant_scale")
