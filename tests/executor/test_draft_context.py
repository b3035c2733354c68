"""CUDA prefill writes a draft's context: on the CPU through `host_prefill`, and on a GPU."""

from itertools import pairwise

import pytest
import torch
from draft_models import DRAFTED
from executor.host_prefill import HostExecutor
from executor.prefill_rig import Rig
from mixed_layers import checkpoint_of
from tiny_models import TINY, write_config

from legato.checkpoint.checkpoint import open_checkpoint
from legato.executor.chunk import Row, Segment
from legato.executor.cuda import CudaExecutor
from legato.ops.kv_cache import page_slots

COUNT = 70
RUNNERS = [
    pytest.param(HostExecutor, "cpu", id="host"),
    pytest.param(CudaExecutor, "cuda", id="gpu", marks=pytest.mark.gpu),
]


def context(rig, *cuts, knows_next=True):
    """Each state's keys and values. Unless it `knows_next`, each cut's last position is written again."""
    rig.poison()
    executor, text = rig.executor, [*rig.tokens, 5]
    for start, stop in pairwise((0, *cuts)):
        executor.prefill([Segment(Row(start, rig.pages), text[start:stop], 0, text[stop] * knows_next)])
        if not knows_next and executor.taps:
            taps = {name: rows[[stop - start - 1]] for name, rows in executor.taps.items()}
            last = Segment(Row(stop - 1, rig.pages), [text[stop - 1]])
            executor.rewrite_context([last], taps, torch.tensor([text[stop]]))
    slots = page_slots(rig.pages, COUNT).to(executor.device)
    states = (node.state for node in executor.graph.context.values() if node.state)
    return torch.stack([half for state in states for half in rig.kv.read(state.index, slots)]).float()


@pytest.mark.parametrize(("kind", "device"), RUNNERS)
@pytest.mark.parametrize("name", ["eagle3-normed", "dspark", "dflash", "mtp-dense"])
def test_it_is_that_of_torch_and_no_cut_changes_a_bit(tmp_path, kind, device, name):
    spec = DRAFTED[name]
    checkpoint = checkpoint_of(spec, open_checkpoint(write_config(TINY["llama"], tmp_path), "dummy"))
    rig = Rig(checkpoint, COUNT, kind, device)
    whole, expected = context(rig, COUNT), context(Rig(checkpoint, COUNT, device=device), COUNT)
    tolerance = 0.1 if spec.fp8_kv else 0.03  # a value that rounds the other way moves by an eighth
    assert ((whole - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < tolerance
    assert torch.equal(context(rig, 45, COUNT), whole)
    assert torch.equal(context(rig, 45, COUNT, knows_next=False), whole)


@pytest.mark.parametrize("name", ["dflash2", "assistant"])
def test_it_prefills_beside_a_draft_whose_passes_it_has_no_ops_for(tmp_path, name):
    checkpoint = checkpoint_of(DRAFTED[name], open_checkpoint(write_config(TINY["llama"], tmp_path), "dummy"))
    keys = []
    for rig in Rig(checkpoint, COUNT, HostExecutor, "cpu"), Rig(checkpoint, COUNT, device="cpu"):
        rig.executor.prefill([Segment(Row(0, rig.pages), rig.tokens)])
        slots = page_slots(rig.pages, COUNT)
        keys.append(torch.stack([rig.kv.read(own.index, slots)[0] for own in checkpoint.graph.kv_states]))
    found, expected = (own.float() for own in keys)
    assert (found - expected).norm() < 0.05 * expected.norm()
