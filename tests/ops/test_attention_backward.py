"""The backward kernels, on a GPU and on its stand-in."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from ops.attention_cases import assert_accurate
from ops.gradient_cases import ALL, FEW, SMALL, Training, assert_accurate_gradients, gradients, packed
from ops.host_hopper import HostKernel

from legato.jit.sources import PACKAGED_KERNELS
from legato.ops import attention_backward, attention_library, attention_torch
from legato.ops.attention_backward import Attended
from legato.ops.attention_backward_variant import best_passes
from legato.ops.attention_kernel import Packing, Window

head_dims = pytest.mark.parametrize("head_dim", [64, 128, 256])


@pytest.fixture(autouse=True)
def _poison_new_tensors_and_insist_on_the_kernels(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda x, shape, **k: x.new_full(shape, torch.nan, **k))
    monkeypatch.setattr(attention_library, "runs_kernel", lambda *_: True)


def kernel_gradients(case, leaves, grads, **options):
    """After a forward pass by torch operators, which saves building its kernel."""
    q, k, v, sinks = *(leaves[name] for name in "qkv"), leaves.get("sinks")
    packing = Packing(*case.starts(q.device).contiguous()) if case.packed else None
    scale, window = q.shape[-1] ** -0.5, Window(case.window[0], 0 if case.causal else case.window[1])
    lse = q.new_empty((case.batch, case.heads, case.queries), dtype=torch.float32)
    outputs = attention_torch.attend_plain(q, k, v, scale, window, lse, sinks, packing)
    attended = Attended(q, k, v, sinks, packing, scale, window, outputs, lse)
    return attention_backward.gradients(attended, *grads, **options)


@head_dims
@pytest.mark.parametrize("case", SMALL)
def test_the_kernels_are_accurate(hopper, head_dim, case):
    tensors = case.tensors(head_dim, hopper)
    assert_accurate_gradients(kernel_gradients(case, *tensors), case, *tensors)


@pytest.mark.parametrize("hopper", ["cpu"], indirect=True)
@head_dims
@pytest.mark.parametrize("logits", ["normal", "large", "soaring"])
def test_the_bound_holds_against_torchs_fused_attention_too(hopper, head_dim, logits):
    """It keeps its scores in float32, so it errs far less than bf16 operators do."""

    def fused(q, k, v):
        by_head = (x.transpose(1, 2) for x in (q, k, v))
        return [F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True).transpose(1, 2)]

    case = Training(133, 133, True, logits=logits, **FEW)
    tensors = case.tensors(head_dim, hopper)
    assert_accurate_gradients(kernel_gradients(case, *tensors), case, *tensors, peer=fused)


def test_the_gradient_of_a_sum_needs_no_dense_tensor(hopper):
    case = Training(70, 70, True, through_lse=True, **FEW)
    leaves, grads = case.tensors(128, hopper)
    ones = [grad.new_ones(()).expand(grad.shape) for grad in grads]
    expected = kernel_gradients(case, leaves, [x.contiguous() for x in ones])
    assert all(map(torch.equal, kernel_gradients(case, leaves, ones), expected))


def test_what_the_keys_have_in_common_does_not_reach_dq(hopper):
    case = Training(150, 200, True, **FEW)
    leaves, grads = case.tensors(256, hopper)
    leaves["k"][..., 0] = 64
    assert kernel_gradients(case, leaves, grads)[0][..., 0].abs().max() < 1e-3


@pytest.mark.gpu
@head_dims
@pytest.mark.parametrize("deterministic", [True, False])
def test_autograd_is_accurate_in_every_case(head_dim, deterministic):
    for case in ALL:
        print(case)
        tensors = case.tensors(head_dim, "cuda")
        found = gradients(lambda case=case, **x: case.attend(**x, deterministic=deterministic), *tensors)
        assert_accurate_gradients(found, case, *tensors)


@head_dims
def test_packed_sequences_with_sinks_have_their_own_results_in_both_passes(hopper, head_dim):
    lengths = (5, 17), (0, 9), (70, 140), (3, 0), (40, 16)
    case = packed(*lengths, causal=True, sinks=True, through_lse=True, heads=2, kv_heads=1)
    leaves, grads = case.tensors(head_dim, hopper)
    (outputs, lse), (dq, dk, dv, _) = case.attend(**leaves), (found := gradients(case.attend, leaves, grads))
    assert_accurate_gradients(found, case, leaves, grads)
    assert not outputs[:, 75:78].any()
    torch.testing.assert_close(lse[0, :, -1], leaves["sinks"])

    rows, keys = slice(5, 75), slice(26, 166)
    alone = {"q": leaves["q"][:, rows], "k": leaves["k"][:, keys], "v": leaves["v"][:, keys]}
    assert_accurate(outputs[:, rows], lse[..., rows], **alone, causal=True, sinks=leaves["sinks"])
    one = packed((70, 140), causal=True)
    expected = gradients(
        one.attend, alone | {"sinks": leaves["sinks"]}, [grads[0][:, rows], grads[1][..., rows]]
    )
    assert all(map(torch.equal, (dq[:, rows], dk[:, keys], dv[:, keys]), expected))


def test_strided_inputs_give_the_same_bits(hopper):
    case = Training(70, 70, True, heads=2, kv_heads=1)
    leaves, (grads,) = case.tensors(128, hopper)
    expected = kernel_gradients(case, leaves, [grads])
    tensors = [*leaves.values(), grads]
    layouts = [
        torch.cat(tensors, dim=2).split([2, 1, 1, 2], dim=2),
        [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors],
        [torch.cat([x[..., :1], x], dim=3)[..., 1:] for x in tensors],
    ]
    for *inputs, strided_grads in layouts:
        found = kernel_gradients(case, dict(zip("qkv", inputs, strict=True)), [strided_grads])
        assert all(map(torch.equal, found, expected))


@head_dims
@pytest.mark.parametrize("splits", [1, 2])
def test_a_group_of_heads_may_be_shared_out_and_dq_added_in_any_order(monkeypatch, hopper, head_dim, splits):
    monkeypatch.setattr(attention_backward, "_splits", lambda *_: splits)
    case = Training(130, 140, True, heads=8, kv_heads=2, batch=1)
    tensors = case.tensors(head_dim, hopper)
    assert_accurate_gradients(kernel_gradients(case, *tensors, ordered=splits == 1), case, *tensors)


@pytest.mark.parametrize(
    ("batch", "length", "kv_heads", "left", "expected"),
    [
        (8, 2048, 8, -1, 1),
        (1, 4096, 4, -1, 4),
        (1, 256, 1, -1, 32),
        (1, 32_768, 8, -1, 4),
        (1, 32_768, 8, 127, 1),
    ],
)
def test_only_few_or_long_tiles_share_out_a_group(monkeypatch, batch, length, kv_heads, left, expected):
    monkeypatch.setattr(attention_backward, "sm_count", lambda _: 132)
    q, k = (torch.empty(batch, length, heads, 128, device="meta") for heads in (32, kv_heads))
    attended = Attended(q, k, k, None, None, 1, Window(left, 0), q, q)
    assert attention_backward._splits(attended, batch, 128, 32_768) == expected


def with_fault(folder, file, right, wrong):
    source = shutil.copytree(PACKAGED_KERNELS, folder / "kernels") / "attention/backward" / file
    source.write_text(source.read_text().replace(right, wrong))
    return [replace(variant, folder=folder / "kernels") for variant in best_passes(128)]


@pytest.mark.parametrize("hopper", ["cpu"], indirect=True)
@pytest.mark.parametrize("hasty", [False, True])
def test_each_tile_waits_for_all_before_it(hopper, tmp_path, hasty):
    """The stand-in runs one tile after another, so each wait must ask for all that its counter holds."""
    passes = with_fault(tmp_path, "adder.cuh", "? turn : 1", "? turn - 1 : 1") if hasty else best_passes(128)
    case = Training(130, 520, window=(300, 20), heads=2, kv_heads=2, batch=1)
    tensors = case.tensors(128, hopper)
    assert_accurate_gradients(kernel_gradients(case, *tensors, passes=passes), case, *tensors)
    library = HostKernel(*passes, "attention_backward", hopper).library
    assert ctypes.c_uint32.in_dll(library, "most_unawaited").value == hasty


@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        ("adder.cuh", "ptx::bulk_add(", "ptx::bulk_store("),
        ("consumer.cuh", "tile().oldest + row - step.row", "tile().oldest + row + 1 - step.row"),
        ("consumer.cuh", "(grads[i] - delta[i])", "(grads[i] - 0.9f * delta[i])"),
    ],
    ids=["a lost term of dQ", "the mask's edge", "delta"],
)
def test_a_planted_fault_fails(hopper, tmp_path, file, right, wrong):
    passes = with_fault(tmp_path, file, right, wrong)
    case = Training(192, 192, True, (1, 0), **FEW)
    tensors = case.tensors(128, hopper)
    assert_accurate_gradients(kernel_gradients(case, *tensors), case, *tensors)
    with pytest.raises(AssertionError, match="has an error of"):
        assert_accurate_gradients(kernel_gradients(case, *tensors, passes=passes), case, *tensors)


STALLED = """
import pathlib, sys, torch
from ops.test_attention_backward import Training, kernel_gradients, with_fault
passes = with_fault(pathlib.Path(sys.argv[1]), "adder.cuh", "? turn : 1", "? turn + 1 : 1")
case = Training(130, 520, heads=2, kv_heads=2, batch=1)
kernel_gradients(case, *case.tensors(128, "cuda"), passes=passes)
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.slow
def test_a_turn_that_never_comes_ends_the_launch_with_an_error(tmp_path):
    """In a process of its own, since the error ends its CUDA context."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", STALLED, tmp_path]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
    assert re.search("launch.fail|illegal.instruction", run.stderr, re.IGNORECASE), run.stderr


NEIGHBOUR = """
import torch
x = torch.randn(4096, 4096, device="cuda")
print(flush=True)
while True:
    (x @ x).sum().item()
"""


@pytest.mark.gpu
@pytest.mark.slow
def test_a_hundred_runs_give_the_same_bits_alone_and_beside_another_process():
    cases = [
        Training(2500, 2500, heads=8, kv_heads=4),
        Training(2500, 2500, True, (900, 0), heads=8, kv_heads=8, sinks=True),
        packed(*[(1300, 1300), (77, 77), (600, 900)] * 2, causal=True),
    ]
    runs = [(case.attend, *case.tensors(head_dim, "cuda")) for case in cases for head_dim in (64, 128, 256)]
    expected = [gradients(*run) for run in runs]

    def repeat():
        for run, first in zip(runs, expected, strict=True):
            assert all(all(map(torch.equal, gradients(*run), first)) for _ in range(100))

    repeat()
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdout=subprocess.PIPE) as neighbour:
        try:
            assert neighbour.stdout.readline()
            repeat()
            assert neighbour.poll() is None
        finally:
            neighbour.kill()


@pytest.mark.gpu
def test_two_streams_that_leave_each_other_few_sms_give_the_same_bits():
    case = Training(3000, 3000, heads=4, kv_heads=4)
    tensors = case.tensors(128, "cuda")
    expected, repeats = gradients(case.attend, *tensors), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream(), torch.cuda.Stream(priority=-1)] * 10:
        with torch.cuda.stream(stream):
            repeats.append(gradients(case.attend, *tensors))
    torch.cuda.synchronize()
    assert all(all(map(torch.equal, repeat, expected)) for repeat in repeats)


@pytest.mark.gpu
def test_memory_is_linear_in_the_length():
    def peak(length):
        case = Training(length, length, True, batch=1)
        tensors = case.tensors(128, "cuda")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        gradients(case.attend, *tensors)
        return torch.cuda.max_memory_allocated() - before

    assert peak(32_768) < 4.2 * peak(8192)
