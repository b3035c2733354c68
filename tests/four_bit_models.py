"""Tiny checkpoints in each published four-bit layout, and their exact weights, made without Legato."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from fp8_models import KEPT, compressed_tensors, modelopt, save_as
from safetensors.torch import load_file
from tiny_models import write_config

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_KEPT = rf"{KEPT}|.*(router\.proj|shared_expert_gate|conv1d|in_proj_[ab]|per_layer|experts\.\w+)"
_FIRST_NORM = "input_layernorm.weight"
_FOLDED = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.up_proj": ("mlp.down_proj",),
}


def awq(**changes):
    return {
        "quant_method": "awq",
        "bits": 4,
        "group_size": 128,
        "version": "gemm",
        "zero_point": True,
    } | changes


def gptq(**changes):
    return {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False} | changes


def int4(strategy="group", **weights):
    return compressed_tensors(strategy, "pack-quantized", num_bits=4, type="int", **weights)


class Kind(NamedTuple):
    format: str
    layout: str
    declaration: dict | None
    group: int | None  # None is a whole row
    symmetric: bool = True
    dtype: torch.dtype = torch.float16  # of int4's scales


_NVFP4 = compressed_tensors("tensor_group", "nvfp4-pack-quantized", num_bits=4, group_size=16)
_MXFP4 = compressed_tensors("group", "mxfp4-pack-quantized", num_bits=4, group_size=32)
KINDS = {
    "AWQ": Kind("int4", "awq", awq(), 128, symmetric=False),
    "GPTQ": Kind("int4", "gptq", gptq(), 128),
    "GPTQ with zeros": Kind("int4", "gptq", gptq(sym=False, group_size=64), 64, symmetric=False),
    "GPTQ v2": Kind(
        "int4", "gptq_v2", gptq(sym=False, group_size=-1, checkpoint_format="gptq_v2"), None, symmetric=False
    ),
    "int4": Kind("int4", "compressed", int4(group_size=32), 32, dtype=torch.bfloat16),
    "int4 with zeros": Kind("int4", "compressed", int4(group_size=256, symmetric=False), 256, False),
    "int4 by channel": Kind("int4", "compressed", int4("channel"), None, dtype=torch.bfloat16),
    "int4 in float32": Kind("int4", "compressed", int4(group_size=128), 128, dtype=torch.float32),
    "NVFP4": Kind("nvfp4", "compressed", _NVFP4, 16),
    "MXFP4": Kind("mxfp4", "compressed", _MXFP4, 32),
    "ModelOpt NVFP4": Kind("nvfp4", "modelopt", modelopt("NVFP4"), 16),
    "ModelOpt MXFP4": Kind("mxfp4", "modelopt", modelopt("W4A16_MXFP4"), 32),
    "undeclared NVFP4": Kind("nvfp4", "modelopt", None, 16),
}


def save_four_bit(bf16_folder, target_folder, kind, *, exact_folder=None, kept=_KEPT, dtype=None):
    """Quantise a saved model into one of KINDS, but for the modules that match `kept`. Returns the folder.

    `exact_folder` gets the same model in float32. With a `dtype`, all that is not quantised is stored in it,
    and lies between the values of bf16.
    """
    kind, chance = KINDS[kind], torch.Generator().manual_seed(0)
    plain = load_file(Path(bf16_folder) / "model.safetensors")
    is_gpt_oss = any(key.endswith("sinks") for key in plain)
    stored, exact = {}, {}
    for key, weight in plain.items():
        values = []
        for module, part in [(key.removesuffix(".weight"), weight)] if is_gpt_oss else _modules(key, weight):
            if part.ndim == 1 or re.fullmatch(kept, module):
                own = (
                    (part * (1 + torch.rand(part.shape, generator=chance) / 16)).to(dtype) if dtype else part
                )
                stored[f"{module}.weight" if part is not weight else key] = own.clone()
                values.append(own.float())
                continue
            each = [_quantize(matrix.float(), kind, chance) for matrix in part.reshape(-1, *part.shape[-2:])]
            for suffix in each[0][0]:
                tensors = [own[suffix].contiguous() for own, _ in each]
                stored[f"{module}.{suffix}"] = torch.stack(tensors) if part.ndim == 3 else tensors[0]
            values += [own for _, own in each]
        exact[key] = torch.cat([own.flatten() for own in values]).view(weight.shape)
    if exact_folder:
        save_as(bf16_folder, exact_folder, exact, None)
    return save_as(bf16_folder, target_folder, stored, kind.declaration)


def save_folded(bf16_folder, target_folder):
    """The same Llama in float16, as AWQ leaves it: columns are scaled, and their source undoes that."""
    chance = torch.Generator().manual_seed(0)
    tensors = {key: own.float() for key, own in load_file(Path(bf16_folder) / "model.safetensors").items()}
    for layer in [key.removesuffix(_FIRST_NORM) for key in tensors if key.endswith(_FIRST_NORM)]:
        for source, readers in _FOLDED.items():
            scales = 2 ** (4 * torch.rand(len(tensors[f"{layer}{source}.weight"]), generator=chance) - 2)
            for key in {f"{layer}{source}.weight", f"{layer}{source}.bias"} & tensors.keys():
                tensors[key] /= scales if tensors[key].ndim == 1 else scales[:, None]
            for reader in readers:
                tensors[f"{layer}{reader}.weight"] *= scales
    folder = save_as(bf16_folder, target_folder, {key: own.half() for key, own in tensors.items()}, None)
    return write_config(json.loads((folder / "config.json").read_text()) | {"dtype": "float16"}, folder)


def _modules(key, weight):
    """Quantisers give each projection of each expert a module."""
    block, _, name = key.rpartition(".")
    if name not in ("gate_up_proj", "down_proj"):
        return [(key.removesuffix(".weight"), weight)]
    names = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
    return [
        (f"{block}.{index}.{own}", part)
        for index, expert in enumerate(weight)
        for own, part in zip(names, expert.chunk(len(names)), strict=True)
    ]


def _quantize(matrix, kind, chance):
    """Its tensors and its exact values. Neighbouring scales and zeros differ, so that a mix-up shows."""
    rows, columns = matrix.shape
    group = kind.group or columns
    largest = F.pad(matrix, (0, -columns % group)).view(rows, -1, group).abs().amax(2)
    largest = largest.clamp_min(matrix.std()) * (1 + torch.rand(largest.shape, generator=chance) / 2)
    groups = torch.arange(columns) // group
    if kind.format == "int4":
        signs = 1 - 2 * torch.randint(2, largest.shape, generator=chance)  # AutoRound's may be negative
        scales = (signs * largest / 7).to(kind.dtype)
        zeros = torch.randint(*(8, 9) if kind.symmetric else (6, 11), scales.shape, generator=chance)
        codes = ((matrix / scales[:, groups]).round().long() + zeros[:, groups]).clamp(0, 15)
        exact = (codes - zeros[:, groups]) * scales.float()[:, groups]
        return _int4_tensors(kind, codes, scales, zeros, groups), exact
    if kind.format == "mxfp4":
        exponents = (largest / 6).log2().round()
        steps, overall, tensors = exponents.exp2(), 1, {"weight_scale": (exponents + 127).to(torch.uint8)}
    else:
        overall = largest.max() / (6 * 448)
        tensors = {"weight_scale": (largest / 6 / overall).to(torch.float8_e4m3fn)}
        steps = tensors["weight_scale"].float()
        if kind.layout == "modelopt":
            tensors |= {"weight_scale_2": overall, "input_scale": torch.tensor(0.3)}
        else:
            tensors |= {"weight_global_scale": 1 / overall[None], "input_global_scale": torch.tensor([3.0])}
            overall = 1 / tensors["weight_global_scale"]
    sizes = torch.bucketize(matrix.abs() / steps[:, groups] / overall, (_E2M1[1:] + _E2M1[:-1]) / 2)
    tensors["weight" if kind.layout == "modelopt" else "weight_packed"] = _pack(sizes + 8 * (matrix < 0), 2)
    return tensors, _E2M1[sizes].copysign(matrix) * steps[:, groups] * overall


def _int4_tensors(kind, codes, scales, zeros, groups):
    if kind.layout == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return {"qweight": _pack(codes.T, 8, order), "qzeros": _pack(zeros.T, 8, order), "scales": scales.T}
    if kind.layout == "compressed":
        tensors = {"weight_packed": _pack(codes, 8), "weight_scale": scales}
        tensors["weight_shape"] = torch.tensor(codes.shape)
        return tensors if kind.symmetric else tensors | {"weight_zero_point": _pack(zeros.T, 8).T}
    zeros = _pack(zeros.T - 1 if kind.layout == "gptq" else zeros.T, 8)
    return {"qweight": _pack(codes, 8).T, "qzeros": zeros, "scales": scales.T, "g_idx": groups.int()}


def _pack(nibbles, count, order=slice(None)):
    """So many to an element, along the last axis."""
    words = F.pad(nibbles, (0, -nibbles.shape[1] % count)).reshape(len(nibbles), -1, count)[..., order]
    return (words * 16 ** torch.arange(count)).sum(2).to(torch.int32 if count == 8 else torch.uint8)
