"""What a layer is made of, and in which order: the nodes, weights and hooks of each block."""

import math
from dataclasses import replace
from functools import cache
from statistics import NormalDist

from legato.errors import CheckpointError
from legato.model.builder import PLAIN, Builder, biases_of, module_of
from legato.model.graph import (
    Epilogue,
    Hook,
    KvState,
    LayerInputs,
    Linear,
    Parameter,
    RecurrentState,
    Sharding,
    StateField,
    TopK,
    Weight,
    whole,
)
from legato.model.spec import (
    Activation,
    AttentionSpec,
    BlockSpec,
    DeltaNetSpec,
    ExpertsSpec,
    LayerInputSpec,
    MlpSpec,
)

_SCORE_STD = 2.25  # of attention: a few keys stand out even among thousands
_CLAMPED_STD = 5  # of the gates and ups, so that many meet their limit


def add_layers(builder: Builder, joined: str | None = None) -> None:
    """A draft may give its first attention a `joined` input, in place of the normed stream."""
    for layer, blocks in enumerate(builder.spec.layers):
        builder.streams.append(builder.residual)
        for index, block in enumerate(blocks):
            builder.enter_layer(layer)
            if joined and isinstance(block, AttentionSpec):
                add_attention(builder, block, None, joined)
                joined = None
            else:
                _add_block(builder, index, block)
        if builder.spec.layer_scalars:
            builder.scale_stream()
        builder.hook_residual(Hook(f"model.layers.{builder.layer}", "output"))
    builder.streams.append(builder.residual)
    builder.leave_layers()


def _add_block(builder: Builder, index: int, block: BlockSpec) -> None:
    mixer = "mixer", "input_layernorm", "post_attention_layernorm"
    before_mlp = "pre_feedforward_layernorm" if builder.spec.branch_norms else "post_attention_layernorm"
    mlp = "mlp", before_mlp, "post_feedforward_layernorm"
    match block:
        case AttentionSpec():
            add_attention(builder, block, builder.enter(index, *mixer))
        case DeltaNetSpec():
            _add_delta_net(builder, block, builder.enter(index, *mixer))
        case MlpSpec():
            add_mlp(builder, block, builder.enter(index, *mlp))
        case ExpertsSpec():
            _add_experts(builder, block, builder.enter(index, *mlp))
        case LayerInputSpec():
            builder.after = "post_input", "post_per_layer_input_norm"
            _add_layer_input(builder, block)
        case _:
            raise CheckpointError(f"the graph has no block of type {type(block).__name__}")


def add_attention(
    builder: Builder, spec: AttentionSpec, norm: Weight | None, joined: str | None = None
) -> None:
    hidden, op = builder.spec.hidden, Linear(gathered=spec.whole_normed_width)
    parts = projections(builder, spec, builder.nodes[joined].width if joined else hidden)
    qkv = _project(builder, "qkv", parts, norm, spec.qkv_bias, op, source=joined)
    state, weights = attention_state(builder, spec)
    out = builder.parameter("out", (hidden, spec.q_width), "self_attn.o_proj", Sharding.COLUMNS)
    outputs, hooks = ((spec.q_width, Sharding.HEADS),), (Hook(module_of(out), "input"),)
    attended = builder.add("attend", spec, (qkv,), outputs, Epilogue.STORE, hooks, state, **weights)
    builder.join(builder.linear("out", (attended,), whole(out), Epilogue.RESIDUAL, spec.out_bias))


def projections(builder: Builder, spec: AttentionSpec, columns: int) -> tuple[Parameter, ...]:
    return tuple(
        builder.parameter(
            role,
            (width, columns),
            f"self_attn.{builder.stored(role, 'qkv')}",
            Sharding.HEADS,
            1.0 if role == "v" else _query_scale(spec),
        )
        for role, width in spec.projected.items()
    )


def attention_state(builder: Builder, spec: AttentionSpec) -> tuple[KvState, dict[str, Weight]]:
    """The layer's KV, and the weights of its attention. A draft's sections have the same."""
    weights = {}
    if spec.qk_norm:
        spans, scale = spec.qk_norm_whole, _query_scale(spec)
        sharding = Sharding.HEADS if spans else Sharding.REPLICATED
        norms = (
            builder.gain(f"{role}_norm", width if spans else spec.head_dim, f"self_attn.{role}_norm", scale)
            for role, width in spec.projected.items()
            if role != "v"
        )
        weights["qk_norm"] = Weight(
            builder.prefix + "qk_norm", tuple(part._replace(sharding=sharding) for part in norms)
        )
    if spec.sinks:
        key = builder.module + "self_attn.sinks"
        weights["sinks"] = whole(Parameter(builder.prefix + "sinks", (spec.heads,), key, Sharding.HEADS, 3))
    if spec.kv_source is None and not builder.section:
        builder.kv_of_layer[builder.layer] = _kv(builder, spec)
    state, scales = builder.kv_of_layer[builder.layer if spec.kv_source is None else spec.kv_source]
    return state, weights | scales


def _kv(builder: Builder, spec: AttentionSpec) -> tuple[KvState, dict[str, Weight]]:
    """A new state, and the weights that every node needs to read it."""
    state = KvState(next(builder.kv_indices), spec.kv_heads, spec.head_dim, spec.window, builder.spec.fp8_kv)
    scales = tuple(
        Parameter(
            builder.prefix + name, (spec.kv_heads,), f"{builder.module}self_attn.{name}", Sharding.HEADS
        )
        for name in ("k_scale", "v_scale")
    )
    weight = Weight(builder.prefix + "kv_scales", scales, interleaved=True)
    return state, {"kv_scales": weight} if state.fp8 else {}


def _add_delta_net(builder: Builder, spec: DeltaNetSpec, norm: Weight) -> None:
    def part(name: str, shape: tuple[int, ...], key: str, scale: float = 1.0) -> Parameter:
        sharding = Sharding.REPLICATED if name == "delta_norm" else Sharding.HEADS
        return Parameter(builder.prefix + name, shape, f"{builder.module}linear_attn.{key}", sharding, scale)

    hidden, widths, heads = builder.spec.hidden, spec.projected, (spec.value_heads,)
    parts = tuple(
        part(f"delta_{role}", (width, hidden), f"in_proj_{'qkv' if role in 'qkv' else role}.weight")
        for role, width in widths.items()
    )
    projected = _project(builder, "delta_in", parts, norm, tail=2 * spec.gates_apart)
    taps = (part(f"conv_{role}", (widths[role], 1, spec.conv_taps), "conv1d.weight") for role in "qkv")
    weights = {
        "conv": Weight(builder.prefix + "conv", tuple(taps)),
        "decay": Weight(
            builder.prefix + "decay", (part("a_log", heads, "A_log"), part("dt_bias", heads, "dt_bias"))
        ),
        "out_norm": whole(part("delta_norm", (spec.value_dim,), "norm.weight")),
    }
    state = _delta_state(next(builder.recurrent_indices), spec)
    out = builder.parameter("out", (hidden, spec.value_width), "linear_attn.out_proj", Sharding.COLUMNS)
    outputs, hooks = ((spec.value_width, Sharding.HEADS),), (Hook(module_of(out), "input"),)
    mixed = builder.add("delta", spec, (projected,), outputs, Epilogue.STORE, hooks, state, **weights)
    builder.join(builder.linear("out", (mixed,), whole(out), Epilogue.RESIDUAL))


def _delta_state(index: int, spec: DeltaNetSpec) -> RecurrentState:
    """As in kernels/common/recurrent.cuh. A step reads and writes the matrices, and reads the history."""
    key_dim, value_dim, conv_inputs = spec.key_dim, spec.value_dim, spec.conv_taps - 1
    fields = (
        StateField("matrix", "float32", (value_dim, key_dim)),
        StateField("updates", "float32", (value_dim,), log=0),
        StateField("keys", "bfloat16", (key_dim,), log=0),
        StateField("history", "bfloat16", (2 * key_dim + value_dim,), log=conv_inputs),
        StateField("decays", "float32", (), log=0),
        StateField("position", "int32", (1,)),
    )
    step_bytes = 2 * 4 * spec.value_width * key_dim + 2 * conv_inputs * spec.conv_width
    return RecurrentState(index, spec.value_heads, fields, step_bytes)


def _project(
    builder: Builder,
    name: str,
    parts: tuple[Parameter, ...],
    norm: Weight | None,
    bias: bool = False,
    op: Linear = PLAIN,
    tail: int = 0,
    source: str | None = None,
) -> str:
    """A mixer's input. Its last `tail` parts are a matrix of their own, which may have another codec."""
    hooks = tuple(dict.fromkeys(Hook(module_of(part), "output") for part in parts))
    inputs: tuple[str, ...] = (source or builder.residual,)
    norms = {"norm": norm} if norm else {}
    if tail:
        matrix, own = Weight(f"{builder.prefix}{name}_tail", parts[-tail:]), Linear(is_tail=True)
        inputs += (builder.linear(f"{name}_tail", inputs, matrix, Epilogue.STORE, bias, (), own, **norms),)
    matrix = Weight(builder.prefix + name, parts[: len(parts) - tail])
    node = builder.nodes[builder.linear(name, inputs, matrix, Epilogue.STORE, bias, hooks, op, **norms)]
    return builder.append(replace(node, outputs=tuple((part.shape[0], part.sharding) for part in parts)))


def add_mlp(builder: Builder, spec: MlpSpec, norm: Weight | None, source: str | None = None) -> None:
    builder.join(_mlp_down(builder, spec, _mlp_gate_up(builder, spec, norm, source=source)))


def _mlp_gate_up(
    builder: Builder,
    spec: MlpSpec,
    norm: Weight | None,
    name: str = "",
    module: str = "mlp",
    source: str | None = None,
) -> str:
    shape = spec.width, builder.spec.hidden
    parts = (
        builder.parameter(name + role, shape, f"{module}.{builder.stored(role, 'gate_up')}", Sharding.ROWS)
        for role in ("gate", "up")
    )
    matrix = Weight(f"{builder.prefix}{name}gate_up", tuple(parts), interleaved=True)
    hooks, op = (Hook(f"{builder.module}{module}.down_proj", "input"),), Linear(spec.activation)
    inputs, norms = (source or builder.residual,), {"norm": norm} if norm else {}
    return builder.linear(name + "gate_up", inputs, matrix, Epilogue.GATED, spec.bias, hooks, op, **norms)


def _mlp_down(builder: Builder, spec: MlpSpec, *inputs: str, name: str = "", module: str = "mlp") -> str:
    shape = builder.spec.hidden, spec.width
    down = builder.parameter(name + "down", shape, f"{module}.down_proj", Sharding.COLUMNS)
    return builder.linear(name + "down", inputs, whole(down), Epilogue.RESIDUAL, spec.bias)


def _add_experts(builder: Builder, spec: ExpertsSpec, norm: Weight) -> None:
    """No routed expert can be read until the routing is known, so any shared one comes first."""
    stream, shared, branches = builder.residual, spec.shared, []
    module = "mlp.shared_expert" if spec.shared_gate else "mlp"
    logits = _router(builder, spec, norm)
    gated = _mlp_gate_up(builder, shared, norm, "shared_", module) if shared else ""
    factors = Parameter(builder.prefix + "factors", (spec.count,), builder.module + "router.per_expert_scale")
    outputs, weights = (
        ((spec.top_k, Sharding.REPLICATED),),
        {"factors": whole(factors)} if spec.scaled else {},
    )
    routing = builder.add("route", TopK(spec), (logits,), outputs, Epilogue.STORE, (), None, **weights)
    if shared:
        inputs = (gated, logits) if spec.shared_gate else (gated,)
        branches.append(_mlp_down(builder, shared, *inputs, name="shared_", module=module))
        if builder.spec.branch_norms:
            norm = builder.norm("expert_norm", "pre_feedforward_layernorm_2")
    branches.append(_routed_experts(builder, spec, norm, stream, routing))
    if shared and builder.spec.branch_norms:
        modules = "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"
        builder.join(builder.branch_norm("pair_norm", dict(zip(branches, modules, strict=True)), kept=True))
    else:
        builder.join(branches[-1])


def _router(builder: Builder, spec: ExpertsSpec, norm: Weight) -> str:
    hidden, op = builder.spec.hidden, PLAIN
    parts = [Parameter(builder.prefix + "router", (spec.count, hidden), builder.module + "{router}")]
    if spec.shared_gate:
        parts.append(
            builder.parameter("shared_gating", (1, hidden), "mlp.shared_expert_gate", Sharding.REPLICATED)
        )
    if spec.scaled:
        key, op = builder.module + "router.scale", Linear(scale=hidden**-0.5)
        norm = whole(Parameter(builder.prefix + "router_norm", (hidden,), key, scale=hidden**0.5))
    matrix, hooks = (
        Weight(parts[0].name, tuple(parts)),
        tuple(Hook(module_of(p), "output") for p in parts[1:]),
    )
    return builder.linear(
        "router", (builder.residual,), matrix, Epilogue.FLOAT32, spec.bias, hooks, op, norm=norm
    )


def _routed_experts(builder: Builder, spec: ExpertsSpec, norm: Weight, stream: str, routing: str) -> str:
    def weights(
        name: str, roles: tuple[str, ...], shape: tuple[int, int], sharding: Sharding, scale: float = 1
    ) -> dict[str, Weight]:
        sharding = Sharding.EXPERTS if spec.holders > 1 else sharding
        prefix, module = builder.prefix, builder.module
        parts = tuple(
            Parameter(f"{prefix}experts.{e}.{role}", shape, f"{module}{{{role}}}", sharding, scale, e)
            for e in range(spec.held)
            for role in roles
        )
        matrix = Weight(prefix + name, parts, len(roles) > 1, spec.held)
        return {"matrix": matrix} | ({"bias": biases_of(matrix)} if spec.bias else {})

    hidden, roles = builder.spec.hidden, ("gate",) if spec.paired else ("gate", "up")
    shape = 2 * spec.width // len(roles), hidden
    spread = _CLAMPED_STD if spec.activation is Activation.CLAMPED_SWIGLU else 1
    gate_up = weights("expert_gate_up", roles, shape, Sharding.ROWS, spread)
    op, outputs = Linear(spec.activation, spec), ((spec.width, gate_up["matrix"].parts[0].sharding),)
    inputs, epilogue = (stream, routing), Epilogue.EXPERT_GATED
    gated = builder.add("expert_gate_up", op, inputs, outputs, epilogue, (), None, norm=norm, **gate_up)
    # Together, the selected experts add as much as a dense MLP.
    scale = 1 / (_typical_weights(spec) * spread**2)
    down = weights("expert_down", ("down",), (hidden, spec.width), Sharding.COLUMNS, scale)
    if spec.bias:  # unlike the matrix, it need not make up for large activations
        parts = tuple(part._replace(scale=scale * spread**2) for part in down["bias"].parts)
        down["bias"] = replace(down["bias"], parts=parts)
    op, epilogue = Linear(None, spec), Epilogue.EXPERT_RESIDUAL
    return builder.add("expert_down", op, (gated, routing), (), epilogue, (), None, **down)


def add_layer_inputs(builder: Builder, spec: LayerInputSpec) -> str:
    hidden, layers, shared = builder.spec.hidden, len(builder.spec.layers), Sharding.REPLICATED
    width = layers * spec.width
    projection = builder.parameter("input_projection", (width, hidden), "per_layer_model_projection", shared)
    projected = builder.linear("input_projection", (builder.residual,), whole(projection), Epilogue.STORE)
    shape = builder.spec.vocab, width
    table = whole(builder.parameter("input_table", shape, "embed_tokens_per_layer", shared, layers**0.5))
    norm = whole(builder.gain("input_norm", spec.width, "per_layer_projection_norm"))
    op, outputs = LayerInputs(spec.width), ((width, shared),)
    return builder.add("layer_inputs", op, (projected,), outputs, matrix=table, input_norm=norm)


def _add_layer_input(builder: Builder, spec: LayerInputSpec) -> None:
    """It is too small to divide, so every rank has the gate, and the first has all that follows."""
    shape = spec.width, builder.spec.hidden
    gate = builder.parameter("input_gate", shape, "per_layer_input_gate", Sharding.REPLICATED)
    out = builder.parameter("input_out", shape[::-1], "per_layer_projection", Sharding.FIRST_RANK)
    builder.hook_residual(Hook(module_of(gate), "input"))
    inputs, hooks = (builder.residual, "layer_inputs"), (Hook(module_of(out), "input"),)
    op = Linear(spec.activation)
    gated = builder.linear("input_gate", inputs, whole(gate), Epilogue.INPUT_GATED, False, hooks, op)
    builder.join(builder.linear("input_out", (gated,), whole(out), Epilogue.RESIDUAL))


def _query_scale(spec: AttentionSpec) -> float:
    """Of trained queries and keys."""
    return math.sqrt(_SCORE_STD / (spec.scale * math.sqrt(spec.head_dim)))


@cache
def _typical_weights(experts: ExpertsSpec) -> float:
    """The length of the vector of a token's routing weights, when router logits have unit scale."""
    quantiles = ((index + 0.5) / experts.count for index in range(experts.count))
    odds = [math.exp(-NormalDist().inv_cdf(quantile)) for quantile in quantiles]
    selected = odds[: experts.top_k]
    return math.hypot(*selected) / sum(selected if experts.renormalize else odds)
