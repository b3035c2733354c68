"""Model shapes for the planner's and the checker's tests."""

import json
from dataclasses import replace
from pathlib import Path

from hypothesis import strategies as st

from legato.model.spec import AttentionSpec, ExpertsSpec, MlpSpec, ModelSpec, RopeSpec, Split
from legato.plan.abi import WIDTHS
from legato.plan.limits import kernel_refusal, widest
from legato.plan.planner import plan_unchecked
from legato.plan.program import Machine

BUILDS = [(1, False), (8, False), (16, False), (16, True)]  # a width, and whether it speculates
WHOLE = Split()


def shape(
    hidden=64,
    width=96,
    kv_heads=2,
    group=1,
    head_dim=64,
    vocab=90,
    windows=(None, None),
    extras=False,
    whole_norm=False,
    experts=None,
    dense_layers=(),
    split=WHOLE,
):
    """A layer for each of `windows`. `extras` adds biases and query norms, and ties the head.

    `experts` is their count, top-k, and their width. All but `dense_layers` then have them.
    With a `split`, it is one rank's shard.
    """
    rope = RopeSpec((1.0,) * (head_dim // 2))
    mixer = AttentionSpec(
        kv_heads * group,
        kv_heads,
        head_dim,
        1.0,
        rope,
        None,
        extras,
        extras,
        extras or whole_norm,
        whole_norm,
    )
    dense = MlpSpec(width, extras)
    sparse = ExpertsSpec(*experts, renormalize=True) if experts else dense
    layers = tuple(
        (replace(mixer, window=window), dense if index in dense_layers else sparse)
        for index, window in enumerate(windows)
    )
    return ModelSpec(hidden, vocab, layers, 1e-5, 32768, extras).shard(split)


def benchmark_shape(name, split=WHOLE):
    """Read without transformers, which takes seconds to import."""
    config = json.loads((Path(__file__).parents[2] / "benchmarks/shapes" / name / "config.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    width, experts = config["intermediate_size"], config.get("num_local_experts")
    return shape(
        hidden=config["hidden_size"],
        width=width,
        kv_heads=kv_heads,
        group=heads // kv_heads,
        head_dim=config["hidden_size"] // heads,
        vocab=config["vocab_size"],
        windows=[None] * config["num_hidden_layers"],
        experts=experts and (experts, config["num_experts_per_tok"], width),
        split=split,
    )


_experts = st.tuples(st.integers(1, 130), st.integers(1, 8), st.integers(1, 2100))

shapes = st.builds(
    shape,
    hidden=st.integers(1, 3000),
    width=st.integers(1, 9000),
    kv_heads=st.sampled_from([1, 2, 3, 5, 8, 32, 80]),
    group=st.integers(1, 8),
    head_dim=st.sampled_from([64, 128]),
    vocab=st.integers(1, 50000),
    windows=st.lists(st.sampled_from([None, 1, 100, 256, 257, 1000, 4096]), min_size=1, max_size=3),
    extras=st.booleans(),
    whole_norm=st.booleans(),
    experts=st.none() | _experts.map(lambda drawn: (max(drawn[:2]), *drawn[1:])),
    dense_layers=st.sets(st.integers(0, 2), max_size=1),
).filter(lambda spec: spec.layers[0][0].heads <= 128 and not kernel_refusal(spec))


@st.composite
def shards(draw):
    """Of 1 to 16 ranks."""
    spec = draw(shapes)
    ranks = draw(st.sampled_from(spec.dividing_sizes()))
    return spec.shard(Split(ranks, bool(spec.experts) and draw(st.booleans())))


@st.composite
def shards_of_experts(draw):
    """Few of `shards` have expert parallelism, so it has a strategy of its own."""
    spec = draw(shapes.filter(lambda spec: spec.experts and len(spec.dividing_sizes()) > 1))
    return spec.shard(Split(draw(st.sampled_from(spec.dividing_sizes()[1:])), by_experts=True))


@st.composite
def programs(draw, specs=shards):
    """Unchecked, on 1 to 148 SMs a rank, at any width that fits, with or without speculation."""
    spec, machine = draw(specs()), Machine(draw(st.integers(1, 148)))
    width = draw(st.sampled_from([width for width in WIDTHS if width <= widest(spec, machine)]))
    return plan_unchecked(spec, machine, draw(st.booleans()), width, width > 1 and draw(st.booleans()))
