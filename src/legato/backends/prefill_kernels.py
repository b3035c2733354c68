"""The constants that Python shares with the kernels in kernels/prefill, and their build."""

from legato.checkpoint.spec import ModelSpec
from legato.jit.compiler import Cubin, compile_kernel
from legato.jit.header import TILE_CONSTANTS, format_lines
from legato.ops.kv_cache import PIECE_ELEMENTS, SWIZZLE_PERIOD
from legato.plan import abi
from legato.plan.formats import Format
from legato.plan.layout import padded

PREFILL_ENTRY = "prefill/prefill.cu"

THREADS = 256
UNPACK_FRAGMENTS = 4  # that one warp moves
FEW_ROWS = 32  # the positions, and the row blocks, that a block of `project_few` takes
FEW_BLOCKS = 4
TILE_ROWS = 128  # the queries that a block takes at a time

_KV_CONSTANTS = ("STRIP_POSITIONS", "PAGE_POSITIONS")


def prefill_header(spec: ModelSpec, format: Format = Format.BF16) -> str:
    mixer, experts = spec.layers[0].mixer, spec.experts  # `kernel_refusal` has all layers agree on these
    integers = {
        "HIDDEN": spec.hidden,
        "PADDED_HIDDEN": padded(spec.hidden),
        "HEADS": mixer.heads,
        "KV_HEADS": mixer.kv_heads,
        "HEAD_DIM": mixer.head_dim,
        "QK_NORM_WHOLE": int(mixer.qk_norm and mixer.qk_norm_whole),
        "THREADS": THREADS,
        "UNPACK_FRAGMENTS": UNPACK_FRAGMENTS,
        "FEW_ROWS": FEW_ROWS,
        "FEW_BLOCKS": FEW_BLOCKS,
        "TILE_ROWS": TILE_ROWS,
        "PIECE_ELEMENTS": PIECE_ELEMENTS,
        "SWIZZLE_PERIOD": SWIZZLE_PERIOD,
    }
    integers |= {name: getattr(abi, name) for name in TILE_CONSTANTS + _KV_CONSTANTS}
    if experts:
        integers |= {"EXPERTS": experts.count, "CHOSEN": experts.chosen}
        integers |= {"RENORMALIZE": int(experts.renormalize)}
    floats = {
        "NORM_EPS": spec.norm_eps,
        "RESIDUAL_SCALE": spec.residual_scale,
        "ATTENTION_SCALE": mixer.scale,
        "CLIP": mixer.clip or 0.0,
    }
    lines = ["#pragma once", f"#define HAS_EXPERTS {int(experts is not None)}", *format_lines(format)]
    lines += [f"constexpr int {name} = {value};" for name, value in integers.items()]
    lines += [f"constexpr float {name} = {value!r};" for name, value in floats.items()]
    return "\n".join([*lines, ""])


def compile_prefill(spec: ModelSpec, format: Format = Format.BF16) -> Cubin:
    return compile_kernel(PREFILL_ENTRY, prefill_header(spec, format))
