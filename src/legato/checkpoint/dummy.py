"""Seeded random weights, scaled so that every part of the model moves the logits and none drowns the rest."""

import math
import zlib
from collections.abc import Iterator
from functools import cache
from statistics import NormalDist

import torch

from legato.checkpoint.slicing import keep_rows, slice_shapes
from legato.checkpoint.spec import ExpertsSpec, LayerSpec, ModelSpec

_STREAM_STD = 0.05  # of the embedding as it enters: small enough for the norms' epsilon to count
_LOGIT_STD = 2.0
_SCORE_STD = 2.25  # of attention: a few keys stand out even among thousands
_BRANCH_SUM_STD = 1.0  # of all attentions or all MLPs, relative to the embedding; more amplifies rounding
_BIAS_SHARE = 0.25  # of the projection's output
_GAIN_SPREAD = 0.2

# Lossless packing keeps tiny weights apart, at a cost. Of a million trained weights about 104 are that
# small, and of Gaussian ones 70 to 97, by their scale. These add 43, so that timings do not flatter it.
_TINY_STRIDE = 23_003  # odd, so that they visit every column
_TINY_FACTOR = 2.0**-20


class DummyWeights:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._shapes = spec.tensor_shapes()

    def slices(self, name: str, device: torch.device, rows: range | None = None) -> Iterator[torch.Tensor]:
        return keep_rows(self._draw(name, device), rows)

    def _draw(self, name: str, device: torch.device) -> Iterator[torch.Tensor]:
        mean, std = self._distribution(name)
        seed = zlib.crc32(name.encode())
        generator = torch.Generator(device).manual_seed(seed)
        # Drawing straight into bf16 would use only a few hundred distinct random values on a CPU.
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        for shape in slice_shapes(self._shapes[name]):
            rows = torch.empty(shape, dtype=dtype, device=device).normal_(mean, std, generator=generator)
            if name == "final_norm":
                # The input's embedding is still in the stream. With gains of one sign, a tied head would
                # find it there and only repeat the input.
                rows[::2].neg_()
            if rows.ndim == 2:
                rows.view(-1)[seed % _TINY_STRIDE :: _TINY_STRIDE].mul_(_TINY_FACTOR)
            yield rows.bfloat16()

    def _distribution(self, name: str) -> tuple[float, float]:
        """The mean and standard deviation of a tensor's elements."""
        spec = self._spec
        table_std = _STREAM_STD / spec.embedding_scale
        if name in ("embedding", "head"):
            return 0.0, table_std
        if name == "final_norm":
            return _gains(_LOGIT_STD / (table_std * math.sqrt(spec.hidden) * spec.logit_scale))
        _, index, *_, role = name.split(".")
        layer = spec.layers[int(index)]
        if role.endswith("_norm"):
            return _gains(self._output_std(layer, role.removesuffix("_norm")))
        if role.endswith("_bias"):
            return 0.0, self._output_std(layer, role.removesuffix("_bias")) * _BIAS_SHARE
        return 0.0, self._output_std(layer, role) / math.sqrt(self._shapes[name][-1])

    def _output_std(self, layer: LayerSpec, role: str) -> float:
        """What a projection makes of an input of unit scale."""
        if role in ("q", "k"):
            return math.sqrt(_SCORE_STD / (layer.mixer.scale * math.sqrt(layer.mixer.head_dim)))
        if role not in ("out", "down"):
            return 1.0
        branch = _STREAM_STD * _BRANCH_SUM_STD / math.sqrt(len(self._spec.layers)) / self._spec.residual_scale
        if role == "down" and isinstance(layer.mlp, ExpertsSpec):
            return branch / _mixing_gain(layer.mlp)  # together, the chosen add as much as a dense MLP
        return branch


def _gains(mean: float) -> tuple[float, float]:
    return mean, mean * _GAIN_SPREAD


@cache
def _mixing_gain(experts: ExpertsSpec) -> float:
    """The typical length of the vector of a token's expert weights, when router logits have unit scale."""
    ranks = range(experts.count)
    odds = [math.exp(-NormalDist().inv_cdf((rank + 0.5) / experts.count)) for rank in ranks]
    chosen = odds[: experts.chosen]
    return math.hypot(*chosen) / sum(chosen if experts.renormalize else odds)
