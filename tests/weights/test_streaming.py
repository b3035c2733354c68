"""Loading needs little memory beyond the weights themselves, however large a shard or a fused tensor is."""

import ctypes
import gc
import mmap
import platform
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from tiny_models import TINY, in_layout, write_config

from legato.checkpoint.checkpoint import Checkpoint, open_checkpoint
from legato.plan.layout import WeightLayout
from legato.weights.tiled import TiledWeights

# One shard of 200 MB, whose smaller fused tensor has 67 MB.
CONFIG = TINY["mixtral"] | {
    "num_hidden_layers": 1,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_local_experts": 64,
}
ALLOWANCE_BYTES = 32 << 20


@pytest.fixture(params=["fused", "block_sparse_moe: w1 w3 w2"])
def folder(request, tmp_path):
    keys = open_checkpoint(write_config(CONFIG, tmp_path), "dummy").state_keys
    state = {key: torch.ones(fused.shape, dtype=torch.bfloat16) for key, fused in keys.items()}
    save_file(in_layout(state, request.param), tmp_path / "model.safetensors")
    del state
    yield tmp_path
    (tmp_path / "model.safetensors").unlink()


def resident_bytes():
    """Mapped pages of files count too."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs /proc and malloc_trim")
def test_the_host_holds_neither_a_shard_nor_a_fused_tensor(folder, monkeypatch):
    samples = []
    slices = Checkpoint.slices

    def sampled(*arguments):
        for rows in slices(*arguments):
            samples.append(resident_bytes())
            yield rows

    monkeypatch.setattr(Checkpoint, "slices", sampled)
    # Memory that is resident now, and is freed or reused later, could hide a shard.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    before = resident_bytes()
    checkpoint = open_checkpoint(folder)
    layout = WeightLayout(checkpoint.graph)
    weights = TiledWeights(checkpoint, layout, "cpu")
    assert max(samples) - before - layout.nbytes < ALLOWANCE_BYTES
    assert weights.matrix("layers.0.expert_down").min() == 1


@pytest.mark.gpu
@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_the_gpu_holds_no_fused_tensor_twice(folder, load_format):
    checkpoint = open_checkpoint(folder, load_format)
    layout = WeightLayout(checkpoint.graph)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    TiledWeights(checkpoint, layout, "cuda")
    assert torch.cuda.max_memory_allocated() - before - layout.nbytes < ALLOWANCE_BYTES
