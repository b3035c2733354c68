"""The bytes that a decode step cannot avoid reading. They follow from the model alone, never the layout."""

import math
import statistics

from legato.checkpoint.spec import ExpertsSpec, ModelSpec

_BF16_BYTES = 2


def stored_weight_bytes(spec: ModelSpec) -> int:
    return _BF16_BYTES * sum(map(math.prod, spec.tensor_shapes().values()))


def step_weight_bytes(spec: ModelSpec, experts_used: float | None = None) -> int:
    """An embedding table counts only if it is the head too, and an expert only if it is used.

    By default a layer uses as many experts as one token chooses.
    """
    unread = 0.0 if spec.tied_head else spec.vocab * spec.hidden
    for mlp in (layer.mlp for layer in spec.layers):
        if isinstance(mlp, ExpertsSpec):
            unread += (mlp.count - (experts_used or mlp.chosen)) * 3 * mlp.width * spec.hidden
    return stored_weight_bytes(spec) - round(_BF16_BYTES * unread)


def step_kv_bytes(spec: ModelSpec, positions: range) -> int:
    """The keys and values that a step attends to, as the mean over steps whose inputs are at `positions`."""

    def at(position: int) -> int:
        mixers = (layer.mixer for layer in spec.layers)
        return sum(2 * mixer.kv_width * min(position + 1, mixer.window or position + 1) for mixer in mixers)

    return round(_BF16_BYTES * statistics.fmean(map(at, positions)))
