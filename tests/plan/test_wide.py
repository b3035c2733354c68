"""Wide programs: their proofs, the spread of their attention, and where they do not fit."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from draft_models import DRAFTED
from mixed_layers import MIXED
from plan.shapes import benchmark_shape, shape

from legato.backends.choice import BackendChoice
from legato.checkpoint.checkpoint import open_checkpoint
from legato.engine import memory
from legato.model.spec import Split
from legato.plan import abi
from legato.plan.cards import CARDS
from legato.plan.check.checker import check
from legato.plan.check.table import UnsafeProgramError
from legato.plan.head_shapes import row_shift
from legato.plan.limits import widest, width_refusal
from legato.plan.ops.norm import Norm
from legato.plan.planner import plan_unchecked
from legato.plan.program import Machine

WIDTH = abi.MAX_ROWS
pytestmark = pytest.mark.skipif(not abi.is_wide(WIDTH), reason="no width is wide")

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"
LARGE = ("Qwen3-8B", "Qwen3-30B-A3B", "Qwen3.6-35B-A3B", "gemma-4-26B-A4B", "gemma-4-E4B", "gpt-oss-20b")


@pytest.mark.parametrize("name", LARGE)
def test_a_real_shape_fits_an_h100_and_is_proved(name):
    program = plan_unchecked(
        open_checkpoint(SHAPES / name, "dummy").spec, Machine(132), width=WIDTH, speculative=True
    )
    assert program.shared.slots >= 5
    assert check(program).tasks > 500 * len(program.spec.layers)


@pytest.mark.parametrize("split", [Split(), Split(2), Split(4, by_experts=True)], ids=str)
@pytest.mark.parametrize(("workers", "speculative"), [(3, True), (40, False)])
def test_layers_that_differ_are_proved(split, workers, speculative):
    assert check(plan_unchecked(MIXED.shard(split), Machine(workers), False, WIDTH, speculative)).waits


@pytest.mark.parametrize("name", DRAFTED)
def test_trained_drafts_are_proved(name):
    assert check(plan_unchecked(DRAFTED[name], Machine(5), False, WIDTH, True)).waits


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"signal": abi.NONE}, "no signal covers"),
        ({"count": 1}, "no task does row"),
        ({"pitch": 64}, "pitch 64"),
    ],
)
def test_a_faulty_norm_is_refused(change, complaint):
    program = plan_unchecked(shape(), Machine(4), width=WIDTH)
    first, *others = program.queues
    first = [task._replace(**change) if program.ops[task.kind] is Norm else task for task in first]
    with pytest.raises(UnsafeProgramError, match=complaint):
        check(replace(program, queues=(tuple(first), *others)))


@pytest.mark.parametrize("splits", [8, 16, 32])
@pytest.mark.parametrize("query_tile_rows", [1, 2, 4, 8])
def test_short_contexts_spread_evenly_over_the_slots(splits, query_tile_rows):
    leaders = range(0, WIDTH, query_tile_rows)
    busiest = max(Counter(row_shift(row, splits, WIDTH) % splits for row in leaders).values())
    assert busiest == -(-len(leaders) // splits)


@pytest.mark.parametrize(
    ("card", "launch_ranks", "reason"),
    [("a100", 1, "registers"), ("rtx5090", 1, "shared memory"), ("h100", 8, "8 ranks on one GPU")],
)
def test_where_it_does_not_fit_a_pass_is_narrow_for_a_reason(card, launch_ranks, reason):
    spec, machine = benchmark_shape("Qwen3-8B"), Machine.of(CARDS[card].architecture, CARDS[card].sms)
    assert widest(spec, machine, launch_ranks) == abi.NARROW_ROWS
    assert reason in width_refusal(spec, machine, WIDTH, launch_ranks)


def test_a_narrow_build_is_given_only_its_own_rows():
    arguments = abi.Arguments(steps=3, draft_passes=5)
    arguments.rows[15].position, arguments.outboxes[1] = 7, 64
    for width, rows in (1, 16), (WIDTH, WIDTH):
        _, own = abi.launch_parameter([abi.Arguments(), arguments], width)
        assert len(own.rows) == rows
        assert (own.steps, own.rows[15].position, own.outboxes[1], own.draft_passes) == (3, 7, 64, 5)


def test_the_kv_pool_leaves_room_for_every_builds_mail_and_the_samplers_tables(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda _: 80 * 10**9)
    checkpoint = open_checkpoint(SHAPES / "gemma-3-1b", "dummy")
    model = memory.Footprint.of(BackendChoice("cuda", "cuda:0", ""), checkpoint)
    programs = [plan_unchecked(model.spec, Machine(132), width=width) for width in abi.WIDTHS]
    held = (
        sum((1 + (each.width > 1)) * 4 * each.mail_words for each in programs) + WIDTH * 20 * model.spec.vocab
    )
    with_buffers, without = (
        memory._Budget([each], torch.device("cuda")).kv_bytes
        for each in (model, replace(model, buffer_bytes=0))
    )
    assert without - with_buffers == pytest.approx(held, rel=0.02)
