"""Each operation of each device against plain NumPy in float64, on sizes that no tile divides."""

import itertools
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpud.checkpoint.rope import Rope
from gpud.device import open_device
from gpud.device.batch import Packer, Run
from gpud.device.cpu.native import built_once
from gpud.device.cuda.tiles import Tile
from gpud.device.interface import (
    PAGE_TOKENS,
    AttentionParameters,
    CpuOptions,
    ExpertTable,
    LatentParameters,
    Phase,
    Routing,
)
from gpud.errors import BadCheckpoint
from gpud.formats.format import DTYPES
from gpud.formats.weight import Span, Weight
from tests.support.matrices import float_linear, float_mlp

BF16, F32 = DTYPES["BF16"], DTYPES["F32"]
every_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)
    return lambda *shape, dtype=F32, scale=1.0: (rng.standard_normal(shape) * scale).astype(dtype)


def check(device, result, expected, dtype=F32, limit=None):
    """Row by row, so that one wrong token cannot hide among many."""
    found = device.download(result).astype(np.float64).reshape(expected.shape)
    limit = limit or (2e-5 if device.name == "cpu" else 1e-2 if dtype == BF16 else 3e-3)
    assert (np.linalg.norm(found - expected, axis=-1) <= limit * np.linalg.norm(expected, axis=-1)).all()


def rms_norm(x, gain):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gain


def test_load_joins_spans_larger_than_a_staging_piece(device, tmp_path, normal):
    data = normal(2_600_000)
    (path := tmp_path / "shard").write_bytes(b"odd" + data.tobytes())
    spans = (Span(str(path), 3 + 4 * 100, 4 * 2_500_000), Span(str(path), 3, 4 * 10))
    loaded = device.download(device.load(Weight(spans))).view(F32)
    assert np.array_equal(loaded, np.concatenate([data[100:2_500_100], data[:10]]))


def test_weights_loaded_together_keep_apart(device, tmp_path, normal):
    data = normal(1_200_000)
    (path := tmp_path / "shard").write_bytes(data.tobytes())
    ranges = [(7, 1_100_000), (0, 1), (5, 300)]
    loaded = device.load_all([Weight((Span(str(path), 4 * at, 4 * size),)) for at, size in ranges])
    for array, (at, size) in zip(loaded, ranges, strict=True):
        assert np.array_equal(device.download(array).view(F32), data[at : at + size])


def test_load_past_the_end_of_a_file_fails(device, tmp_path):
    (path := tmp_path / "shard").write_bytes(bytes(100))
    with pytest.raises(BadCheckpoint, match="ends at byte 100"):
        device.load(Weight((Span(str(path), 40, 80),)))


@every_dtype
def test_gather(device, normal, dtype):
    table, rows = normal(9, 1100, dtype=dtype), np.array([8, 0, 3, 3], np.int32)
    check(device, device.embed(float_linear(device, table), device.upload(rows), 12.0), 12 * table[rows].astype(float))
    check(device, device.gather(device.upload(table.astype(F32)), device.upload(rows)), table[rows].astype(float))


@pytest.mark.parametrize("with_delta", [False, True])
def test_add_norm(device, normal, with_delta):
    x, delta, gain = normal(3, 77), normal(3, 77), normal(77)
    stream = device.upload(x)
    normed = device.add_norm(stream, device.upload(delta) if with_delta else None, 0.5, device.upload(gain), 1e-5, F32)
    expected = x.astype(float) + 0.5 * with_delta * delta
    check(device, stream, expected)
    check(device, normed, rms_norm(expected, gain))


@every_dtype
@pytest.mark.parametrize(
    ("tokens", "rows", "depth"), [(1, 37, 300), (1, 5, 7168), (7, 5, 64), (41, 301, 77), (150, 270, 1030)]
)
def test_linear(device, normal, dtype, tokens, rows, depth):
    x, weight, bias = normal(tokens, depth), normal(rows, depth, dtype=dtype), normal(rows)
    result = device.linear(device.upload(x), float_linear(device, weight, bias))
    check(device, result, x.astype(float) @ weight.astype(float).T + bias, dtype)


@pytest.mark.parametrize("sigmoid", [False, True])
@pytest.mark.parametrize("normalise", [False, True])
@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (6, 6), (60, 3)])
def test_route(device, normal, sigmoid, normalise, experts, top_k):
    logits = normal(5, experts, scale=4)
    tally = device.upload(np.ones(experts, np.int64))
    ids, weights = device.route(device.upload(logits), Routing(top_k, sigmoid, normalise), None, tally)
    best = np.argsort(-logits, axis=1)[:, :top_k]
    powers = np.exp(np.take_along_axis(logits.astype(float), best, 1))
    scores = powers / (1 + powers if sigmoid else np.exp(logits).sum(1)[:, None])
    assert np.array_equal(device.download(ids), best)
    assert np.array_equal(device.download(tally), 1 + np.bincount(best.ravel(), minlength=experts))
    check(device, weights, scores / scores.sum(1)[:, None] if normalise else scores)


@pytest.mark.parametrize(("experts", "groups", "top_groups"), [(256, 8, 4), (35, 5, 2), (12, 1, 1), (6, 3, 2)])
def test_route_among_the_best_groups(device, normal, experts, groups, top_groups):
    logits, score_bias = normal(6, experts), normal(experts, scale=0.3) - 1  # so that some chosen ones are below 0
    routing = Routing(4, True, True, 2.5, groups, top_groups)
    ids, weights = device.route(device.upload(logits), routing, device.upload(score_bias))
    scores = 1 / (1 + np.exp(-logits.astype(float)))
    choices = (scores + score_bias).reshape(6, groups, -1)
    merit = np.sort(choices)[..., -2:].sum(-1)
    choices[merit < np.sort(merit)[:, -top_groups, None]] = -np.inf
    best = np.argsort(-choices.reshape(6, -1))[:, :4]
    chosen = np.take_along_axis(scores, best, 1)
    assert np.array_equal(device.download(ids), best)
    check(device, weights, 2.5 * chosen / chosen.sum(1)[:, None])


@pytest.mark.parametrize("routing", [Routing(3), Routing(3, True, groups=3, top_groups=2)], ids=["plain", "grouped"])
def test_route_keeps_ids_in_range_among_nans_and_ties(device, routing):
    logits = np.array([[np.nan] * 9, [-np.nan] * 9, [-np.inf] * 9, [1] * 9], np.float32)
    score_bias = device.upload(np.zeros(9, np.float32)) if routing.sigmoid else None
    ids = device.download(device.route(device.upload(logits), routing, score_bias)[0])
    assert all(len(set(row)) == 3 and set(row) <= set(range(9)) for row in ids.tolist())
    assert ids[3].tolist() == [0, 1, 2]


def expert_case(device, normal, dtype, tokens, hidden, width):
    """Five experts, of which one is elsewhere. Ids repeat within a token, and some are -1."""
    blocks = normal(5, 3, width * hidden, dtype=dtype, scale=hidden**-0.5)
    x, weights, plus = normal(tokens, hidden), normal(tokens, 3), normal(tokens, hidden, scale=0.01)
    ids = np.random.default_rng(tokens).integers(-1, 5, (tokens, 3)).astype(np.int32)
    ids[0] = 4, 2, -1
    expected = plus.astype(float)
    for expert in (0, 1, 3, 4):
        gate, up, down = blocks[expert].astype(float)
        inner = x @ gate.reshape(width, hidden).T
        inner = inner / (1 + np.exp(-inner)) * (x @ up.reshape(width, hidden).T)
        expected += (weights * (ids == expert)).sum(1, dtype=float)[:, None] * (inner @ down.reshape(hidden, width).T)
    held = [device.upload(block) for block in blocks]
    table = np.array([0 if n == 2 else device.address(block) for n, block in enumerate(held)])
    experts = ExpertTable(device.upload(table), float_mlp(hidden, width, dtype))
    inputs = (*map(device.upload, (x, ids, weights)), experts, device.upload(plus))
    return inputs, expected, held


@every_dtype
@pytest.mark.parametrize(
    ("tokens", "hidden", "width"), [(1, 300, 41), (1, 2600, 8), (9, 64, 48), (70, 90, 130), (330, 77, 50)]
)
def test_experts(device, normal, dtype, tokens, hidden, width):
    inputs, expected, _held = expert_case(device, normal, dtype, tokens, hidden, width)
    check(device, device.experts(*inputs), expected, dtype)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("tile", [Tile(32, 64, 64, 4, 3, 16, persistent=1), Tile(32, 64, 64, 4, 3, persistent=2)])
def test_experts_by_persistent_programs(device, normal, monkeypatch, tile):
    """Experts have about 40 pairs each, so there are full tiles, short ones, and an absent expert's."""
    monkeypatch.setattr("gpud.device.cuda.tiles.expert_tiles", lambda *_: (tile, tile))
    inputs, expected, _held = expert_case(device, normal, BF16, 80, 90, 70)
    check(device, device.experts(*inputs), expected, BF16)


@pytest.mark.parametrize("tokens", [1, 5, 600])
def test_cpu_experts_in_many_pieces_from_many_threads(normal, tokens):
    device = open_device("cpu", CpuOptions(2))
    inputs, expected, _held = expert_case(device, normal, BF16, tokens, 1100, 700)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: device.experts(*inputs), range(8)))
    check(device, results[0], expected, BF16)
    assert all(np.array_equal(result, results[0]) for result in results)


def test_cpu_bf16_prefill_is_as_close_as_bf16_allows(normal):
    device = open_device("cpu", CpuOptions(2, bf16_prefill=True))
    inputs, expected, _held = expert_case(device, normal, BF16, 70, 300, 210)
    check(device, device.experts(*inputs), expected, limit=1e-2)


def test_a_gpu_surveys_logits_as_the_sampler_does(device, normal):
    if not device.is_gpu:
        pytest.skip("the sampler itself does this on the CPU")
    x = normal(4, 9 * 256 + 7)
    x[1, 300], x[2, -1], x[3, :256] = np.nan, np.inf, -np.inf
    expected = np.maximum.reduceat(x, range(0, x.shape[1], 256), axis=1)
    assert np.array_equal(device.download(device.block_maxima(device.upload(x), 256)), expected, equal_nan=True)


def test_a_recording_sees_new_inputs(device, normal):
    x, weight = device.upload(normal(1, 64)), normal(20, 64)
    stored = float_linear(device, weight)
    result, replay = device.recorder().record(lambda: device.linear(x, stored))
    for _ in range(2):
        device.upload(fresh := normal(1, 64), into=x)
        replay(0, 1)
        assert np.allclose(device.download(result), fresh @ weight.T, atol=0.05)


def rotated(x, rope):
    """[tokens, heads, D]. Only the start of each head is turned, where the frequencies do not cover it."""
    half = len(rope.frequencies)
    turn = rope.gain * np.exp(1j * np.arange(len(x))[:, None, None] * np.array(rope.frequencies))
    turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * turn
    return np.concatenate([turned.real, turned.imag, x[..., 2 * half :]], -1)


def plain_attention(q, k, v, scale, window=0, sinks=None):
    age = np.arange(len(q))[:, None] - np.arange(len(q))
    shares = np.exp(scale * np.einsum("thd,shd->hts", q, k)) * ((age >= 0) & (age < (window or len(q))))
    totals = shares.sum(2, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return np.einsum("hts,shd->thd", shares / totals, v).reshape(len(q), -1)


def check_steps(device, rope, texts, expected, attend, dtype):
    """A first chunk, then one beside a decoding sequence, then decoding alone."""
    pages, packer = (
        [np.array([5, 0, 3, 7, 1], np.int32), np.array([6, 2], np.int32)],
        Packer(rope.frequencies, rope.gain),
    )
    assert all(len(own) * PAGE_TOKENS >= len(text) for own, text in zip(pages, texts, strict=True))
    for step in ([(0, 70), (0, 32)], [(70, 138), (32, 33)], [(138, 139), (33, 34)], [(139, 140), (34, 35)]):
        phases = [Phase.DECODE if end - start == 1 else Phase.PREFILL for start, end in step]
        runs = [Run([0] * (end - start), start, pages[n], phases[n]) for n, (start, end) in enumerate(step)]
        batch = packer.unpack(device, device.upload(packer.pack(runs)), runs)
        rows, wanted = (np.concatenate([of[n][slice(*run)] for n, run in enumerate(step)]) for of in (texts, expected))
        half_cache = 3e-3 if device.name == "cpu" and dtype != "F32" else None
        check(device, attend(rows, batch), wanted, DTYPES[dtype], half_cache)


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "depth", "rotary", "window", "clip", "norm", "sunk"),
    [
        ("BF16", 4, 2, 64, 64, 0, math.inf, None, True),
        ("F16", 6, 2, 20, 8, 40, math.inf, "head", True),
        ("F32", 3, 3, 80, 80, 0, 1.5, "whole", False),
        ("BF16", 18, 1, 32, 16, 1, math.inf, "head", False),
    ],
)
def test_attention_over_scattered_pages(
    device, normal, dtype, heads, kv_heads, depth, rotary, window, clip, norm, sunk
):
    rope = Rope(tuple(100.0 ** -np.linspace(0, 1, rotary // 2)), 1.1, 4096)
    norms = norm and [1 + normal(depth * (1 if norm == "head" else count), scale=0.1) for count in (heads, kv_heads)]
    gains, sinks = map(device.upload, norms) if norms else (None, None), 2 + normal(heads) if sunk else None
    sizes = (heads, kv_heads, depth, depth**-0.5, window, clip)
    layer = AttentionParameters(*sizes, *gains, 1e-5, device.upload(sinks) if sunk else None)

    def expected(qkv):
        q, k, v = np.split(qkv.astype(float), [heads * depth, (heads + kv_heads) * depth], axis=1)
        if norms:
            q, k = (rms_norm(x.reshape(len(x), -1, len(gain)), gain) for x, gain in zip((q, k), norms, strict=True))
        q, k, v = (np.clip(x, -clip, clip).reshape(len(x), -1, depth) for x in (q, k, v))
        k, v = (x.repeat(heads // kv_heads, 1) for x in (k, v))
        return plain_attention(rotated(q, rope), rotated(k, rope), v, layer.scale, window, sinks)

    def attend(qkv, batch):
        return device.attend(device.upload(qkv), layer, cache, batch)

    texts = [normal(length, (heads + 2 * kv_heads) * depth) for length in (140, 35)]
    cache = device.cache(8, kv_heads, depth, DTYPES[dtype])
    check_steps(device, rope, texts, list(map(expected, texts)), attend, dtype)


@pytest.mark.parametrize(
    ("dtype", "heads", "rank", "plain", "rotary", "value", "interleaved"),
    [("BF16", 5, 64, 16, 32, 24, True), ("F32", 3, 37, 21, 6, 50, False)],
)
def test_latent_attention_equals_the_expanded_one(
    device, normal, dtype, heads, rank, plain, rotary, value, interleaved
):
    rope, scale = Rope(tuple(100.0 ** -np.linspace(0, 1, rotary // 2)), 1.1, 4096), (plain + rotary) ** -0.5
    keys, values = (normal(heads, *s, dtype=DTYPES[dtype], scale=rank**-0.5) for s in ((rank, plain), (value, rank)))
    gain, width = 1 + normal(rank, scale=0.1), heads * (plain + rotary)
    layer = LatentParameters(*map(device.upload, (keys, values, gain)), 1e-5, scale, interleaved)

    def expected(text):
        q, latent, shared = np.split(text.astype(float), [width, width + rank], axis=1)
        q, latent = q.reshape(len(q), heads, -1), rms_norm(latent, gain)
        order = np.r_[0:rotary:2, 1:rotary:2] if interleaved else np.arange(rotary)
        q_end, k_end = (rotated(x[..., order], rope) for x in (q[..., plain:], shared[:, None].repeat(heads, 1)))
        k = np.concatenate([np.einsum("tr,hrd->thd", latent, keys.astype(float)), k_end], -1)
        v = np.einsum("tr,hdr->thd", latent, values.astype(float))
        return plain_attention(np.concatenate([q[..., :plain], q_end], -1), k, v, scale)

    def attend(rows, batch):
        return device.attend_latent(*map(device.upload, np.split(rows, [width], axis=1)), layer, cache, batch)

    texts = [normal(length, width + rank + rotary) for length in (140, 35)]
    cache = device.cache(8, 1, rank + rotary, DTYPES[dtype], parts=1)
    assert cache.nbytes == 8 * PAGE_TOKENS * -(-(rank + rotary) // 32) * 32 * DTYPES[dtype].itemsize
    check_steps(device, rope, texts, list(map(expected, texts)), attend, dtype)


@pytest.mark.parametrize("window", [0, 300])
def test_cpu_attention_over_many_blocks_does_not_depend_on_the_chunks(normal, window):
    device, rope = open_device("cpu", CpuOptions(2)), Rope((1.0, 0.1), 1.0, 4096)
    layer = AttentionParameters(4, 2, 32, 0.3, window, math.inf, None, None, 1e-5)
    qkv, packer = normal(700, 8 * 32), Packer(rope.frequencies, rope.gain)

    def in_chunks(*ends):
        cache, results = device.cache(22, 2, 32, F32), []
        for start, end in itertools.pairwise((0, *ends)):
            runs = [Run([0] * (end - start), start, np.arange(22, dtype=np.int32), Phase.PREFILL)]
            results.append(
                device.attend(qkv[start:end].copy(), layer, cache, packer.unpack(device, packer.pack(runs), runs))
            )
        return np.concatenate(results)

    q, k, v = (x.reshape(700, -1, 32).astype(float) for x in np.split(qkv, [128, 192], axis=1))
    expected = plain_attention(rotated(q, rope), rotated(k, rope).repeat(2, 1), v.repeat(2, 1), 0.3, window)
    check(device, whole := in_chunks(700), expected)
    assert np.array_equal(in_chunks(1, 255, 257, 590, 699, 700), whole)


def test_a_recording_on_the_cpu_keeps_what_later_operations_read(normal):
    device, x, weight = open_device("cpu", CpuOptions(2)), normal(2, 64), normal(64, 64, scale=0.1)
    linear, gain = float_linear(device, weight), np.ones(64, np.float32)

    def work():
        stream = device.linear(x, linear)
        for _ in range(3):
            delta = device.linear(device.linear(stream, linear), linear)
            normed = device.add_norm(stream, delta, 1.0, gain, 1e-5, F32)
        return normed

    result, replay = device.recorder().record(work)
    x[:] = normal(2, 64)
    replay(0, 1)
    assert np.array_equal(result, work())


def test_threads_that_meet_a_new_matrix_together_share_one_description_of_it():
    entered, second = threading.Event(), threading.Event()

    @built_once
    def describe(_):
        if entered.is_set():
            second.set()
        entered.set()
        second.wait(0.2)  # which a second build would end
        return object()

    with ThreadPoolExecutor(2) as pool:
        first, other = pool.map(describe, [1, 1])
    assert first is other is describe(1)
