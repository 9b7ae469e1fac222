"""Feed-forward networks, with their tokens grouped by expert. A pair is one (token, expert)."""

from typing import NamedTuple

import numpy as np
from numba import carray

from gpud.device.cpu.float_products import read_floats
from gpud.device.cpu.matmul import OPERAND_BYTES, piece_rows, prepare_inputs, token_batch
from gpud.device.cpu.memory import MAX_NODES, NODE_STEP
from gpud.device.cpu.native import address_of, call, floats, ints, keep_alive, kernel, on_stack, pointer, read, routine
from gpud.device.cpu.operand import PIECE_STEP, Operand, Product, input_rows
from gpud.device.cpu.rowwise import PIECE_TOKENS, ROW_COST, exp, piece_tokens
from gpud.device.cpu.thread_pool import node_count, share

f32 = np.float32
NO_BIAS = -1
PARTS_BYTES, BAND_STEP = 8 * 2**20, 256
"""The pairs' results are made and added a band of columns at a time, so that they stay in cache."""
SILU, GELU, RELU2 = range(3)
ACTIVATIONS = {"silu": SILU, "gelu": GELU, "relu2": RELU2}


class ExpertMlp(NamedTuple):
    """An `MlpLayout`, as kernels see it."""

    operands: int
    """Those for gate and up, and then down's."""
    gate_up_count: int
    hidden: int
    width: int
    interleaved: int
    bias_kind: int
    gate_up_bias: int
    down_bias: int
    limit: float
    """0 for none."""
    alpha: float
    up_offset: float
    activation: int


class ExpertsCall(NamedTuple):
    """out [tokens, hidden] = plus + the weighted sum over ids [tokens, top_k] of the experts that `table` has."""

    pool: int
    prepare_piece: int
    inner_piece: int
    outer_piece: int
    sum_piece: int
    mlp: int
    table: int
    experts: int
    x: int
    ids: int
    weights: int
    tokens: int
    top_k: int
    plus: int
    """0 for none."""
    out: int


class _Job(NamedTuple):
    """The arrays of one call. All but `places` are in the order of the sorted pairs."""

    experts: int
    places: int
    groups: int
    pairs: int
    inputs: int
    """The addresses [gate_up_count, pairs] of rows of inputs."""
    inner: int
    """The same [pairs] for down."""
    parts: int
    """float32 [pairs, columns]: each pair's result, in one band of the hidden size."""
    first_column: int
    columns: int
    inner_rows: int
    outer_rows: int
    """Of a piece."""


class _Group(NamedTuple):
    """Some of one expert's pairs."""

    address: int
    first: int
    pairs: int


@kernel
def _multiply(
    mlp: ExpertMlp, number: int, group: _Group, first: int, count: int, inputs: int, out: int, stride: int
) -> None:
    """With `count` rows of one of the expert's operands, and their biases. `inputs` are those of all pairs."""
    matrix, is_down = read(mlp.operands, Operand, number), number == mlp.gate_up_count
    row = first + (mlp.width if number and not is_down else 0)
    up_follows = row < mlp.width and not is_down and not mlp.interleaved and mlp.activation != RELU2
    product = Product(
        operand=mlp.operands + number * OPERAND_BYTES,
        memory=group.address,
        first=first,
        rows=count,
        inputs=inputs + 8 * group.first,
        tokens=group.pairs,
        out=out,
        out_stride=stride,
        then=group.address + (mlp.width + row) * matrix.row_bytes if up_follows else 0,
    )
    call(matrix.multiply, (on_stack(product),))
    if mlp.bias_kind != NO_BIAS:
        bias = read_floats(
            mlp.bias_kind, group.address + (mlp.down_bias if is_down else mlp.gate_up_bias), row, count, 1
        )
        for t in range(group.pairs):
            results = floats(out + t * stride, count)
            for i in range(count):
                results[i] += bias[i]


@kernel
def _activate(mlp: ExpertMlp, gates: np.ndarray, ups: np.ndarray) -> None:
    """Replaces the gates."""
    limit, alpha = f32(mlp.limit), f32(mlp.alpha)
    if limit:
        for i in range(len(gates)):
            gate, up = gates[i], ups[i]
            gate, up = limit if gate > limit else gate, limit if up > limit else -limit if up < -limit else up
            gates[i] = (up + f32(mlp.up_offset)) * gate / (f32(1) + exp(-alpha * gate))
    elif mlp.activation == RELU2:  # whose one product is here
        for i in range(len(gates)):
            gates[i] = f32(0) if gates[i] < 0 else gates[i] * gates[i]
    elif mlp.activation == GELU:
        for i in range(len(gates)):
            gate = gates[i]
            gates[i] = gate * ups[i] / (f32(1) + exp(-gate * (f32(1.5957691216) + f32(0.0713548163) * gate * gate)))
    else:
        for i in range(len(gates)):
            gates[i] = gates[i] * ups[i] / (f32(1) + exp(-gates[i]))


@routine
def inner_piece(arguments: int, piece: int) -> None:
    """A slice of one group's activations, which become down's inputs."""
    job = read(arguments, _Job, 0)
    mlp = read(read(job.experts, ExpertsCall, 0).mlp, ExpertMlp, 0)
    slices = -(-mlp.width // job.inner_rows)
    group, first = read(job.groups, _Group, piece // slices), piece % slices * job.inner_rows
    count = min(job.inner_rows, mlp.width - first)
    both, parted = np.empty((group.pairs, 2 * count + 16), np.float32), np.empty(2 * count, np.float32)
    out, stride = address_of(both), both.strides[0]
    if mlp.interleaved:
        _multiply(mlp, np.int64(0), group, 2 * first, 2 * count, job.inputs, out, stride)
    else:
        up, up_row = mlp.gate_up_count - 1, first + (mlp.width if mlp.gate_up_count == 1 else 0)
        _multiply(mlp, np.int64(0), group, first, count, job.inputs, out, stride)
        if mlp.activation != RELU2:
            _multiply(mlp, up, group, up_row, count, job.inputs + 8 * up * job.pairs, out + 4 * count, stride)
    prepare = read(mlp.operands, Operand, mlp.gate_up_count).prepare
    for t in range(group.pairs):
        row = both[t]  # Numba takes the rows that iterating gives for strided ones, and loops over those are slow
        if mlp.interleaved:
            for i in range(count):
                parted[i], parted[count + i] = row[2 * i], row[2 * i + 1]
            row = parted
        _activate(mlp, row[:count], row[count:])
        call(prepare, (address_of(row), count, pointer(job.inner, np.int64)[group.first + t], first))
    keep_alive(both, parted)


@routine
def outer_piece(arguments: int, piece: int) -> None:
    """A slice of one group's outputs."""
    job = read(arguments, _Job, 0)
    mlp = read(read(job.experts, ExpertsCall, 0).mlp, ExpertMlp, 0)
    slices = -(-job.columns // job.outer_rows)
    group, first = read(job.groups, _Group, piece // slices), piece % slices * job.outer_rows
    out, count = job.parts + 4 * (group.first * job.columns + first), min(job.outer_rows, job.columns - first)
    _multiply(mlp, mlp.gate_up_count, group, job.first_column + first, count, job.inner, out, 4 * job.columns)


@routine
def sum_piece(arguments: int, piece: int) -> None:
    """Parts are added in the order of `ids`, so that a sum does not depend on the threads."""
    job = read(arguments, _Job, 0)
    own = read(job.experts, ExpertsCall, 0)
    hidden, columns, places = read(own.mlp, ExpertMlp, 0).hidden, job.columns, pointer(job.places, np.int64)
    for t in piece_tokens(piece, own.tokens):
        start = 4 * (t * hidden + job.first_column)
        total, plus = floats(own.out + start, columns), floats(own.plus + start, columns)
        for i in range(columns):
            total[i] = plus[i] if own.plus else 0
        for pair in range(t * own.top_k, (t + 1) * own.top_k):
            if places[pair] >= 0:
                weight = pointer(own.weights, np.float32)[pair]
                part = floats(job.parts + 4 * places[pair] * columns, columns)
                for i in range(columns):
                    total[i] += weight * part[i]


@kernel
def _group(ids: np.ndarray, table: np.ndarray, most: int, nodes: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Sort (token, expert) pairs by expert, and experts by their NUMA node.

    Returns each pair's place or -1, the `_Group`s, and the number of places.
    """
    counts = np.zeros(len(table), np.int64)
    for expert in ids:
        if expert >= 0 and table[expert]:
            counts[expert] += 1
    groups = np.empty((len(table) + len(ids) // most, 3), np.int64)
    used = start = 0
    for node in range(nodes):
        for expert in range(len(table)):
            if nodes > 1 and table[expert] // NODE_STEP % MAX_NODES % nodes != node:
                continue
            count = counts[expert]
            parts = -(-count // most)
            for part in range(parts):
                first = part * count // parts
                groups[used, 0], groups[used, 1] = table[expert], start + first
                groups[used, 2] = (part + 1) * count // parts - first
                used += 1
            counts[expert] = start
            start += int(count)
    places = np.empty(len(ids), np.int64)
    for pair, expert in enumerate(ids):
        places[pair] = -1
        if expert >= 0 and table[expert]:
            places[pair] = counts[expert]
            counts[expert] += 1
    return places, groups[:used], start


@routine
def experts(arguments: int, _: int) -> None:
    own = read(arguments, ExpertsCall, 0)
    mlp, pool, tokens = read(own.mlp, ExpertMlp, 0), own.pool, own.tokens
    gate, down = read(mlp.operands, Operand, 0), read(mlp.operands, Operand, mlp.gate_up_count)
    ids, table = ints(own.ids, tokens * own.top_k), carray(pointer(own.table, np.int64), own.experts)
    places, groups, pairs = _group(ids, table, token_batch(max(gate.input_bytes, down.input_bytes)), node_count(pool))

    x_memory, token_inputs = prepare_inputs(pool, own.prepare_piece, mlp.operands, mlp.gate_up_count, own.x, tokens)
    inputs = np.empty((mlp.gate_up_count, pairs), np.int64)
    for pair, place in enumerate(places):
        for n in range(mlp.gate_up_count if place >= 0 else 0):
            inputs[n, place] = token_inputs[n, pair // own.top_k]
    inner_memory, inner = input_rows(pairs, down.input_bytes)
    band = min(max(PARTS_BYTES // (4 * max(pairs, 1) * BAND_STEP), 1) * BAND_STEP, mlp.hidden)
    parts = np.empty((pairs, band), np.float32)

    for first in range(0, mlp.hidden, band):
        columns = min(band, mlp.hidden - first)
        job = _Job(
            experts=arguments,
            places=address_of(places),
            groups=address_of(groups),
            pairs=pairs,
            inputs=address_of(inputs),
            inner=address_of(inner),
            parts=address_of(parts),
            first_column=first,
            columns=columns,
            inner_rows=piece_rows(pool, gate.row_bytes, len(groups) * mlp.width, down.input_step),
            outer_rows=piece_rows(pool, down.row_bytes, len(groups) * columns, PIECE_STEP),
        )
        address, products = on_stack(job), pairs * mlp.hidden * mlp.width
        if first == 0:
            share(pool, own.inner_piece, address, len(groups) * -(-mlp.width // job.inner_rows), 2 * products)
        share(pool, own.outer_piece, address, len(groups) * -(-columns // job.outer_rows), products)
        share(pool, own.sum_piece, address, -(-tokens // PIECE_TOKENS), ROW_COST * pairs * columns)
    keep_alive(places, groups, x_memory, inputs, inner_memory, inner, parts)
