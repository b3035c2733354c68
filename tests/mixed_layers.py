"""Models whose layers differ, and use an op twice. No family has them, so their weights are dummies."""

from dataclasses import replace

from legato.checkpoint.dummy import DummyWeights
from legato.model.spec import AttentionSpec, ExpertsSpec, MlpSpec, ModelSpec, RopeSpec


def rope(base, head_dim=64):
    return RopeSpec(tuple(base ** (-pair / head_dim) for pair in range(0, head_dim, 2)))


def spec_of(*layers):
    return ModelSpec(hidden=96, vocab=131, layers=layers, norm_eps=1e-5, max_positions=2048)


def checkpoint_of(spec, template):
    """`template` is any checkpoint with dummy weights."""
    return replace(template, spec=spec, _weights=DummyWeights(spec))


ATTENTION = AttentionSpec(heads=4, kv_heads=2, head_dim=64, scale=0.125, rope=rope(10_000))
LOCAL = replace(ATTENTION, rope=rope(3), window=20, qkv_bias=True, qk_norm=True)
MLP = MlpSpec(72)
EXPERTS = ExpertsSpec(count=5, top_k=2, width=40, renormalize=True)
MIXED = spec_of((ATTENTION, MLP, MlpSpec(150, bias=True)), (MLP,), (LOCAL, ATTENTION, EXPERTS, MLP))
