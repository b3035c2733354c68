"""A mixer with a state of its own needs only what docs/architecture.md lists, here up to the torch layer."""

from dataclasses import dataclass, replace

import pytest
import torch
from tiny_models import TINY, write_config

from legato import LLM, SamplingParams
from legato.checkpoint import checkpoint, config
from legato.executor.layer import Layer
from legato.model import blocks
from legato.model.build import build_graph
from legato.model.graph import Epilogue, RecurrentState, Sharding, StateField, whole
from legato.model.spec import BlockSpec
from legato.plan.limits import kernel_refusal

WIDTH = 64


@dataclass(frozen=True)
class MovingAverage(BlockSpec):
    """A moving average of a projection, which forgets slowly."""


def add_block(builder, index, block, others=blocks._add_block):
    if not isinstance(block, MovingAverage):
        return others(builder, index, block)
    norm, hidden = builder.enter(index, "mixer", "input_layernorm", ""), builder.spec.hidden
    into = whole(builder.parameter("into", (WIDTH, hidden), "average.in_proj", Sharding.ROWS))
    out = whole(builder.parameter("out", (hidden, WIDTH), "average.out_proj", Sharding.COLUMNS))
    state = RecurrentState(
        next(builder.recurrent_indices), 1, (StateField("sums", "float32", (WIDTH,), 1),), 8 * WIDTH
    )
    projected = builder.linear("into", (builder.residual,), into, Epilogue.STORE, norm=norm)
    mixed = builder.add("average", block, (projected,), ((WIDTH, Sharding.ROWS),), state=state)
    return builder.join(builder.linear("out", (mixed,), out, Epilogue.RESIDUAL))


class TorchAverage(Layer, runs=MovingAverage):
    def __call__(self, chunk, projected):
        outputs = torch.zeros_like(projected)
        for segment, span in zip(chunk.segments, chunk.spans, strict=True):
            row, snapshots = segment.row, dict(segment.row.snapshots)
            log = self._log(row.slot)
            for position, at in enumerate(range(span.start, span.stop), row.position):
                before = log[(position - 1) % len(log)] if position else 0
                outputs[at] = log[position % len(log)] = 0.95 * before + 0.3 * projected[at].float()
                if position + 1 in snapshots:
                    self._log(snapshots[position + 1]).copy_(log)
        return outputs

    def _log(self, slot):
        return self.executor.recurrent.heads(self.node.state, slot)["sums"][0]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    def describe(settings):
        spec = config.describe(settings)
        return replace(spec, layers=((MovingAverage(), spec.layers[0][1]), *spec.layers[1:]))

    monkeypatch.setattr(checkpoint, "describe", describe)
    monkeypatch.setattr(blocks, "_add_block", add_block)
    return write_config(TINY["llama"], tmp_path)


def test_the_engine_batches_and_caches_it_and_no_bit_changes(folder):
    prompts = [{"prompt_token_ids": [*range(70), last]} for last in (5, 6)]
    params = SamplingParams(max_tokens=4, seed=1, logprobs=1, ignore_eos=True)
    options = {"device": "cpu", "load_format": "dummy", "max_model_len": 128, "max_num_seqs": 2}
    plain, caching = (LLM(folder, enable_prefix_caching=each, **options) for each in (False, True))
    expected = [plain.generate(prompt, params)[0].outputs for prompt in prompts]
    caching.generate(prompts[0], params)
    found = caching.generate(prompts, params, use_tqdm=False)
    assert [(each.outputs, each.num_cached_tokens) for each in found] == [(each, 64) for each in expected]


def test_until_it_has_a_stage_the_kernel_refuses_it(folder):
    spec = checkpoint.open_checkpoint(folder, "dummy").spec
    assert len(build_graph(spec).recurrent_states) == 1
    assert kernel_refusal(spec) == "the kernel has no op for layers.0.average, a MovingAverage"
