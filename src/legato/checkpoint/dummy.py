"""Seeded random weights, scaled so that every part of the model moves the logits and none drowns the rest."""

import math
import zlib

import torch

from legato.checkpoint.spec import ModelSpec

_EMBEDDING_STD = 0.05  # also the residual stream's scale: small enough for the norms' epsilon to count
_LOGIT_STD = 2.0
_QUERY_KEY_STD = 1.5  # scores spread by its square, so a few keys stand out even among thousands
_BRANCH_SUM_STD = 1.0  # of all attentions or all MLPs, relative to the embedding; more amplifies rounding
_BIAS_SHARE = 0.25  # of the projection's output
_GAIN_SPREAD = 0.2
_CHUNK_ELEMENTS = 1 << 24  # drawn in float32 at a time


class DummyWeights:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._shapes = spec.tensor_shapes()

    def tensor(self, name: str, device: torch.device) -> torch.Tensor:
        shape = self._shapes[name]
        mean, std = self._distribution(name)
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=device)
        # Drawing straight into bf16 would use only a few hundred distinct random values on a CPU.
        for chunk in torch.split(tensor.view(-1), _CHUNK_ELEMENTS):
            chunk.copy_(torch.empty_like(chunk, dtype=torch.float32).normal_(mean, std, generator=generator))
        if name == "final_norm":
            # The input's embedding is still in the stream. With gains of one sign, a tied head would
            # find it there and only repeat the input.
            tensor[::2].neg_()
        return tensor

    def _distribution(self, name: str) -> tuple[float, float]:
        """The mean and standard deviation of a tensor's elements."""
        role = name.rpartition(".")[2]
        if role in ("embedding", "head"):
            return 0.0, _EMBEDDING_STD
        if role.endswith("_norm"):
            gain = self._gain(role)
            return gain, gain * _GAIN_SPREAD
        if role.endswith("_bias"):
            return 0.0, self._output_std(role.removesuffix("_bias")) * _BIAS_SHARE
        return 0.0, self._output_std(role) / math.sqrt(self._shapes[name][-1])

    def _gain(self, role: str) -> float:
        if role == "final_norm":
            return _LOGIT_STD / (_EMBEDDING_STD * math.sqrt(self._spec.hidden))
        return _QUERY_KEY_STD if role in ("q_norm", "k_norm") else 1.0

    def _output_std(self, role: str) -> float:
        """What a projection makes of an input of unit scale."""
        if role in ("out", "down"):
            return _EMBEDDING_STD * _BRANCH_SUM_STD / math.sqrt(len(self._spec.layers))
        return _QUERY_KEY_STD if role in ("q", "k") else 1.0
