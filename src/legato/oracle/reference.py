"""transformers' own forward pass, holding the weights of one layer at a time."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AutoModel

from legato.checkpoint.checkpoint import Checkpoint
from legato.oracle.reference_weights import EMBEDDING, HEAD, ReferenceWeights
from legato.plan.abi import Op

# What each op of each layer hands on, in the order that a step runs them.
Activations = dict[tuple[int, Op], Tensor]

HEAD_SLICE_ELEMENTS = 1 << 26


class Reference:
    """Runs one sequence of tokens, in any type, and returns a row for each position asked for."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, token_ids: Sequence[int]) -> None:
        self._config = checkpoint.config
        self._weights = ReferenceWeights(checkpoint, device)
        self._device = device
        self._token_ids = token_ids

    def logits(self, positions: Sequence[int], dtype: torch.dtype) -> Tensor:
        """float32 [position, vocab]."""
        with _full_precision():
            normed = self._forward(self._empty_model(), positions, dtype)
            slices = torch.split(self._weights[HEAD], max(1, HEAD_SLICE_ELEMENTS // normed.shape[1]))
            return torch.cat([F.linear(normed, rows.to(normed)).float() for rows in slices], dim=1)

    def activations(self, positions: Sequence[int], dtype: torch.dtype) -> Activations:
        """float32 [position, width] for each op. QKV's come before the head norms and RoPE."""
        parts: dict[tuple[int, Op], list[Tensor]] = {}

        def tap(layer: int, op: Op, module: nn.Module, of_input: bool = False) -> None:
            kept = parts.setdefault((layer, op), [])
            module.register_forward_hook(
                lambda _, inputs, output: kept.append((inputs[0] if of_input else output)[0, list(positions)])
            )

        model = self._empty_model()
        tap(0, Op.EMBED, model.layers[0].input_layernorm, of_input=True)
        for index, layer in enumerate(model.layers):
            for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj):
                tap(index, Op.QKV, projection)
            tap(index, Op.ATTEND, layer.self_attn.o_proj, of_input=True)
            tap(index, Op.OUT, layer.post_attention_layernorm, of_input=True)
            tap(index, Op.GATE_UP, layer.mlp.down_proj, of_input=True)
            tap(index, Op.DOWN, layer)
        with _full_precision():
            self._forward(model, positions, dtype)
        return {place: torch.cat(kept, dim=1).float() for place, kept in parts.items()}

    def _empty_model(self) -> Any:
        with torch.device("meta"):
            model = AutoModel.from_config(copy.deepcopy(self._config))  # type: ignore[no-untyped-call]
        # RoPE's frequencies are computed, not loaded.
        model.rotary_emb = type(model.rotary_emb)(model.config).to(self._device)
        return model.eval().requires_grad_(False)

    def _forward(self, model: Any, positions: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The output of the final norm."""
        for index, layer in enumerate(model.layers):
            self._lend_weights(layer, f"model.layers.{index}.", dtype)
        self._lend_weights(model.norm, "model.norm.", dtype)
        embedded = self._weights[EMBEDDING][list(self._token_ids[: max(positions) + 1])]
        with _UngroupedAttention() if dtype is torch.float32 else nullcontext():
            output = model(inputs_embeds=embedded.to(self._device, dtype)[None], use_cache=False)
        normed: Tensor = output.last_hidden_state[0, list(positions)]
        return normed

    def _lend_weights(self, module: nn.Module, prefix: str, dtype: torch.dtype) -> None:
        """Have `module` hold its weights only while it runs."""

        def load(*_: object) -> None:
            state = {key: self._weights[prefix + key].to(self._device, dtype) for key in module.state_dict()}
            module.load_state_dict(state, assign=True)

        def unload(*_: object) -> None:
            module.to("meta")

        module.register_forward_pre_hook(load)
        module.register_forward_hook(unload)


class _UngroupedAttention(TorchFunctionMode):
    """Gives each query head its own K and V. With shared ones, a GPU holds every float32 score at once."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is F.scaled_dot_product_attention and kwargs.pop("enable_gqa", False):
            queries, *shared = args
            args = queries, *(kv.repeat_interleave(queries.shape[1] // kv.shape[1], dim=1) for kv in shared)
        return func(*args, **kwargs)


@contextmanager
def _full_precision() -> Iterator[None]:
    """Whatever the process has allowed, float32 products use neither TF32 nor bf16."""
    libraries: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    before = [library.fp32_precision for library in libraries]
    try:
        for library in libraries:
            library.fp32_precision = "ieee"
        yield
    finally:
        for library, precision in zip(libraries, before, strict=True):
            library.fp32_precision = precision
