"""Finds a model's weights among a checkpoint's tensors, by their names and shapes."""

import math
import re
from collections.abc import Sequence
from itertools import count, takewhile
from typing import NamedTuple

from msgspec.structs import replace

from gpud.checkpoint.architecture import Architecture
from gpud.checkpoint.families import FAMILIES
from gpud.checkpoint.layout import AsStored, DenseWeight, Layout
from gpud.checkpoint.readers import gguf, is_stored, read_matrices
from gpud.checkpoint.refusal import Unsupported, for_experts_backend
from gpud.checkpoint.shards import Tensor
from gpud.checkpoint.spec import ModelSpec
from gpud.checkpoint.tensors import TensorTable, Wanted
from gpud.formats.floats import Floats
from gpud.formats.format import DTYPES
from gpud.formats.matrix import Matrix, Stack
from gpud.formats.mlp import Activation, Clamp, MlpLayout
from gpud.formats.mxfp4 import Mxfp4
from gpud.formats.weight import StoredMatrix, Weight, assemble
from gpud.layers.layer import FeedForward, Integers, Projection, Table, Tensors, Vector


class _Scheme(NamedTuple):
    """A way to name a layer's experts: gate, up and down, or one name for the first two."""

    fused: bool
    """Whether a tensor holds all the experts. Otherwise its name has a place for the index."""
    names: tuple[str, ...]

    def found(self, prefix: str, table: TensorTable) -> bool:
        return any(is_stored(table, prefix + name.format(0)) for name in self.names)


_PROJECTIONS = ("gate_proj.weight", "up_proj.weight", "down_proj.weight")
_SCHEMES_WITH_BIASES = (
    _Scheme(True, ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")),
    _Scheme(True, ("mlp.experts.gate", "mlp.experts.up", "mlp.experts.down")),  # GGUF's, as gpud names them
)
_SCHEMES = (
    *_SCHEMES_WITH_BIASES,
    _Scheme(True, ("mlp.experts.gate_up_proj.weight", "mlp.experts.down_proj.weight")),
    _Scheme(True, ("experts.gate_up_proj", "experts.down_proj")),
    _Scheme(False, tuple("experts.{}." + name for name in _PROJECTIONS)),
    _Scheme(True, ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight")),
    _Scheme(True, ("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj")),
    _Scheme(False, tuple("mlp.experts.{}." + name for name in _PROJECTIONS)),
    _Scheme(False, tuple(f"block_sparse_moe.experts.{{}}.w{n}.weight" for n in (1, 3, 2))),
)
_UNGATED = ("up_proj.weight", "down_proj.weight")
_UNGATED_SCHEMES = (
    _Scheme(False, tuple("mixer.experts.{}." + name for name in _UNGATED)),
    _Scheme(True, ("mixer.experts.up_proj", "mixer.experts.down_proj")),
    _Scheme(True, ("mlp.experts.up", "mlp.experts.down")),
)
_SPELLINGS = {
    "mlp.gate": (
        *("mlp.router", "block_sparse_moe.gate", "block_sparse_moe.router.layer", "block_sparse_moe.router"),
        *("mlp", "block_sparse_moe"),  # MiniMax has the router's score bias beside it
    ),
}
"""A module as layers name it -> what else checkpoints call it."""
_ENDS = (("embed_tokens", "norm"), ("embeddings", "norm_f"))
"""What checkpoints call the embedding and the last norm."""
_WITH_ROPE_DIVISORS = ("gemma4_text", "llama")
"""The families whose RoPE scaling a GGUF file has as a tensor."""
LAYER = re.compile(r"(model|model\.language_model|language_model\.model|backbone)\.layers\.(\d{1,9})\.")
_EXPERT = re.compile(r"\.(experts|block_sparse_moe\.(in|out)put_linear)\.")
_HARMLESS = re.compile(
    r"""
      (model\.)?(mtp|mtp_\w+)\..*                                             # heads that predict further tokens
    | (model\.)?(visual|vision_tower|vision_model|multi_modal_projector)\..*  # which no text passes through
    | (model\.)?(mm_projector|embed_vision|embed_audio|audio_tower)\..*       # nor through these
    | (model\.)?vision_embedder\..*                                           # nor Gemma 4 12B's
    | .*\.(original_)?inv_freq                                                # RoPE's frequencies, in old files
    | .*[._](input|output|activation)_(scale|global_scale|zero_point)         # for engines that quantise activations
    | .*\.((q|k|v|kv|prob)_(scale|zero_point)|[kv]_proj\.[kv]_bias)           # or the KV cache
    """,
    re.VERBOSE,
)


def find_layout(spec: ModelSpec, tensors: dict[str, Tensor]) -> tuple[ModelSpec, Layout]:
    """Also returns `spec`, with what only the tensors can tell."""
    if name := next((name for name in tensors if name.endswith("weight.absmax")), None):
        raise Unsupported(f"tensor {name} is quantised by bitsandbytes, which is not supported")
    tensors = FAMILIES[spec.family].rename(tensors)
    table, root = TensorTable(tensors, spec.quantisation), _find_root(tensors)
    spec, name, experts = find_experts(spec, table, root)
    if stray := next((name for name in _strays(spec, table) if _EXPERT.search(name)), None):
        raise Unsupported(f"tensor {stray} has no part in the experts that config.json describes")
    if spec.architecture is None:
        return spec, Layout(name, experts, {})

    try:
        dense = _find_dense(spec, spec.architecture, table, root)
        if strays := _strays(spec, table):
            raise Unsupported(f"tensor {strays[0]} has no part in the model that config.json describes")
    except Unsupported as error:
        if not experts:
            raise
        return replace(spec, architecture=None, refusal=for_experts_backend(error.cause)), Layout(name, experts, {})
    if not experts:
        spec = replace(spec, dense_layout=next(w.layout for w in dense.values() if isinstance(w.layout, MlpLayout)))
    return spec, Layout(name, experts, dense)


def _strays(spec: ModelSpec, table: TensorTable) -> list[str]:
    """The unused tensors that might change the model's answers. Layers past the last one predict further tokens."""

    def is_harmless(name: str) -> bool:
        layer = LAYER.match(name)
        return bool(_HARMLESS.fullmatch(name) or (layer and int(layer[2]) >= spec.layers))

    return sorted(name for name in table.unused if not is_harmless(name))


def _find_root(tensors: dict[str, Tensor]) -> str:
    """The module that holds the embedding and the layers."""
    return next((layer[1] for layer in map(LAYER.match, tensors) if layer), "model")


def find_experts(spec: ModelSpec, table: TensorTable, root: str) -> tuple[ModelSpec, str, list[Weight]]:
    if not spec.moe_layers:
        return spec, "dense", []
    prefixes = {n: f"{root}.layers.{n}." for n in spec.moe_layers}
    schemes = (
        _UNGATED_SCHEMES
        if spec.activation == "relu2"
        else _SCHEMES_WITH_BIASES
        if _has_biases(spec.clamp)
        else _SCHEMES
    )
    scheme = next((s for s in schemes if any(s.found(prefix, table) for prefix in prefixes.values())), None)
    if scheme is None:
        raise Unsupported("there are no expert tensors in a layout that gpud knows")
    if spec.architecture is None:
        prefixes = {n: prefix for n, prefix in prefixes.items() if scheme.found(prefix, table)}

    experts: list[Weight] = []
    layouts: list[MlpLayout] = []
    for n, prefix in prefixes.items():
        names = [prefix + name for name in scheme.names]
        if scheme.fused:
            found = find_mlps(table, names, spec.hidden, spec.expert_width, spec.experts, spec.clamp, spec.activation)
        else:
            each = ([name.format(index) for name in names] for index in range(spec.experts))
            found = [
                find_mlps(table, own, spec.hidden, spec.expert_width, None, spec.clamp, spec.activation)[0]
                for own in each
            ]
        if len(kinds := {layout for _, layout in found}) > 1:
            formats = sorted({matrix.format.name for layout in kinds for matrix in layout.matrices})
            raise Unsupported(
                f"the experts of layer {n} differ in dtype or in how they are scaled: {', '.join(formats)}"
            )
        experts += [weight for weight, _ in found]
        layouts.append(kinds.pop())

    name = "fused" if scheme.fused else "per expert"
    if isinstance(layouts[0].down.format, Mxfp4):
        name = "MXFP4"
    elif scheme.fused and _is_transposed(table, names, spec.hidden, spec.expert_width):
        name = "fused, transposed"
    return replace(spec, moe_layers=tuple(prefixes), expert_layouts=tuple(layouts)), name, experts


def _is_transposed(table: TensorTable, names: Sequence[str], hidden: int, width: int) -> bool:
    return [table.shape_of(name)[1:] for name in names] == [(hidden, 2 * width), (width, hidden)]


def find_mlps(
    table: TensorTable,
    names: Sequence[str],
    hidden: int,
    width: int,
    experts: int | None = None,
    clamp: Clamp | None = None,
    activation: Activation = "silu",
) -> list[tuple[Weight, MlpLayout]]:
    """One, or one for each of so many `experts`."""
    *first_names, down_name = names
    transposed = _is_transposed(table, names, hidden, width)
    is_joined = len(first_names) == 1 and activation != "relu2"
    rows, gate_and_up = 2 * width if is_joined else width, is_joined and not _has_biases(clamp)
    wanted = [Wanted(name, rows, hidden, experts, transposed, gate_and_up) for name in first_names]
    wanted.append(Wanted(down_name, hidden, width, experts, transposed))
    stored = [part for one in wanted for part in _by_part(read_matrices(table, one), experts or 1)]
    *gate_up, down = (matrices[0].matrix for matrices in stored)
    if not _has_biases(clamp):
        layout = MlpLayout(tuple(gate_up), down, clamp=clamp, activation=activation)
        return [(assemble(own), layout) for own in zip(*stored, strict=True)]

    assert experts
    dtype = table.take(f"{down_name}_bias", experts, hidden).dtype
    biases = [one.spans(table.take(f"{one.name}_bias", experts, one.rows, dtypes=[dtype])) for one in wanted]
    layout = MlpLayout(tuple(gate_up), down, interleaved=len(gate_up) == 1, bias=dtype, clamp=clamp)
    offsets = [layout.places.gate_up_bias + n * biases[0][0].size for n in range(len(gate_up))] + [
        layout.places.down_bias
    ]
    return [
        (assemble(own, list(zip(offsets, spans, strict=True))), layout)
        for own, spans in zip(zip(*stored, strict=True), zip(*biases, strict=True), strict=True)
    ]


def _has_biases(clamp: Clamp | None) -> bool:
    """gpt-oss's experts do, and they alone have an offset in their activation."""
    return bool(clamp and clamp.offset)


def _by_part(matrices: list[StoredMatrix], count: int) -> list[list[StoredMatrix]]:
    """A list of `count`, or one for gate and one for up if a reader has split them."""
    parts = len(matrices) // count
    return [matrices[part::parts] for part in range(parts)]


def _find_dense(spec: ModelSpec, model: Architecture, table: TensorTable, root: str) -> dict[str, DenseWeight]:
    embedding, norm = next((names for names in _ENDS if f"{root}.{names[1]}.weight" in table), _ENDS[0])
    ends: Tensors = {
        "embedding": Projection({f"{root}.{embedding}": spec.vocab}, model.hidden),
    }
    head = "language_model.lm_head" if root == "language_model.model" else "lm_head"
    if not model.tied_embeddings or is_stored(table, f"{head}.weight"):  # a fine-tune may untie it, and keep the config
        ends["head"] = Projection({head: spec.vocab}, model.hidden)
    # The embedding is read a row at a time, which FP8's kernels cannot do.
    table.take(f"{root}.{embedding}.weight", spec.vocab, model.hidden, dtypes=gguf.READABLE)
    last = model.residual.tensors("norm", model.hidden, Vector({f"{norm}.weight": model.hidden}, model.norm_offset))
    if "rope_freqs.weight" in table and spec.family in _WITH_ROPE_DIVISORS:
        ends["rope_divisors"] = Vector({"rope_freqs.weight": len(model.rope.frequencies)})
    dense = find_declared(table, "", ends) | find_declared(table, f"{root}.", last)
    for n, layer in enumerate(model.layers):
        found = find_declared(table, f"{root}.layers.{n}.", layer.tensors(model.residual, model.norm_offset))
        dense |= {f"{n}.{key}": weight for key, weight in found.items()}
    return dense


def find_declared(table: TensorTable, prefix: str, tensors: Tensors) -> dict[str, DenseWeight]:
    """A projection's bias is found under KEY_bias."""

    def spelt(name: str) -> str:
        module, _, leaf = name.rpartition(".")
        spellings = (f"{prefix}{other}.{leaf}" for other in _SPELLINGS.get(module, ()))
        return next((other for other in spellings if is_stored(table, other)), prefix + name)

    def vector(declared: Vector) -> DenseWeight:
        parts = [table.take(spelt(name), *shape) for name, shape in declared.shapes().items()]
        stored = [StoredMatrix(Matrix(Floats(p.dtype), math.prod(p.shape), 1), gguf.in_order(p)) for p in parts]
        return _stacked(stored)._replace(decoded=DTYPES["F32"], offset=declared.offset)

    found = {}
    for key, declared in tensors.items():
        if isinstance(declared, Vector):
            found[key] = vector(declared)
        elif isinstance(declared, FeedForward):
            found[key] = _find_network(table, prefix, declared)
        elif isinstance(declared, Integers):
            tensor = table.take(spelt(declared.name), *declared.shape, dtypes=["I64", "I32"])
            found[key] = _as_stored(tensor, in_memory=tensor.span.size)
        elif isinstance(declared, Table):
            shards = _find_shards(table, prefix + declared.module, declared.depth)
            found |= {f"{key}.{n}": _as_stored(shard, in_memory=0) for n, shard in enumerate(shards)}
            scale = f"{declared.module}.weight_scale"
            if shards[0].dtype == "F8_E4M3" or prefix + scale in table:
                found[f"{key}_scale"] = vector(Vector({scale: (1,) * len(table.shape_of(prefix + scale))}))
        else:
            wanted = [Wanted(spelt(f"{name}.weight"), rows, declared.depth) for name, rows in declared.modules.items()]
            stored = [read_matrices(table, one)[0] for one in wanted]
            found[key] = _stacked(stored)._replace(
                decoded=stored[0].matrix.format.input_dtype if declared.decoded else None
            )
            if declared.bias:
                found[f"{key}_bias"] = vector(Vector({f"{name}.bias": rows for name, rows in declared.modules.items()}))
    return found


def _find_network(table: TensorTable, prefix: str, network: FeedForward) -> DenseWeight:
    module = f"{prefix}{network.module}."
    joined = ("input_linear.weight", "output_linear.weight")
    leaves = (
        _UNGATED if network.activation == "relu2" else joined if is_stored(table, module + joined[0]) else _PROJECTIONS
    )
    names = [module + leaf for leaf in leaves]
    return DenseWeight(
        *find_mlps(table, names, network.hidden, network.width, None, network.clamp, network.activation)[0]
    )


def _find_shards(table: TensorTable, module: str, depth: int) -> list[Tensor]:
    """Of one dtype, and with any number of rows. transformers may save empty ones."""
    names = [*takewhile(table.__contains__, (f"{module}.shard_{n}.weight" for n in count()))] or [f"{module}.weight"]
    dtypes = [dtype for dtype in (*gguf.READABLE, "F8_E4M3") if dtype == table.dtype_of(names[0])] or gguf.READABLE
    shards = [table.take(name, *table.shape_of(name)[:1], depth, dtypes=dtypes) for name in names]
    if not any(shard.span.size for shard in shards):
        raise Unsupported(f"tensor {names[0]} is empty")
    return [shard for shard in shards if shard.span.size]


def _as_stored(tensor: Tensor, in_memory: int) -> DenseWeight:
    return DenseWeight(Weight((tensor.span,)), AsStored(tensor.dtype, tensor.shape, in_memory))


def _stacked(stored: Sequence[StoredMatrix]) -> DenseWeight:
    return DenseWeight(assemble(stored), Stack(tuple(one.matrix for one in stored)))
