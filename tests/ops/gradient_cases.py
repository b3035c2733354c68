"""The inputs that strain attention's backward pass, and the bound on its error."""

from dataclasses import dataclass

import torch
from ops.attention_cases import CASES, Case, definition

from legato.ops import attention

PADDING = 3  # rows after the last packed sequence


@dataclass(frozen=True)
class Training(Case):
    sinks: bool = False
    through_lse: bool = False  # the loss depends on the log-sum-exp too
    packed: tuple[tuple[int, int], ...] = ()  # each sequence's queries and keys

    def tensors(self, head_dim, device):
        """What gets a gradient, by name, and the gradients of the outputs and the log-sum-exp."""
        leaves = dict(zip("qkv", self.inputs(head_dim, "cpu"), strict=True))
        generator = torch.Generator().manual_seed(1)
        grads = [torch.randn(leaves["q"].shape, generator=generator).bfloat16()]
        if self.through_lse:
            grads.append(torch.randn(grads[0].shape[:3], generator=generator).mT.bfloat16().float())
        if self.sinks:
            leaves["sinks"] = torch.linspace(-1, 4, self.heads).bfloat16().float()
        return {name: x.to(device) for name, x in leaves.items()}, [x.to(device) for x in grads]

    def starts(self, device):
        return torch.tensor([(0, 0), *self.packed], device=device).cumsum(0).int().T

    def attend(self, q, k, v, sinks=None, **options):
        """The op, on a batch of one if packed."""
        options |= {"sinks": sinks, "return_lse": True, **self.options}
        if not self.packed:
            return attention(q, k, v, **options)
        cu_q, cu_k = self.starts(q.device)
        return [x[None] for x in attention(q[0], k[0], v[0], cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, **options)]

    def define(self, q, k, v, sinks=None):
        if not self.packed:
            return definition(q, k, v, sinks=sinks, **self.options)
        queries, keys = zip(*self.packed, strict=True)
        parts = q.split([*queries, PADDING], 1), *(x[:, :-PADDING].split([*keys, 0], 1) for x in (k, v))
        outputs, lse = zip(
            *(definition(*x, sinks=sinks, **self.options) for x in zip(*parts, strict=True)), strict=True
        )
        return torch.cat(outputs, 1), torch.cat(lse, 2)


def packed(*lengths, **options):
    queries, keys = (sum(side) + PADDING for side in zip(*lengths, strict=True))
    return Training(queries, keys, batch=1, packed=lengths, **options)


FEW = {"heads": 2, "kv_heads": 1, "batch": 1}
MIXED = (5, 17), (0, 9), (150, 270), (3, 0), (1, 64), (130, 130), (40, 16), (1, 1)

# Few enough steps for a CPU.
SMALL = [
    Training(270, 270, True, **FEW),
    Training(70, 130, heads=4, sinks=True, through_lse=True),
    Training(200, 60, True, through_lse=True, **FEW),
    Training(300, 390, window=(70, 10), heads=1, kv_heads=1, batch=1),
    packed(*MIXED, causal=True, sinks=True, heads=2, kv_heads=1),
]
ALL = [
    *SMALL,
    *(Training(**vars(case)) for case in CASES if case.logits != "huge"),
    Training(700, 130, True, sinks=True),
    Training(600, 600, True, (127, 0), sinks=True, through_lse=True, heads=16),
    packed(*MIXED),
    packed((700, 700), *MIXED, (513, 1000), window=(200, 30), through_lse=True),
]


def gradients(attend, leaves, grads, dtype=None):
    leaves = {name: x.detach().to(dtype or x.dtype).requires_grad_() for name, x in leaves.items()}
    results = attend(**leaves)[: len(grads)]
    grads = [grad.to(result.dtype) for grad, result in zip(grads, results, strict=True)]
    return torch.autograd.grad(results, [*leaves.values()], grads)


def assert_accurate_gradients(found, case, leaves, grads, peer=None):
    """Each one's largest error against float64 is at most twice that of bf16 operators, or of `peer`."""
    exact = gradients(case.define, leaves, grads, torch.float64)
    rough = gradients(peer or case.define, leaves, grads, torch.bfloat16)
    for (name, leaf), ours, truth, theirs in zip(leaves.items(), found, exact, rough, strict=True):
        assert (ours.shape, ours.dtype) == (leaf.shape, leaf.dtype)
        error, allowed = ((x - truth).abs().max().item() for x in (ours, theirs))
        # If each query sees one key, dP and delta cancel: in a kernel, only to float32's precision.
        limit = 2 * allowed if truth.any() else 1e-4
        assert error <= limit, f"d{name} has an error of {error:.3g}, where bf16 operators make {allowed:.3g}"
