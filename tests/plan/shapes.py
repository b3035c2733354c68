"""Model shapes for the planner's and the checker's tests."""

from hypothesis import strategies as st

from legato.checkpoint.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, RopeSpec


def shape(
    hidden=64, width=96, kv_heads=2, group=1, head_dim=64, vocab=90, windows=(None, None), extras=False
):
    """A layer for each of `windows`. `extras` adds biases and query norms, and ties the head."""
    rope = RopeSpec((1.0,) * (head_dim // 2))
    mixers = (
        AttentionSpec(kv_heads * group, kv_heads, head_dim, 1.0, rope, window, extras, extras, extras)
        for window in windows
    )
    layers = tuple(LayerSpec(mixer, MlpSpec(width, extras)) for mixer in mixers)
    return ModelSpec(hidden, vocab, layers, 1e-5, 32768, extras)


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
).filter(lambda spec: spec.layers[0].mixer.heads <= 128)

worker_counts = st.integers(1, 148)
