"""A trained draft's nodes: those that write its context, and those of each pass that drafts."""

from dataclasses import replace
from typing import Any

from legato.errors import CheckpointError
from legato.model.blocks import add_attention, add_layers, add_mlp, attention_state, projections
from legato.model.builder import Builder
from legato.model.draft_spec import AssistantSpec, BlockDraftSpec, DFlash2Spec, Eagle3Spec, MtpSpec
from legato.model.graph import (
    DRAFT_PREFIX,
    Embed,
    Epilogue,
    Join,
    Nodes,
    Parameter,
    Restart,
    Sharding,
    Shortlist,
    StoreKv,
    Weight,
    whole,
)
from legato.model.spec import AttentionSpec, DraftSpec, MlpSpec

HEAD_COPY = DRAFT_PREFIX + "head_copy"  # the parameter of a draft that `copies_head`; no file has it

_Part = tuple[str, tuple[Weight, ...]]  # a value, and the norms that it passes in turn


def draft_nodes(builder: Builder, draft: DraftSpec) -> tuple[Nodes, tuple[Nodes, ...]]:
    """The context and the passes. `builder` has made the target's nodes."""
    kinds = {
        MtpSpec: _Mtp,
        Eagle3Spec: _Eagle3,
        BlockDraftSpec: _Block,
        DFlash2Spec: _DFlash2,
        AssistantSpec: _Assistant,
    }
    if type(draft) not in kinds:
        raise CheckpointError(f"the graph has no draft of type {type(draft).__name__}")
    kind = kinds[type(draft)](builder, draft)
    kind.context()
    kind.passes()
    context, *passes = kind.sections
    return context, tuple(passes)


class _Draft:
    """It goes on with the target's builder, so that a draft's layers are made as any others are."""

    keys = DRAFT_PREFIX  # what its parameters' keys start with

    def __init__(self, builder: Builder, draft: Any) -> None:
        self.builder, self.draft, self.hidden = builder, draft, builder.spec.hidden
        if draft.model.hidden != self.hidden and not isinstance(draft, AssistantSpec):
            raise CheckpointError(f"the draft is {draft.model.hidden} wide, and its target {self.hidden}")
        if not all(0 <= tap < len(builder.streams) for tap in draft.taps):
            raise CheckpointError(f"the draft taps {draft.taps}, of {len(builder.spec.layers)} layers")
        self.taps = [builder.streams[tap] for tap in draft.taps]
        self.target_head = builder.nodes["head"].weights
        self.table = builder.nodes["embed"].weights["matrix"]
        self.vocab, self.embedding_scale = builder.spec.vocab, builder.spec.embedding_scale
        self.sections: list[Nodes] = []
        builder.start_draft(draft.model, self.keys)

    def context(self) -> None:
        raise NotImplementedError

    def passes(self) -> None:
        raise NotImplementedError

    def begin(self) -> None:
        """The next section: first the context, then each pass."""
        self.sections.append(self.builder.start_section(len(self.sections)))

    def norm(self, module: str) -> Weight:
        self.builder.leave_layers()
        return self.builder.norm(module, module)

    def matrix(self, module: str, shape: tuple[int, int], scale: float = 1.0) -> Weight:
        self.builder.leave_layers()
        return whole(self.builder.parameter(module, shape, module, Sharding.REPLICATED, scale))

    def embedding(self) -> Weight:
        own = self.draft.own_embedding
        return self.matrix("embed_tokens", (self.vocab, self.hidden)) if own else self.table

    def embed(self, table: Weight, *factors: str, scale: float = 1.0, row: int = 0) -> str:
        outputs = ((table.parts[0].shape[1], Sharding.REPLICATED),)
        return self.builder.add("embed", Embed(scale, row), factors, outputs, matrix=table)

    def join(self, *parts: _Part, name: str = "join") -> str:
        roles = tuple(tuple(f"norm_{i}_{j}" for j in range(len(norms))) for i, (_, norms) in enumerate(parts))
        weights = {
            role: norm
            for own, (_, norms) in zip(roles, parts, strict=True)
            for role, norm in zip(own, norms, strict=True)
        }
        inputs, outputs = (
            tuple(value for value, _ in parts),
            ((self.hidden, Sharding.REPLICATED),) * len(parts),
        )
        return self.builder.add(name, Join(roles), inputs, outputs, Epilogue.STORE, (), None, **weights)

    def start_stream(self, *parts: _Part) -> str:
        fc = self.matrix("fc", (self.hidden, len(parts) * self.hidden))
        return self.builder.linear("fc", (self.join(*parts, name="fc_input"),), fc, Epilogue.START)

    def store_kv(self, source: str, norm: Weight | None = None) -> None:
        """Every layer's keys and values of the context, from one product."""
        builder, layers, parts = self.builder, self.draft.model.layers, list[Parameter]()
        stores: list[tuple[StoreKv, Any, dict[str, Weight]]] = []
        for index, (attention, *_) in enumerate(layers):
            if not isinstance(attention, AttentionSpec) or attention.kv_source is not None:
                raise CheckpointError("each layer of a draft starts with attention that has KV of its own")
            builder.enter_layer(index)
            op = StoreKv(attention, sum(part.shape[0] for part in parts))
            stores.append((op, *attention_state(builder, attention)))
            parts += projections(builder, attention, builder.nodes[source].width)[1:]
        builder.leave_layers()
        matrix, norms = Weight(builder.prefix + "kv", tuple(parts)), {"norm": norm} if norm else {}
        bias = layers[0][0].qkv_bias
        keys = builder.linear("kv", (source,), matrix, Epilogue.STORE, bias, **norms)  # type: ignore[arg-type]
        for index, (op, state, weights) in enumerate(stores):
            builder.enter_layer(index)
            builder.add("store_kv", op, (keys,), (), Epilogue.STORE, (), state, **weights)

    def first_norm(self, module: str) -> Weight:
        """One of the first layer's. The context of a chain passes no other layer."""
        if len(self.draft.model.layers) != 1:
            raise CheckpointError(f"a chain of drafts has one layer, not {len(self.draft.model.layers)}")
        self.builder.enter_layer(0)
        return self.builder.norm("mixer_norm" if module == "input_layernorm" else module, module)

    def project(self, module: str, rows: int, norm: Weight) -> str:
        """Of the normed stream."""
        matrix = self.matrix(module, (rows, self.draft.model.hidden))
        name = module.rpartition(".")[2]
        return self.builder.linear(name, (self.builder.residual,), matrix, Epilogue.STORE, norm=norm)

    def head(self) -> tuple[str, Weight]:
        """Ends a pass. Gives its stream, and the final norm."""
        builder, model, norm = self.builder, self.draft.model, self.norm("norm")
        shape, head = (model.vocab, model.hidden), self.target_head["matrix"]
        if not model.tied_head:
            head = self.matrix("lm_head", shape)
        elif self.draft.copies_head:
            head = whole(Parameter(HEAD_COPY, shape, HEAD_COPY))
        builder.linear("head", (builder.residual,), head, Epilogue.LOGITS, norm=norm)
        return builder.residual, norm


class _Mtp(_Draft):
    keys = "mtp."

    def context(self) -> None:
        self.begin()
        stream = self.pair(self.taps[0], self.target_head["norm"])
        self.store_kv(stream, self.first_norm("input_layernorm"))

    def passes(self) -> None:
        stream, norm = self.taps[0], self.target_head["norm"]
        for _ in range(self.draft.drafts):
            self.begin()
            self.pair(stream, norm)
            add_layers(self.builder)
            stream, norm = self.head()

    def pair(self, stream: str, final_norm: Weight) -> str:
        token = self.embed(self.table), (self.norm("pre_fc_norm_embedding"),)
        return self.start_stream(token, (stream, (final_norm, self.norm("pre_fc_norm_hidden"))))


class _Eagle3(_Draft):
    def context(self) -> None:
        self.begin()
        norms = ((self.norm(f"fc_norm.{i}"),) if self.draft.tap_norms else () for i in range(len(self.taps)))
        self.feature = self.start_stream(*zip(self.taps, norms, strict=True))
        self.store_kv(self.pair(self.feature))

    def passes(self) -> None:
        builder, stream, norms = self.builder, self.feature, tuple[Weight, ...]()
        for _ in range(self.draft.drafts):
            self.begin()
            builder.residual = stream
            if norms:
                stream = self.restart(self.join((stream, norms), name="normed"), 0, "restart_normed")
            pair = self.pair(stream)
            if self.draft.norm_before_residual:
                self.restart(pair, 1, "restart")
            add_layers(builder, pair)
            stream, norm = self.head()
            norms = (norm,) * self.draft.norm_output

    def pair(self, stream: str) -> str:
        token = self.embed(self.embedding())
        parts = (
            (token, (self.first_norm("input_layernorm"),)),
            (stream, (self.first_norm("hidden_norm"),)),
        )
        return self.join(*parts)

    def restart(self, joined: str, part: int, name: str) -> str:
        return self.builder.add(name, Restart(part), (joined,), epilogue=Epilogue.START)


class _Block(_Draft):
    def context(self) -> None:
        self.begin()
        self.store_kv(self.start_stream(*((tap, ()) for tap in self.taps)), self.norm("hidden_norm"))

    def passes(self) -> None:
        """With a Markov head, a short pass for each draft follows that of the block."""
        builder, rank = self.builder, self.draft.markov_rank
        self.begin()
        builder.add("embed", Embed(), (), epilogue=Epilogue.START, matrix=self.embedding())
        add_layers(builder)
        self.head()
        for _ in range(self.draft.drafts if rank else 0):
            self.begin()
            before = self.embed(self.matrix("markov_head.markov_w1", (self.vocab, rank)))
            bias = self.matrix("markov_head.markov_w2", (self.draft.model.vocab, rank))
            builder.linear("markov", (before,), bias, Epilogue.LOGITS)


class _DFlash2(_Block):
    def passes(self) -> None:
        """A short pass for each draft follows that of the block."""
        builder, draft, rank = self.builder, self.draft, self.draft.selector_rank
        self.begin()
        builder.add("embed", Embed(), (), epilogue=Epilogue.START, matrix=self.embedding())
        for layer, blocks in enumerate(draft.model.layers):
            for index, block in enumerate(blocks):
                builder.enter_layer(layer)
                self.convolved(index, block)
        rows = self.project("candidate_selector.hidden_projection", rank, self.norm("norm"))
        self.head()
        for row in range(draft.drafts):
            self.begin()
            before = self.matrix("candidate_selector.predecessor_codebook", (self.vocab, rank))
            pair = self.embed(before, rows, row=row + (not draft.from_anchor))
            after = self.matrix("candidate_selector.successor_codebook", (self.vocab, rank))
            builder.linear("selector", (pair,), after, Epilogue.LOGITS)

    def convolved(self, index: int, block: AttentionSpec | MlpSpec) -> None:
        builder, conv, attends = self.builder, self.draft.conv, isinstance(block, AttentionSpec)
        name, module = ("mixer", "input_layernorm") if attends else ("mlp", "post_attention_layernorm")
        norm, stream = builder.enter(index, name, module, ""), builder.residual
        module, shape = f"{'attention' if attends else 'mlp'}_conv", (2, conv.taps, self.hidden)
        size = 2 * conv.taps * self.hidden // conv.group, self.hidden
        matrix = builder.parameter(
            f"{name}_factors", size, f"{module}.kernel_projection", Sharding.REPLICATED, 0.2
        )
        factors = builder.linear(f"{name}_factors", (stream,), whole(matrix), Epilogue.STORE, norm=norm)
        taps = whole(
            Parameter(
                f"{builder.prefix}{name}_taps", shape, f"{builder.module}{module}.base_kernel", scale=0.5
            )
        )
        outputs = ((self.hidden, Sharding.REPLICATED),)
        source = builder.add(f"{name}_before", conv, (stream, factors), outputs, norm=norm, taps=taps)
        builder.keeps = True
        if isinstance(block, AttentionSpec):
            add_attention(builder, block, None, source)
        else:
            add_mlp(builder, block, None, source)
        builder.keeps, inputs = False, (next(reversed(builder.nodes)), factors)
        builder.add(f"{name}_after", replace(conv, side=1), inputs, (), Epilogue.RESIDUAL, taps=taps)


class _Assistant(_Draft):
    def context(self) -> None:
        self.begin()

    def passes(self) -> None:
        builder, draft = self.builder, self.draft
        hidden: _Part = self.taps[0], (self.target_head["norm"],)
        for index in range(draft.drafts):
            self.begin()
            token = self.embed(self.table, scale=self.embedding_scale)
            if index:
                hidden = self.project("post_projection", self.hidden, self.norm("norm")), ()
            pair = self.join((token, ()), hidden)
            matrix = self.matrix("pre_projection", (draft.model.hidden, 2 * self.hidden))
            builder.linear("pre_projection", (pair,), matrix, Epilogue.START)
            add_layers(builder)
            if draft.clusters:
                logits = self.project("masked_embedding.centroids", draft.clusters, self.norm("norm"))
                builder.add("shortlist", Shortlist(draft.top_clusters), (logits,))
            self.head()
