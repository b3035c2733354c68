import pytest
from mixed_layers import MIXED
from plan.shapes import BUILDS

from legato.model.spec import Split
from legato.plan.check.checker import check
from legato.plan.planner import plan_unchecked
from legato.plan.program import Machine


@pytest.mark.parametrize(("width", "speculative"), BUILDS)
@pytest.mark.parametrize("split", [Split(), Split(2), Split(4, by_experts=True)], ids=str)
@pytest.mark.parametrize("workers", [3, 40])
def test_the_checker_accepts_layers_that_differ_and_repeat_an_op(workers, split, width, speculative):
    program = plan_unchecked(MIXED.shard(split), Machine(workers), width=width, speculative=speculative)
    assert {stage.node.name for stage in program.stages} == {*program.graph.nodes}
    check(program)
