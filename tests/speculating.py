"""Drafts never pay on a tiny model, so tests price it as a real one."""

from functools import cache
from pathlib import Path
from unittest.mock import patch

from legato.checkpoint.checkpoint import open_checkpoint
from legato.engine.memory import Footprint
from legato.engine.spec_decode.costs import Costs
from legato.model.build import build_graph
from legato.plan.layout import WeightLayout

SHAPES = Path(__file__).parents[1] / "benchmarks/shapes"


@cache
def costs_of(shape):
    spec = open_checkpoint(SHAPES / shape, "dummy").spec
    return Costs(Footprint(spec, WeightLayout(build_graph(spec)).nbytes))


def priced_as_real():
    """For the loading of one model, and of its draft."""
    prices = [costs_of("Qwen3-8B"), costs_of("Qwen3-0.6B")]
    return patch("legato.engine.spec_decode.loading.Costs", side_effect=prices)
