import itertools
import json
from pathlib import Path

import pytest
import torch
from tiny_models import TINY, write_config

from legato.backends.cuda_prefill import CudaPrefill, compile_prefill
from legato.backends.prefill import Prefill
from legato.backends.protocol import Row
from legato.checkpoint.checkpoint import open_checkpoint
from legato.ops.kv_cache import KvCache, PlainKvCache, page_slots
from legato.ops.rope import rope_table
from legato.plan.layout import WeightLayout
from legato.weights.plain import PlainWeights
from legato.weights.tiled import TiledWeights

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"
GPU = "cuda"


class Rig:
    """A prefill over a poisoned pool, and a random prompt on scattered pages."""

    def __init__(self, checkpoint, positions, kind=Prefill, device="cpu", plain=False):
        spec, pool_pages = checkpoint.spec, positions // 64 + 3
        self.weights = (PlainWeights if plain else TiledWeights)(checkpoint, WeightLayout(spec), device)
        self.kv = (PlainKvCache if plain else KvCache)(spec, pool_pages, device)
        self.prefill = kind(
            spec, self.weights, self.kv, rope_table(spec.layers[0].mixer.rope, positions, device)
        )
        generator = torch.Generator().manual_seed(0)
        self.tokens = torch.randint(spec.vocab, (positions,), generator=generator).tolist()
        self.pages = torch.randperm(pool_pages, generator=generator).tolist()

    def run(self, *cuts):
        """Prefill from cut to cut. The result is [layer][key, value][position][kv heads * head_dim]."""
        for layer in self.kv.data:
            layer.fill_(torch.nan)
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


@pytest.mark.parametrize("name", TINY)
def test_tiles_and_swizzled_pages_give_the_same_kv_as_plain_ones(tiny_model, name):
    checkpoint = open_checkpoint(tiny_model(name))
    assert torch.equal(Rig(checkpoint, 150).run(70, 150), Rig(checkpoint, 150, plain=True).run(70, 150))


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3"])
def test_chunks_do_not_change_the_kv(tiny_model, name):
    rig = Rig(open_checkpoint(tiny_model(name)), 200)
    whole = rig.run(200)
    rig.prefill.chunk_positions = 37
    assert_same_kv(rig.run(0, 3, 200), whole)


def test_a_prompt_must_fit_the_rope_table(tiny_model):
    rig = Rig(open_checkpoint(tiny_model("llama")), 10)
    with pytest.raises(ValueError, match="11 positions exceed the 10"):
        rig.prefill(Row(9, rig.pages), [1, 2])


@pytest.mark.parametrize("shape", sorted(folder.name for folder in SHAPES.iterdir()))
def test_the_kernels_compile_without_spills(shape):
    cubin = compile_prefill(open_checkpoint(SHAPES / shape, "dummy").spec)
    assert (cubin.spill_bytes, cubin.stack_bytes) == (0, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", TINY)
def test_cuda_prefill_writes_the_same_kv_as_torch(tiny_model, name):
    checkpoint = open_checkpoint(tiny_model(name))
    rig = Rig(checkpoint, 600, CudaPrefill, GPU)
    expected = Rig(checkpoint, 600, device=GPU).run(600)
    # Graphs captured, reused for shorter prompts and replayed out of order; no graph; later chunks.
    for cuts in [(32,), (300,), (1,), (33,), (257,), (31,), (600,), (5, 6, 77, 600)]:
        assert_same_kv(rig.run(*cuts), expected[:, :, : cuts[-1]])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama3", "qwen3"])
def test_cuda_prefill_of_long_prompts(tiny_model, name):
    checkpoint = open_checkpoint(tiny_model(name))
    rig = Rig(checkpoint, 4500, CudaPrefill, GPU)
    expected = Rig(checkpoint, 4500, device=GPU).run(4500)
    for length in (2100, 4500):
        assert_same_kv(rig.run(length), expected[:, :, :length])


@pytest.mark.gpu
def test_cuda_prefill_repeats_exactly_on_any_stream(tiny_model):
    rig = Rig(open_checkpoint(tiny_model("qwen3")), 100, CudaPrefill, GPU)
    first = rig.run(20, 100)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(rig.run(20, 100), first)


@pytest.mark.gpu
@pytest.mark.slow
def test_the_longest_prompt_needs_under_2_gb(tmp_path):
    config = json.loads((SHAPES / "Llama-3.1-8B" / "config.json").read_text())
    checkpoint = open_checkpoint(write_config(config | {"num_hidden_layers": 3}, tmp_path), "dummy")
    torch.cuda.empty_cache()
    others = torch.cuda.memory_reserved()
    rig = Rig(checkpoint, 131_072, CudaPrefill, GPU)
    torch.cuda.reset_peak_memory_stats()
    rig.prefill(Row(0, rig.pages), rig.tokens)
    assert torch.cuda.max_memory_reserved() - others - rig.weights.tiles.nbytes - rig.kv.data.nbytes < 2e9
