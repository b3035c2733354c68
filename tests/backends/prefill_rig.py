"""Runs a prefill by itself, and compares what it wrote."""

import itertools
from contextlib import contextmanager

import pytest
import torch

from legato.backends.fused_prefill import FusedPrefill
from legato.backends.prefill import Prefill
from legato.backends.protocol import Row
from legato.ops.experts import Routing
from legato.ops.kv_cache import KvCache, PlainKvCache, page_slots
from legato.ops.rope import rope_table
from legato.plan.layout import WeightLayout
from legato.weights.plain import PlainWeights
from legato.weights.tiled import TiledWeights


class Rig:
    """A prefill over a poisoned pool, and a random prompt on scattered pages."""

    def __init__(self, checkpoint, positions, kind=Prefill, device="cpu", plain=False):
        spec, pool_pages = checkpoint.spec, positions // 64 + 3
        self.spec = spec
        self.weights = (PlainWeights if plain else TiledWeights)(checkpoint, WeightLayout(spec), device)
        self.kv = (PlainKvCache if plain else KvCache)(spec, pool_pages, device)
        self.prefill = kind(
            spec, self.weights, self.kv, rope_table(spec.layers[0].mixer.rope, positions, device)
        )
        generator = torch.Generator().manual_seed(0)
        self.tokens = torch.randint(spec.vocab, (positions,), generator=generator).tolist()
        self.pages = torch.randperm(pool_pages, generator=generator).tolist()

    def poison(self):
        for layer in self.kv.data:
            layer.fill_(torch.nan)

    def run(self, *cuts):
        """Prefill from cut to cut. The result is [layer][key, value][position][kv heads * head_dim]."""
        self.poison()
        for start, stop in itertools.pairwise((0, *cuts)):
            self.prefill(Row(start, self.pages), self.tokens[start:stop])
        slots = page_slots(self.pages, cuts[-1]).to(self.kv.data[0].device)
        layers = [torch.stack(self.kv.read(layer, slots)) for layer in range(len(self.kv.data))]
        written = torch.stack(layers).flatten(3).float()
        finite = sum(layer.isfinite().sum() for layer in self.kv.data)
        assert finite == written.numel(), "prefill must write its own slots and no others"
        return written


def assert_same_kv(actual, expected, tolerance=0.05):
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < tolerance, f"[layer][key, value]: {errors.amax(-1)}, at {errors.argmax(-1)}"


@contextmanager
def recorded_routes(runner, spec, positions):
    """Gives [position][layer][chosen], which the runner's `route_observer` fills. The rest stays -1."""
    routes = torch.full((positions, len(spec.layers), spec.experts.chosen if spec.experts else 0), -1)

    def record(layer, start, experts):
        routes[start : start + len(experts), layer] = experts

    runner.route_observer = record
    try:
        yield routes
    finally:
        runner.route_observer = None


@contextmanager
def forced_routes(routes):
    """Every prefill takes these experts, so that a near-tie cannot part two runs."""
    finish_layer, here = Prefill._finish_layer, {}

    def note_place(self, stream, qkv, layer, chunk):
        here["experts"] = routes[chunk.start : chunk.stop, layer].to(stream.device)
        return finish_layer(self, stream, qkv, layer, chunk)

    def route(self, logits, spec):
        experts = torch.arange(spec.chosen, device=logits.device).repeat(len(logits), 1)
        experts[: len(here["experts"])] = here["experts"]
        shares = logits[:, : spec.count].softmax(1).gather(1, experts)
        return Routing(experts, shares / shares.sum(1, keepdim=True) if spec.renormalize else shares)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Prefill, "_finish_layer", note_place)
        patch.setattr(Prefill, "_route", route)
        patch.setattr(FusedPrefill, "_route", route)
        yield
