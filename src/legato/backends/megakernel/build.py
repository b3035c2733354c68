"""The build of the decode kernel: its view of plan/abi.py, and one Program's shapes as constants."""

import ctypes
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from legato.jit.build import Build, enum_declaration, struct_declaration
from legato.model.draft_spec import BlockDraftSpec
from legato.model.graph import BranchNorm, Epilogue, Linear
from legato.model.spec import Activation, ExpertsSpec
from legato.plan import abi
from legato.plan.drafts import draft_constants
from legato.plan.head_shapes import row_stride
from legato.plan.ops.route import expert_constants
from legato.plan.program import Machine, Program
from legato.plan.shared_memory import staged_columns, work_bytes
from legato.plan.stage import Constants
from legato.weights.codec import Codec
from legato.weights.codecs import BF16

_LOOKAHEAD_TILES = 16  # for each worker: half of an H100's L2 in all
_LOOKAHEAD_CYCLES = 700  # a little less than a worker's part of the bandwidth takes for a lossless tile

# They give the unused code of a model without such ops values that compile.
_PLACEHOLDERS = {
    "ACTIVATION": Activation.SILU,
    "ROUTER_SCALE": 1.0,
    "LAYER_INPUT_WIDTH": 0,
    "HEAD_SHAPE_COUNT": 1,
    "HAS_WIDE_HEADS": False,
    "MOST_JOINED_QUERIES": 1,
    **expert_constants(ExpertsSpec(1, 1, 1, False)),
}


def fitted(machine: Machine, codecs: Iterable[Codec]) -> Machine:
    """With slots that hold the tiles of those codecs."""
    slots = (codec.slot_tiles * codec.block_bytes(abi.TILE_COLUMNS) for codec in codecs)
    return replace(machine, slot_bytes=max(abi.SLOT_BYTES, *slots))


@dataclass(frozen=True)
class DecodeBuild(Build):
    entry = "decode/kernel.cu"
    program: Program
    codecs: tuple[Codec, ...] = (BF16,)  # the ring is paced for the last
    trace: bool = False
    jitter: bool = False
    in_one_launch: bool = False  # the grid has the workers of every rank, one rank after another

    def __post_init__(self) -> None:
        object.__setattr__(self, "architecture", self.program.machine.architecture)  # it was planned for one

    @property
    def shared_bytes(self) -> int:
        return self.program.shared.total_bytes

    def held_codecs(self) -> tuple[Codec, ...]:
        return self.codecs

    def op_headers(self) -> list[str]:
        """The op `AllReduce` is in all_reduce.cuh."""
        names = (re.sub(r"\B(?=[A-Z])", "_", op.__name__).lower() for op in self.program.ops)
        return [f"decode/ops/{name}.cuh" for name in names]

    def constants(self) -> Constants:
        program, spec, shared = self.program, self.program.spec, self.program.shared
        gemvs = [stage.node for stage in program.stages if isinstance(stage.node.op, Linear)]
        constants: Constants = {
            name: value for name, value in vars(abi).items() if name.isupper() and isinstance(value, int)
        }
        constants |= _PLACEHOLDERS | draft_constants(spec)
        for stage in program.stages:
            constants |= stage.constants()
        return constants | {
            "HIDDEN": spec.hidden,
            "VOCAB": spec.vocab,
            "VOCAB_SHARD": spec.vocab_shard,
            "RANKS": program.ranks,
            "LAUNCH_RANKS": program.ranks if self.in_one_launch else 1,
            "INBOX_WORDS": program.inbox_words,
            "NORM_EPS": float(spec.norm_eps),
            "NORM_OFFSET": float(spec.norm_offset),
            "MAX_CHUNKS": -(-staged_columns(program.stages, 1) // abi.TILE_COLUMNS),
            **self._tile_shapes(),
            "HAS_BIASES": any("bias" in node.weights for node in gemvs),
            "GEMV_EPILOGUES": sum({node.epilogue for node in gemvs}),
            "GATHERED_OUTPUTS": max(node.op.gathered for node in gemvs),
            "EMBEDDING_SCALE": float(spec.embedding_scale),
            "RESIDUAL_SCALE": float(spec.residual_scale),
            "LOGIT_SCALE": float(spec.logit_scale),
            "LOGIT_CAP": float(spec.logit_cap or 0),
            "KEPT_BRANCHES": program.graph.kept_branches,
            "BRANCH_NORMS": bool(program.graph.of(BranchNorm)),
            "LAYER_SCALARS": any("scalar" in stage.node.weights for stage in program.stages),
            "LAYERS": len(spec.layers),
            "HAS_EXPERTS": spec.experts is not None,
            "WIDTH": program.width,
            "IS_WIDE": abi.is_wide(program.width),
            "GROUP_BLOCKS": abi.group_blocks(program.width),
            "ARGUMENT_ROWS": abi.argument_rows(program.width),
            "SPECULATIVE": program.speculative,
            "WORKERS": program.machine.workers,
            "TAGS_PER_STEP": program.tags_per_step,
            "SLOTS": shared.slots,
            "SLOT_PITCH": program.machine.slot_bytes,
            "TILES_IN_FLIGHT": self._tiles_in_flight,
            "TILES_WHILE_HELD": self._tiles_while_held,
            "LOOKAHEAD_TILES": _LOOKAHEAD_TILES * self._looks_ahead,
            "LOOKAHEAD_CYCLES": _LOOKAHEAD_CYCLES,
            "PAIRS_SPAN_CHUNKS": program.width == 1 and all(codec.slot_tiles == 1 for codec in self.codecs),
            "STAGED_BYTES": shared.staged_bytes,
            "WORK_BYTES": work_bytes(program.stages, program.width, shared.staged_bytes, program.speculative),
            "RESIDUAL_ROWS": shared.residual_rows,
            "SHARED_BYTES": shared.total_bytes,
            "TRACE": self.trace,
            "JITTER": self.jitter,
        }

    def declarations(self) -> list[str]:
        types = ["Epilogue" if field == "epilogue" else "int" for field in abi.Task._fields]
        words = ", ".join(f"{kind}(word({index}))" for index, kind in enumerate(types))
        return [
            '#include "ptx/types.cuh"',
            enum_declaration(Epilogue),
            f"#define OPS {', '.join(op.__name__ for op in self.program.ops)}",
            *self._head_shapes(),
            "struct Task {",
            *(f"  {kind} {field};" for kind, field in zip(types, abi.Task._fields, strict=True)),
            "};",
            "template <class Word>",
            f"DEVICE Task make_task(Word word) {{ return {{{words}}}; }}",
            "struct RowArguments {",
            *(f"  {kind} {name};" for name, kind, _ in abi.ROW_ARGUMENTS),
            "};",
            "struct Arguments {",
            *(f"  {kind} {name};" for name, kind, _ in abi.ARGUMENTS),
            "  RowArguments rows[ARGUMENT_ROWS];",
            "  u32* outboxes[MAX_RANKS];",
            *(f"  {kind} {name};" for name, kind, _ in abi.DRAFT_ARGUMENTS),
            "};",
            "struct Launch { Arguments ranks[LAUNCH_RANKS]; };",
            f"static_assert(sizeof(Arguments) == {ctypes.sizeof(abi.build_arguments(self.program.width))});",
        ]

    def _tile_shapes(self) -> Constants:
        """Of the matrices that it reads. A Markov head's short tiles must not slow the others' loops."""
        program = self.program
        draft, matrices = program.spec.draft, program.layout.matrices
        nodes = [stage.node for stage in program.stages if "matrix" in stage.node.weights]
        columns = {node: matrices[node.weights["matrix"].name].columns for node in nodes}
        markov = (node for node in nodes if isinstance(draft, BlockDraftSpec) and (node.section or 0) > 1)
        short = {node for node in markov if columns[node] < abi.TILE_COLUMNS}
        return {
            "WHOLE_TILES": all(columns[node] % abi.TILE_COLUMNS == 0 for node in columns.keys() - short),
            "WHOLE_EIGHTHS": all(count % (abi.TILE_COLUMNS // 8) == 0 for count in columns.values()),
            "SHORT_MARKOV_HEAD": bool(short),
        }

    def _head_shapes(self) -> list[str]:
        program = self.program
        structs = {
            f"HeadShape{index}": {
                "INDEX": index,
                **shape.constants(),
                "SPLITS": shape.splits,
                "SPAN": shape.span,
                "ROW_STRIDE": row_stride(shape.splits, program.width),
                "QUERY_TILE_ROWS": shape.query_tile_rows(program.query_tile_rows),
            }
            for index, shape in enumerate(program.head_shapes)
        }
        listed = f"#define HEAD_SHAPES {', '.join(structs)}"
        return [*(struct_declaration(name, {**members}) for name, members in structs.items()), listed]

    @property
    def _tiles_in_flight(self) -> int:
        """The slots that are being filled at once. Short tiles get another, where hand-offs matter least."""
        program = self.program
        is_bandwidth_bound = program.width == 1 and not program.spec.experts and not self._is_small
        is_bandwidth_bound |= abi.is_wide(program.width)
        wanted = program.machine.tiles_in_flight + (is_bandwidth_bound and self._underfills_slots)
        return min(wanted, program.shared.slots)

    @property
    def _tiles_while_held(self) -> int:
        """A wide build takes its tiles in bursts, so a pause between them is no sign of a hand-off."""
        if abi.is_wide(self.program.width):
            return self._tiles_in_flight
        return min(1 if self._is_small else 2 + self._underfills_slots, self._tiles_in_flight)

    @property
    def _looks_ahead(self) -> bool:
        """Without bulk copies, every spare warp is a producer."""
        return self.architecture.has_tma and self._underfills_slots and not self.program.spec.experts

    @property
    def _underfills_slots(self) -> bool:
        codec = self.codecs[-1]
        return codec.slot_tiles * codec.block_bytes(abi.TILE_COLUMNS) < 0.8 * abi.SLOT_BYTES

    @property
    def _is_small(self) -> bool:
        """Where a layer all but fits the rings, its time is that of its hand-offs, so those come first."""
        program = self.program
        tiles = program.machine.workers * program.shared.slots * self.codecs[-1].slot_tiles
        layers = sum(m.elements for name, m in program.layout.matrices.items() if name.startswith("layers."))
        return layers < 1.5 * tiles * abi.BLOCK_ROWS * abi.TILE_COLUMNS * len(program.spec.layers)
