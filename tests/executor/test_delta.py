"""DeltaNet's prefill, in torch and in CUDA, against the recurrence taken one position at a time."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from executor.host_prefill import HostExecutor
from executor.prefill_rig import Rig, layer_of
from recurrent_models import DELTA, error, hybrid

from legato.executor.build import PrefillBuild
from legato.executor.chunk import Chunk, Row, Segment
from legato.executor.cuda import CudaExecutor
from legato.executor.torch import Executor
from legato.plan.layout import round_up

LENGTH = 150
TOLERANCE = 0.015  # of a position's outputs, or a matrix's row; the tensor cores take bf16
WIDE = replace(DELTA, key_heads=16, value_heads=48)


class Layers:
    """The last DeltaNet layer of an executor, its torch twin over the same slots, and an input."""

    def __init__(self, checkpoint, kind, device):
        self.executor, plain = (Rig(checkpoint, 256, each, device).executor for each in (kind, Executor))
        self.executor.recurrent.resize(6)
        plain.recurrent = self.store = self.executor.recurrent
        self._plain = plain
        self.layer, self.stepping = (layer_of(each, "layers.2.delta") for each in (self.executor, plain))
        shape = LENGTH, round_up(sum(self.layer.spec.projected.values()), 8)
        self.inputs = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(device)

    def prefill(self, *pieces):
        """Each is a start, a stop and the fields of its row. Gives each one's outputs."""
        segments = [Segment(Row(start, range(3), **own), [0] * (stop - start)) for start, stop, own in pieces]
        chunk = self.executor.stage(segments)
        rows = self.inputs.new_full((max(2, len(chunk.tokens)), self.inputs.shape[1]), torch.nan)
        rows[: chunk.count] = torch.cat([self.inputs[each.start : each.stop] for each in segments])
        outputs = self.layer(replace(chunk, tokens=rows[:, 0]), rows)
        assert not outputs[chunk.count :].any()
        return [outputs[span] for span in chunk.spans]

    def step(self, start, stop, slot):
        segments = (Segment(Row(position, (), slot=slot), [0]) for position in range(start, stop))
        chunks = (Chunk(torch.zeros(1), [segment]) for segment in segments)
        return torch.cat([*map(self.stepping, chunks, self.inputs[start:stop].split(1))])

    def matrix(self, slot):
        return self.store.heads(self.layer.state, slot)["matrix"]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((DELTA, Executor, "cpu"), id="torch"),
        pytest.param((DELTA, HostExecutor, "cpu"), id="host"),
        pytest.param((WIDE, CudaExecutor, "cuda"), id="gpu", marks=pytest.mark.gpu),
    ],
)
def built(request, tmp_path_factory):
    spec, *runner = request.param
    return Layers(hybrid(tmp_path_factory.mktemp("hybrid"), spec), *runner)


@pytest.fixture
def layers(built):
    built.store.data.fill_(0xFF)  # NaN in every type
    return built


def test_pages_match_the_recurrence_between_decode_steps(layers):
    expected, outputs = layers.step(0, LENGTH, slot=1), []
    for start, stop in pairwise((0, 2, 63)):
        outputs += layers.prefill((start, stop, {}))
    outputs.append(layers.step(63, 66, slot=0))  # which leaves the matrix behind its log
    outputs += layers.prefill((66, LENGTH - 1, {}))
    assert error(layers.matrix(0), layers.matrix(1)) < TOLERANCE
    outputs.append(layers.step(LENGTH - 1, LENGTH, slot=0))
    assert error(torch.cat(outputs), expected) < TOLERANCE


def test_a_position_has_the_same_bits_in_any_cut_and_batch_and_after_a_snapshot(layers):
    (whole,) = layers.prefill((0, LENGTH, {"snapshots": [(64, 1), (128, 2)]}))
    unfilled = {"slot": 3, "snapshots": [(64, 4)]}
    short, middle, end = layers.prefill((0, 5, unfilled), (64, 128, {"slot": 1}), (128, LENGTH, {"slot": 2}))
    assert torch.equal(short, whole[:5])
    assert torch.equal(torch.cat([middle, end]), whole[64:])
    assert torch.equal(layers.matrix(2), layers.matrix(0))
    assert (layers.store.data[4:] == 0xFF).all()


def test_the_kernels_compile_without_spills(tmp_path):
    cubin = PrefillBuild(hybrid(tmp_path, WIDE).graph).compile()
    assert (cubin.spill_bytes, cubin.stack_bytes) == (0, 0)
