"""Writes tests/data/quantised: for each format, a matrix as its own library stores it, and as that library decodes it.

The libraries are heavy, so no test imports them. To write the files again, install compressed-tensors 0.21.0,
auto-round 0.16.1 and nvidia-modelopt 0.49.0 beside torch, and run `python -m tests.support.library_fixtures`.

Each matrix holds every code. Scales have few bits, so that a library's 16-bit arithmetic rounds nothing.
"""

import json
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

FOLDER = Path(__file__).parents[1] / "data" / "quantised"
SIDE = 64
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()


def every(count, shape=(SIDE, SIDE)):
    return (torch.randperm(shape[0] * shape[1]) % count).reshape(shape)


def short_scales(shape):
    return (1 + every(7, shape)) * 2.0 ** -torch.randint(4, 9, shape)


def spread(grid):
    return grid.repeat_interleave(SIDE // grid.shape[0], 0).repeat_interleave(SIDE // grid.shape[1], 1)


def integer_layer(bits, group, lowest_zero=0):
    shape = (SIDE, SIDE // group if group > 0 else 1)
    scales, zeros = short_scales(shape), every(2**bits, shape) + lowest_zero
    layer = torch.nn.Linear(SIDE, SIDE, bias=False)
    layer.weight.data = (every(2**bits) - spread(zeros)) * spread(scales)
    return layer, scales, zeros


def awq(group):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm

    layer, scales, zeros = integer_layer(4, group)
    packed = WQLinear_GEMM.from_linear(layer, 4, group, scales=scales.T, zeros=zeros.T, device="cpu")
    values = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, group if group > 0 else SIDE).T
    return {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}, packed.state_dict(), values


def gptq(version, bits, group):
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    layer, scales, zeros = integer_layer(bits, group, lowest_zero=version == "gptq")
    packed = (qlinear_torch_zp if version == "gptq" else qlinear_torch).QuantLinear(
        bits, group, SIDE, SIDE, False, g_idx=True
    )
    packed.device = "cpu"
    packed.pack(layer, scales, zeros, device="cpu")
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "checkpoint_format": version}
    return config, packed.state_dict(), packed(torch.eye(SIDE)).T


def compressed(form, state, **weights):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme

    scheme, compressor = (
        QuantizationScheme(targets=["Linear"], weights=weights),
        BaseCompressor.get_value_from_registry(form),
    )
    stored = compressor.compress(state, scheme)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=form).model_dump(mode="json")
    return config, stored, compressor.decompress(stored, scheme)["weight"]


def compressed_integers(form, bits, strategy, symmetric):
    shape = {"group": (SIDE, SIDE // 32), "channel": (SIDE, 1), "tensor": (1, 1)}[strategy]
    half = 2 ** (bits - 1)
    scales, zeros = short_scales(shape), (every(2**bits, shape) - half) * (not symmetric)
    state = {"weight": (every(2**bits) - half - spread(zeros)) * spread(scales)}
    for name, grid in {"weight_scale": scales, "weight_zero_point": zeros.to(torch.int8)}.items():
        state[name] = grid[0] if strategy == "tensor" else grid
    group = {"group_size": 32} if strategy == "group" else {}
    return compressed(form, state, type="int", num_bits=bits, strategy=strategy, symmetric=symmetric, **group)


def compressed_fp8(strategy, shape, **more):
    scales = short_scales(shape)
    state = {"weight": E4M3[every(256)] * spread(scales), "weight_scale": scales[0] if strategy == "tensor" else scales}
    return compressed("float-quantized", state, type="float", num_bits=8, strategy=strategy, **more)


def compressed_mx(form, bits):
    scales = 2.0 ** (every(64, (SIDE, SIDE // 32)) - 40)
    state = {"weight": (E2M1 if bits == 4 else E4M3)[every(2**bits)] * spread(scales), "weight_scale": scales}
    return compressed(
        form, state, type="float", num_bits=bits, strategy="group", group_size=32, scale_dtype=torch.uint8
    )


def nvfp4_scales():
    return E4M3[1 + every(126, (SIDE, SIDE // 16))]


def compressed_nvfp4():
    scales, whole = nvfp4_scales(), torch.tensor([512.0])
    state = {"weight": E2M1[every(16)] * spread(scales) / whole, "weight_scale": scales, "weight_global_scale": whole}
    return compressed("nvfp4-pack-quantized", state, type="float", num_bits=4, strategy="tensor_group", group_size=16)


def modelopt_nvfp4():
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    scales, whole = nvfp4_scales(), torch.tensor(3 / 1024)
    weight = E2M1[every(16)] * spread(scales) * whole
    packed, scales, whole = NVFP4QTensor.quantize(weight, 16, scales.to(torch.float8_e4m3fn), whole)
    values = packed.dequantize(torch.float32, scale=scales, double_scale=whole, block_sizes={-1: 16})
    stored = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": whole}
    return {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}, stored, values


def modelopt_fp8():
    from modelopt.torch.quantization.qtensor import FP8QTensor

    packed, scale = FP8QTensor.quantize(E4M3[every(256)] * 3 / 256)
    stored = {"weight": packed._quantized_data, "weight_scale": scale}
    return {"quant_method": "modelopt", "quant_algo": "FP8"}, stored, packed.dequantize(scale=scale)


def modelopt_mxfp8():
    from modelopt.torch.quantization.qtensor import MXFP8QTensor

    powers = every(64, (SIDE, SIDE // 32)) - 40
    packed, scales = MXFP8QTensor.quantize(E4M3[every(256)] * spread(2.0**powers), (powers + 127).to(torch.uint8))
    stored = {"weight": packed._quantized_data, "weight_scale": scales}
    return {"quant_method": "modelopt", "quant_algo": "MXFP8"}, stored, packed.dequantize(scale=scales)


WRITERS = {
    "awq": partial(awq, 32),
    "awq-rows": partial(awq, -1),
    "gptq-4": partial(gptq, "gptq", 4, 16),
    "gptq-8-rows": partial(gptq, "gptq", 8, -1),
    "gptq-v2-4": partial(gptq, "gptq_v2", 4, 32),
    "gptq-v2-8": partial(gptq, "gptq_v2", 8, 16),
    "ct-int4": partial(compressed_integers, "pack-quantized", 4, "group", True),
    "ct-int4-zeros": partial(compressed_integers, "pack-quantized", 4, "group", False),
    "ct-int8-zeros-rows": partial(compressed_integers, "pack-quantized", 8, "channel", False),
    "ct-bytes-rows": partial(compressed_integers, "int-quantized", 8, "channel", True),
    "ct-bytes-zeros-tensor": partial(compressed_integers, "int-quantized", 8, "tensor", False),
    "ct-fp8-tensor": partial(compressed_fp8, "tensor", (1, 1)),
    "ct-fp8-tiles": partial(compressed_fp8, "block", (2, 2), block_structure=[32, 32]),
    "ct-mxfp4": partial(compressed_mx, "mxfp4-pack-quantized", 4),
    "ct-mxfp8": partial(compressed_mx, "mxfp8-quantized", 8),
    "ct-nvfp4": compressed_nvfp4,
    "modelopt-nvfp4": modelopt_nvfp4,
    "modelopt-fp8": modelopt_fp8,
    "modelopt-mxfp8": modelopt_mxfp8,
}

if __name__ == "__main__":
    for name, write in WRITERS.items():
        torch.manual_seed(0)
        config, stored, values = write()
        tensors = {f"matrix.{key}": tensor for key, tensor in stored.items()} | {"decoded": values.float()}
        tensors = {key: tensor.detach().contiguous() for key, tensor in tensors.items()}
        save_file(tensors, FOLDER / f"{name}.safetensors", {"quantization_config": json.dumps(config)})
