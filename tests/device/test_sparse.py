"""The operations of sparse attention, against their definitions in float64."""

import numpy as np
import pytest

from gpud.device.batch import Packer, Run, StateSlots
from gpud.device.interface import Phase
from gpud.device.sparse import Context, HeadNorm, Heads, History, Picks, Pooling, Rotation, Softmax
from gpud.formats.format import DTYPES

pytestmark = pytest.mark.slow
BF16, F32 = DTYPES["BF16"], DTYPES["F32"]
PAGES = np.random.default_rng(0).permutation(160).astype(np.int32)


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def batch_of(device, *parts):
    """Each part is a run's start and end, and perhaps its slots. Also returns the tokens' positions."""
    phase = Phase.DECODE if all(end - start == 1 for start, end, *_ in parts) else Phase.PREFILL
    runs = [Run([0] * (end - start), start, PAGES, phase, 1, *slots) for start, end, *slots in parts]
    packer, positions = Packer([0.0], 1.0), np.concatenate([np.arange(start, end) for start, end, *_ in parts])
    return packer.unpack(device, device.upload(packer.pack(runs)), runs), positions


def stored(device, blocks, span, dtype=F32):
    """A cache with these rows. Only the tokens that end a block are in the batch, which spares the interpreter."""
    rows = device.sparse().rows(len(PAGES), blocks.shape[1], span, dtype)
    parts = [(end - 1, end) for end in range(span, span * len(blocks) + 1, span)] if span > 4 else None
    batch, positions = batch_of(device, *parts or [(0, span * len(blocks))])
    device.sparse().store(device.upload(np.pad(blocks[positions // span], ((0, 0), (3, 0)))), 3, rows, batch)
    return rows


@pytest.mark.parametrize(("kind", "interleaved"), [("none", False), ("rms", True), ("layer", False), ("whole", True)])
def test_heads_are_normalised_and_rotated(device, kind, interleaved):
    batch, positions = batch_of(device, (5, 8), (4000, 4002))
    x, gain, frequencies = noise(5, 70) + 0.5, noise(3 * 18 if kind == "whole" else 18), noise(5)
    wanted = x[:, 4:].reshape(5, 3, 22)[..., :18].astype(float)
    norm = None
    if kind != "none":
        norm = HeadNorm(1e-3, device.upload(gain), device.upload(gain[::-1]) if kind == "layer" else None)
        wanted -= wanted.mean(-1, keepdims=True) if kind == "layer" else 0
        wanted *= gain.reshape(-1, 18) / np.sqrt((wanted**2).mean(-1, keepdims=True) + 1e-3)
        wanted += gain[::-1] if kind == "layer" else 0
    low, high = (np.s_[..., 6:16:2], np.s_[..., 7:16:2]) if interleaved else (np.s_[..., 6:11], np.s_[..., 11:16])
    angles = ((positions - 3).astype(F32)[:, None, None] * frequencies).astype(float)
    turned = (wanted[low] + 1j * wanted[high]) * 1.3 * np.exp(1j * angles)
    wanted[low], wanted[high] = turned.real, turned.imag
    rotation = Rotation(device.upload(frequencies), 1.3, 6, interleaved, back=3)
    found = device.sparse().prepare(device.upload(x), Heads(3, 18, first=4, gap=4), norm, rotation, batch)
    np.testing.assert_allclose(device.download(found), wanted.reshape(5, -1), atol=2e-5)


@pytest.mark.parametrize(("span", "gated", "overlap"), [(4, False, False), (3, True, True), (18, True, False)])
def test_blocks_are_pooled_across_steps_and_from_saved_states(device, span, gated, overlap):
    blocks, sparse = 1 + overlap, device.sparse()
    x, bias = noise(40, 2 + 7 * blocks * (1 + gated)), noise(span, 7 * blocks)
    history = History(device.recurrence().states(4, blocks * span, x.shape[1] - 2), first=2)
    pooling = Pooling(span, 7, device.upload(bias.ravel()) if gated else None, overlap)

    def block_ending_at(end):
        tokens = np.arange(max(end - blocks * span, 0), end)[:, None]
        columns = np.arange(7) + 7 * (overlap & (tokens >= end - span))
        weights = (
            np.exp(x[tokens, 2 + 7 * blocks + columns] + bias[tokens % span, columns]) if gated else tokens * 0 + 1
        )
        return (weights * x[tokens, 2 + columns]).sum(0) / weights.sum(0)

    for parts in (
        [(0, 22, StateSlots(0, 0, 1, 2))],
        [(22, 23, StateSlots(0, 0)), (2, 19, StateSlots(1, 2, 3, 15))],
        [(17, 18, StateSlots(3, 1)), (23, 24, StateSlots(0, 0))],
        [(19, 40, StateSlots(2, 2)), (18, 37, StateSlots(1, 1)), (24, 36, StateSlots(0, 3))],
    ):
        batch, positions = batch_of(device, *parts)
        rows, ends = device.upload(x[positions]), (positions + 1) % span == 0
        found = device.download(sparse.pool(rows, history, pooling, batch))
        sparse.remember(rows, history, batch)
        wanted = np.reshape([block_ending_at(position + 1) for position in positions[ends]], (-1, 7))
        np.testing.assert_allclose(found[ends], wanted, atol=1e-4)


@pytest.mark.parametrize(("span", "weighted", "dtype"), [(1, True, F32), (3, False, BF16), (70, True, F32)])
def test_the_best_blocks_are_picked_and_of_equals_the_first(device, span, weighted, dtype):
    """Small whole numbers make every score exact, and many of them equal."""
    keys, count = np.round(noise(40, 21)), 9
    batch, positions = batch_of(device, (2, 3), (10 * span - 2, 10 * span + 1), (40 * span - 3, 40 * span))
    queries, weights = np.round(noise(7, 3, 21)), np.round(2 * noise(7, 5))
    given = device.upload(queries.reshape(7, -1)), device.upload(weights) if weighted else None
    found = device.download(device.sparse().select(*given, stored(device, keys, span, dtype), count, batch).blocks)
    scores = np.einsum("th,thb->tb", weights[:, 2:] if weighted else np.ones((7, 3)), (queries @ keys.T).clip(0))
    for row, own, position in zip(found, scores, positions, strict=True):
        best = np.sort(np.argsort(-own[: (position + 1) // span], kind="stable")[:count])
        assert row[: len(best)].tolist() == best.tolist()


def test_picking_among_more_blocks_and_for_more_tokens_than_one_pass_takes(device):
    keys, queries, weights = np.round(3 * noise(4200, 32)), np.round(3 * noise(67, 32)), np.round(noise(67, 1) * 9)
    rows = device.sparse().rows(len(PAGES), 32, 1, F32)
    whole = np.zeros(rows.array.shape, F32)
    whole[PAGES[np.arange(4200) // 32], np.arange(4200) % 32] = keys
    device.upload(whole, into=rows.array)
    batch, positions = batch_of(device, (0, 64), (4197, 4200))
    picks = device.sparse().select(device.upload(queries), device.upload(weights), rows, 700, batch)
    for t in (63, 64, 66):
        scores = weights[t] * (keys[: positions[t] + 1] @ queries[t]).clip(0)
        best = np.sort(np.argsort(-scores, kind="stable")[:700])
        assert device.download(picks.blocks)[t, : len(best)].tolist() == best.tolist()


def attention(query, keys, values, sink=-np.inf):
    weights = np.exp(keys.astype(float) @ query * 0.3)
    return weights @ values / (weights.sum() + np.exp(sink))


def some_picks(device, positions, span, count):
    rng = np.random.default_rng(1)
    each = [np.sort(rng.permutation((position + 1) // span)[:count]) for position in positions]
    padded = np.array([np.pad(own, (0, count - len(own)), constant_values=2**30) for own in each], np.int32)
    return Picks(device.upload(padded), span), each


@pytest.mark.parametrize(("dtype", "own_values", "span"), [(F32, True, 4), (BF16, True, 3), (F32, False, 1)])
def test_attention_to_picked_tokens_and_the_unfinished_block(device, dtype, own_values, span):
    heads, kv_heads, depth, value_depth = (6, 2, 20, 20) if own_values else (18, 1, 45, 37)
    keys, values = noise(290, kv_heads, depth), noise(290, kv_heads * depth).reshape(290, kv_heads, depth)[::-1]
    caches = [stored(device, rows.reshape(290, -1), 1, dtype) for rows in ([keys, values] if own_values else [keys])]
    for parts in ([(0, 2), (286, 290)], [(289, 290), (6, 7)]):
        batch, positions = batch_of(device, *parts)
        queries, (picks, each) = noise(len(positions), heads, depth), some_picks(device, positions, span, 264 // span)
        context, softmax = Context(*caches, picks=picks), Softmax(heads, kv_heads, value_depth, 0.3, dtype)
        found = device.sparse().attend(device.upload(queries.reshape(len(positions), -1)), context, softmax, batch)
        for row, query, blocks, position in zip(device.download(found), queries, each, positions, strict=True):
            tokens = np.arange(position + 1)
            seen = tokens[np.isin(tokens // span, [*blocks, (position + 1) // span])]
            groups, mixed = np.arange(heads) * kv_heads // heads, values if own_values else keys[..., :value_depth]
            wanted = [attention(q, keys[seen, g], mixed[seen, g]) for q, g in zip(query, groups, strict=True)]
            np.testing.assert_allclose(row, np.ravel(wanted), atol=1e-4 if dtype == F32 else 1e-2)


@pytest.mark.parametrize(("span", "count"), [(0, 0), (4, 3), (40, 0)])
def test_attention_to_a_window_and_pooled_blocks(device, span, count):
    sparse, window, tokens, blocks, sinks = device.sparse(), 19, noise(90, 24), noise(23, 24), noise(3)
    history, softmax = (
        History(device.recurrence().states(2, window, 24)),
        Softmax(3, 1, 24, 0.3, F32, device.upload(sinks)),
    )
    rows = stored(device, blocks, span) if span else None
    sparse.remember(device.upload(tokens[:78]), history, batch_of(device, (0, 78, StateSlots(0, 0)))[0])
    for parts in ([(78, 82, StateSlots(0, 0)), (0, 4, StateSlots(1, 1))], [(82, 83, StateSlots(0, 0))]):
        batch, positions = batch_of(device, *parts)
        queries, new = noise(len(positions), 72), device.upload(tokens[positions])
        picks, each = some_picks(device, positions, span, count) if count else (None, None)
        found = sparse.attend(device.upload(queries), Context(rows, None, picks, (new, history)), softmax, batch)
        sparse.remember(new, history, batch)
        for t, position in enumerate(positions):
            far = blocks[each[t]] if count else blocks[: (position + 1) // span if span else 0]
            seen = np.concatenate([tokens[: position + 1][-window:], far])
            wanted = [attention(q, seen, seen, sink) for q, sink in zip(queries[t].reshape(3, -1), sinks, strict=True)]
            np.testing.assert_allclose(device.download(found)[t], np.ravel(wanted), atol=1e-4)
