"""The constants that Python shares with the kernels in kernels/prefill, and their build."""

from legato.jit.compiler import Cubin, compile_kernel
from legato.jit.header import TILE_CONSTANTS, constant_line
from legato.model.graph import Graph
from legato.model.spec import Activation
from legato.ops.kv_cache import PIECE_ELEMENTS, SWIZZLE_PERIOD
from legato.plan import abi
from legato.plan.formats import Format
from legato.plan.layout import padded
from legato.plan.ops import first_stages
from legato.plan.stage import Constants

PREFILL_ENTRY = "prefill/prefill.cu"

THREADS = 256
UNPACK_FRAGMENTS = 4  # that one warp moves
FEW_ROWS = 32  # the positions, and the row blocks, that a block of `project_few` takes
FEW_BLOCKS = 4
TILE_ROWS = 128  # the queries that a block takes at a time

# A chunk is padded to one of these, so that every shape can be met before the first request.
SHORT_LENGTHS = (32, 64, 128, 256, 512)  # as later chunks, their launches do not depend on the start
LENGTHS = (*SHORT_LENGTHS, *range(640, 2049, 128), 2560, 3072, 3584, 4096)

_KV_CONSTANTS = ("STRIP_POSITIONS", "PAGE_POSITIONS")


def prefill_header(graph: Graph, format: Format = Format.BF16) -> str:
    spec = graph.spec
    constants: Constants = {
        "FORMAT": format,
        "ACTIVATION": Activation.SILU,  # unless the model has one
        "HIDDEN": spec.hidden,
        "PADDED_HIDDEN": padded(spec.hidden),
        "NORM_EPS": float(spec.norm_eps),
        "RESIDUAL_SCALE": float(spec.residual_scale),
        "THREADS": THREADS,
        "UNPACK_FRAGMENTS": UNPACK_FRAGMENTS,
        "FEW_ROWS": FEW_ROWS,
        "FEW_BLOCKS": FEW_BLOCKS,
        "TILE_ROWS": TILE_ROWS,
        "PIECE_ELEMENTS": PIECE_ELEMENTS,
        "SWIZZLE_PERIOD": SWIZZLE_PERIOD,
    }
    constants |= {name: getattr(abi, name) for name in TILE_CONSTANTS + _KV_CONSTANTS}
    for stage in first_stages(spec):  # the shapes are those of the decode kernel
        constants |= stage.constants()
    lines = ["#pragma once", f"#define HAS_EXPERTS {int(spec.experts is not None)}"]
    return "\n".join([*lines, *(constant_line(*each) for each in constants.items()), ""])


def compile_prefill(graph: Graph, format: Format = Format.BF16) -> Cubin:
    return compile_kernel(PREFILL_ENTRY, prefill_header(graph, format))
