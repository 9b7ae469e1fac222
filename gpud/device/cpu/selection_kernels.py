"""The kernels that pick blocks, and attend to those alone. Each call begins with the fields of `BatchArrays`."""

from typing import NamedTuple

import numpy as np

from gpud.device.cpu.attention import BLOCK, LOG2_E, SCORE_STRIDE, add_values, finish_row, start_softmax, weigh_row
from gpud.device.cpu.attention_tiles import SPAN
from gpud.device.cpu.native import address_of, call, floats, ints, keep_alive, kernel, on_stack, pointer, read, routine
from gpud.device.cpu.operand import Operand, Product, input_rows
from gpud.device.cpu.row_kernels import place_of, put_row, recent_row, row_number
from gpud.device.cpu.simd import F16
from gpud.device.cpu.thread_pool import share
from gpud.device.interface import PAGE_TOKENS
from gpud.device.sparse import SCORED_TOKENS

f32 = np.float32
SEGMENT = 512
"""Blocks that one piece scores."""


@kernel
def _query_rows(address: int, step: int, count: int, depth: int, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Queries that lie `step` floats apart, as the inputs of a product with a cache's rows."""
    padded = -(-depth // SPAN) * SPAN
    memory, inputs = input_rows(count, 4 * padded)
    for r in range(count):
        source, target = floats(address + 4 * r * step, depth), floats(inputs[r], padded)
        for i in range(depth):
            target[i] = source[i] * f32(scale)
        for i in range(depth, padded):
            target[i] = 0
    return memory, inputs


@kernel
def _score_rows(operand: int, keys: int, count: int, inputs: np.ndarray, out: int, stride: int) -> None:
    """Each of the inputs against `count` rows that follow each other."""
    product = Product(
        operand=operand,
        memory=keys,
        first=0,
        rows=count,
        inputs=address_of(inputs),
        tokens=len(inputs),
        out=out,
        out_stride=stride,
        then=0,
    )
    call(read(operand, Operand, 0).multiply, (on_stack(product),))


class SelectCall(NamedTuple):
    tokens: int
    sequences: int
    sequence_count: int
    pages: int
    states: int
    pool: int
    score_piece: int
    pick_piece: int
    queries: int
    heads: int
    depth: int
    weights: int
    """At the first head's."""
    weight_width: int
    keys: int
    key_operand: int
    span: int
    picked: int
    out: int


class _Scored(NamedTuple):
    """The arguments of a call, and the scores of some of its tokens."""

    call: int
    first_row: int
    scores: int
    blocks: int
    """The length of a row of scores."""


@routine
def score_piece(arguments: int, piece: int) -> None:
    """One token, and a segment of its blocks."""
    job = read(arguments, _Scored, 0)
    own, (row, segment) = read(job.call, SelectCall, 0), divmod(piece, -(-job.blocks // SEGMENT))
    t, row_bytes = job.first_row + row, read(own.key_operand, Operand, 0).row_bytes
    place = place_of(job.call, t)
    blocks = (place.position + 1) // own.span
    block, end = segment * SEGMENT, min((segment + 1) * SEGMENT, blocks)
    if blocks <= own.picked or block >= end:
        return
    memory, inputs = _query_rows(own.queries + 4 * t * own.heads * own.depth, own.depth, own.heads, own.depth, 1.0)
    products = np.empty((own.heads, PAGE_TOKENS), np.float32)
    while block < end:
        page_end = -(-(block + 1) * own.span // PAGE_TOKENS) * PAGE_TOKENS
        count, keys = min(page_end // own.span, end) - block, row_number(place.pages, block, own.span)
        _score_rows(own.key_operand, own.keys + keys * row_bytes, count, inputs, address_of(products), 4 * PAGE_TOKENS)
        scores = floats(job.scores + 4 * (row * job.blocks + block), count)
        for n in range(count):
            scores[n] = 0
        for h in range(own.heads):
            weight = floats(own.weights + 4 * t * own.weight_width, own.heads)[h] if own.weights else f32(1)
            for n in range(count):
                scores[n] += weight * max(products[h, n], f32(0))
        block += count
    keep_alive(memory, inputs)


@kernel
def _rank(bits: int) -> int:
    """From a float's bits to a number below 2 ** 32 that is in the floats' order. Both zeros have the same."""
    return 2**31 + (-(bits & 0x7FFFFFFF) if bits < 0 else bits)


@routine
def pick_piece(arguments: int, row: int) -> None:
    """Finds the rank of the last block that is picked, a byte at a time, and then collects the blocks."""
    job = read(arguments, _Scored, 0)
    own, t = read(job.call, SelectCall, 0), job.first_row + row
    blocks, out = (place_of(job.call, t).position + 1) // own.span, ints(own.out + 4 * t * own.picked, own.picked)
    if blocks <= own.picked:
        for block in range(blocks):
            out[block] = block
        return
    bits, threshold, wanted = ints(job.scores + 4 * row * job.blocks, blocks), 0, own.picked
    for shift in range(24, -8, -8):
        counts, byte = np.zeros(256, np.int64), 255
        for block in range(blocks):
            leading = _rank(np.int64(bits[block])) >> shift
            if leading >> 8 == threshold:
                counts[leading & 255] += 1
        while counts[byte] < wanted:
            wanted, byte = wanted - counts[byte], byte - 1
        threshold = threshold << 8 | byte
    done = 0
    for block in range(blocks):
        rank = _rank(np.int64(bits[block]))
        if rank > threshold or (rank == threshold and wanted):
            out[done], done, wanted = block, done + 1, wanted - (rank == threshold)


@routine
def select(arguments: int, _: int) -> None:
    own, blocks = read(arguments, SelectCall, 0), 1
    for sequence in range(own.sequence_count):
        blocks = max(blocks, ints(own.sequences + 16 * sequence, 4)[2] // own.span)
    scores = np.empty(min(own.tokens, SCORED_TOKENS) * blocks, np.float32)
    for first in range(0, own.tokens, SCORED_TOKENS):
        rows = min(SCORED_TOKENS, own.tokens - first)
        job = on_stack(_Scored(call=arguments, first_row=first, scores=address_of(scores), blocks=blocks))
        if blocks > own.picked:
            share(own.pool, own.score_piece, job, rows * -(-blocks // SEGMENT), rows * blocks * own.heads * own.depth)
        share(own.pool, own.pick_piece, job, rows, 64 * rows * blocks)
    keep_alive(scores)


class AttendCall(NamedTuple):
    tokens: int
    sequences: int
    sequence_count: int
    pages: int
    states: int
    queries: int
    query_step: int
    """The floats from one head to the next."""
    heads: int
    kv_heads: int
    depth: int
    value_depth: int
    piece_heads: int
    scale: float
    sinks: int
    kind: int
    key_operand: int
    """Keys of one KV head, as a matrix."""
    keys: int
    values: int
    row_bytes: int
    span: int
    picks: int
    picked: int
    block_rows: int
    """The rows that one pick stands for."""
    recent: int
    history: int
    window: int
    out: int


@kernel
def _copy(source: int, target: int, size: int) -> None:
    """Of an even number of bytes."""
    from_here, to_here = pointer(source, np.uint16), pointer(target, np.uint16)
    for i in range(size // 2):
        to_here[i] = from_here[i]


@routine
def attend(arguments: int, piece: int) -> None:
    """Some heads of one token. Its keys and values are gathered a block at a time, into pages of their own."""
    own = read(arguments, AttendCall, 0)
    group, size = own.heads // own.kv_heads, 2 if own.kind == F16 else 4
    pair, part = divmod(piece, -(-group // own.piece_heads))
    kv_head, t = divmod(pair, own.tokens)
    head, rows = kv_head * group + part * own.piece_heads, min(own.piece_heads, group - part * own.piece_heads)
    place, query = place_of(arguments, t), own.queries + 4 * (t * own.heads + head) * own.query_step
    query_memory, inputs = _query_rows(query, own.query_step, rows, own.depth, own.scale * LOG2_E)
    memory, softmax = start_softmax(rows, own.value_depth)
    for r in range(rows if own.sinks else 0):
        floats(softmax.peaks, rows)[r] = floats(own.sinks, own.heads)[head + r] * f32(LOG2_E)
        floats(softmax.totals, rows)[r] = 1

    head_bytes, padded_bytes = own.depth * size, read(own.key_operand, Operand, 0).row_bytes
    gathered = np.empty(2 * BLOCK * padded_bytes + 64, np.uint8)
    if head_bytes < padded_bytes:
        gathered[:] = 0
    keys = -(-address_of(gathered) // 64) * 64
    values, pages = keys + BLOCK * padded_bytes if own.values else keys, np.empty(BLOCK // SPAN + 2, np.int64)
    for n in range(len(pages)):
        pages[n] = values + n % (BLOCK // SPAN) * SPAN * padded_bytes

    blocks, unfinished = divmod((place.position + 1) // own.span if own.keys else 0, own.block_rows)
    picked, recent = min(own.picked, blocks) if own.picks else blocks, min(own.window, place.position + 1)
    total = recent + picked * own.block_rows + unfinished
    for first in range(0, total, BLOCK):
        count = min(BLOCK, total - first)
        for n in range(count):
            if first + n < recent:
                position = place.position - first - n
                source = recent_row(place, position, own.recent, own.depth, own.history, own.window, own.depth)
                put_row(own.kind, source, own.depth, keys + n * padded_bytes)
                continue
            block, offset = divmod(first + n - recent, own.block_rows)
            if own.picks:
                block = ints(own.picks + 4 * t * own.picked, picked)[block] if block < picked else blocks
            row = row_number(place.pages, block * own.block_rows + offset, own.span)
            start = row * own.row_bytes + kv_head * head_bytes
            _copy(own.keys + start, keys + n * padded_bytes, head_bytes)
            if own.values:
                _copy(own.values + start, values + n * padded_bytes, head_bytes)
        _score_rows(own.key_operand, keys, count, inputs, softmax.scores, np.int64(SCORE_STRIDE))
        for r in range(rows):
            weigh_row(softmax, r, count, np.int64(0), count)
        add_values(softmax, own.kind, address_of(pages), count, np.int64(0), SPAN * size, padded_bytes)

    for r in range(rows):
        finish_row(softmax, r, floats(own.out + 4 * (t * own.heads + head + r) * own.value_depth, own.value_depth))
    keep_alive(query_memory, inputs, memory, gathered, pages)
