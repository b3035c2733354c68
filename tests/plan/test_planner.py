import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings
from plan.shapes import shape, shapes, worker_counts

from legato.errors import DeviceError, InputError
from legato.plan.abi import PROJECTIONS, SLOT_BYTES, Op
from legato.plan.limits import kernel_refusal
from legato.plan.planner import plan, plan_unchecked
from legato.plan.program import HOPPER_SHARED_BYTES, Machine
from legato.plan.shared_memory import MAX_SLOTS, MIN_SLOTS

quick = settings(max_examples=40)


@quick
@given(shapes, worker_counts)
def test_shares_cover_each_matrix_once_and_are_balanced(spec, workers):
    program = plan_unchecked(spec, Machine(workers))
    stages = [stage for stage in program.stages() if stage[0].op in PROJECTIONS]
    assert len(stages) == 4 * len(spec.layers) + 1
    blocks = {matrix.offset: matrix.blocks for matrix in program.layout.matrices.values()}
    for stage in stages:
        dealt = [block for task in stage for block in range(task.first, task.first + task.count)]
        assert dealt == list(range(blocks[stage[0].weights]))
        counts = [task.count for task in stage] + [0] * (workers - len(stage))
        assert max(counts) - min(counts) <= 1


@quick
@given(shapes, worker_counts)
def test_the_order_of_sums_does_not_depend_on_the_workers(spec, workers):
    """A row is summed whole by one task, and attention by a fixed number of splits."""

    def sums(program):
        tasks = (task for queue in program.queues for task in queue if task.op is not Op.SAMPLE)
        return program.splits, {(task.op, task.layer, task.columns, task.window) for task in tasks}

    assert sums(plan_unchecked(spec, Machine(workers))) == sums(plan_unchecked(spec, Machine(1)))


@quick
@given(shapes, worker_counts)
def test_the_ring_is_the_deepest_that_fits(spec, workers):
    shared = plan_unchecked(spec, Machine(workers)).shared
    assert shared.slots >= MIN_SLOTS
    assert shared.total_bytes <= HOPPER_SHARED_BYTES
    assert shared.slots == MAX_SLOTS or shared.total_bytes + SLOT_BYTES > HOPPER_SHARED_BYTES


def test_an_impossible_machine_is_refused():
    with pytest.raises(InputError, match="at least 1 SM"):
        plan(shape(), Machine(0))
    with pytest.raises(DeviceError, match="no room for weight tiles in 30000 bytes"):
        plan(shape(), Machine(4, shared_bytes=30_000))


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (shape(head_dim=80), "head_dim of 64 or 128, not 80"),
        (shape(group=9), "up to 8 query heads for each KV head, not 9"),
        (shape(width=120_000), "an activation 120000 wide"),
        (replace(shape(), layers=shape().layers + shape(kv_heads=4).layers), "the same attention heads"),
    ],
)
def test_what_the_kernel_refuses_is_named_and_can_still_be_planned(spec, reason):
    assert reason in kernel_refusal(spec)
    assert plan(spec, Machine(1, shared_bytes=1 << 30)).stages()


def test_layers_may_differ_in_their_windows():
    assert kernel_refusal(shape(windows=(None, 128))) is None


def test_planning_imports_no_torch():
    script = "import sys, legato.plan.planner; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
