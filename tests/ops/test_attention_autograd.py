"""`attention` under autograd: the fallback on a CPU, and the kernels on a GPU."""

import functools

import pytest
import torch
from ops.attention_cases import Case, paged
from ops.gradient_cases import SMALL, Training, assert_accurate_gradients, gradients, packed
from torch.utils.checkpoint import checkpoint

from legato import InputError
from legato.ops import attention, attention_library, attention_torch, paged_attention

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
PLAIN = Training(9, 12, True, sinks=True, through_lse=True)
PACKED = packed((5, 7), (0, 2), (4, 3), window=(2, 1))


@pytest.mark.parametrize("case", SMALL)
def test_the_fallback_is_accurate_a_few_rows_at_a_time_and_under_autocast(monkeypatch, case):
    monkeypatch.setattr(attention_torch, "_MOST_SCORES", 20_000)
    leaves, grads = case.tensors(64, "cpu")
    with torch.autocast("cpu"):
        found = gradients(case.attend, leaves, grads)
    assert_accurate_gradients(found, case, leaves, grads)
    exact = {name: x.float() for name, x in leaves.items()}
    torch.testing.assert_close([*case.attend(**exact)], [*case.define(**exact)])


@devices
@pytest.mark.parametrize("case", [PLAIN, PACKED])
def test_opcheck(device, case):
    leaves, _ = case.tensors(64, device)
    tensors = [leaves[name].requires_grad_() if name in leaves else None for name in ("q", "k", "v", "sinks")]
    starts = case.starts(device) if case.packed else (None, None)
    torch.library.opcheck(torch.ops.legato.attention.default, (*tensors, *starts, 0.1, 5, 0, True, True))


@devices
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_torch_compile_takes_both_passes_whole(device, backend):
    def model(q, k, v, starts):
        packed = attention(q[0] * 2, k[0], v[0], causal=True, cu_seqlens_q=starts, cu_seqlens_k=starts)
        return attention(packed[None], k, v, window_size=(9, 0)), None

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for length in (20, 70):
        tensors = Training(length, length, batch=1).tensors(64, device)
        starts = torch.tensor([0, 7, length], dtype=torch.int32, device=device)
        found, expected = (
            gradients(functools.partial(f, starts=starts), *tensors) for f in (compiled, model)
        )
        assert all(map(torch.equal, found, expected))


@devices
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_gives_the_same_bits(device, reentrant):
    leaves, grads = PLAIN.tensors(64, device)
    expected = gradients(PLAIN.attend, leaves, grads)
    inputs = [x.requires_grad_() for x in leaves.values()]
    torch.autograd.backward(checkpoint(PLAIN.attend, *inputs, use_reentrant=reentrant), grads)
    assert all(map(torch.equal, (x.grad for x in inputs), expected))


@pytest.mark.gpu
def test_one_graph_of_both_passes_follows_the_lengths_on_the_device():
    cases = [packed((a, a), (400 - a, 400 - a), causal=True) for a in (100, 333, 0)]
    leaves, grads = cases[0].tensors(128, "cuda")
    starts = cases[0].starts("cuda")[0].clone()

    def attend(q, k, v):
        return [attention(q[0], k[0], v[0], causal=True, cu_seqlens_q=starts, cu_seqlens_k=starts)[None]]

    gradients(attend, leaves, grads)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = gradients(attend, leaves, grads)
    for case in cases:
        starts.copy_(case.starts("cuda")[0])
        graph.replay()
        assert_accurate_gradients(found, case, leaves, grads)


@pytest.mark.gpu
@pytest.mark.slow
def test_torch_compile_with_cuda_graphs():
    case = Training(200, 200, True)
    compiled = torch.compile(case.attend, fullgraph=True, mode="reduce-overhead")
    leaves, (grads,) = case.tensors(64, "cuda")
    for gain in range(1, 5):
        expected = gradients(case.attend, leaves, [grads * gain])
        assert all(map(torch.equal, gradients(compiled, leaves, [grads * gain]), expected))


def test_only_training_works_out_the_log_sum_exp(monkeypatch):
    wanted, new_lse = [], attention_library._new_lse
    monkeypatch.setattr(
        attention_library, "_new_lse", lambda q, wants: wanted.append(wants) or new_lse(q, wants)
    )
    q, k, v = Case(3, 3).inputs(64, "cpu")
    attention(q, k, v)
    attention(q, k, v.requires_grad_())
    with torch.no_grad():
        attention(q, k, v)
    assert wanted == [False, True, False]


def test_a_forward_mode_derivative_is_refused_and_not_taken_for_zero():
    q, k, v = PLAIN.inputs(64, "cpu")
    with pytest.raises(InputError, match="no forward-mode derivative"):
        torch.func.jvp(lambda v: attention(q, k, v), (v,), (v,))


def test_vmap_hides_the_need_of_a_gradient_and_still_gives_it():
    case = Training(9, 12, True)
    tensors = case.tensors(64, "cpu")

    def mapped(q, k, v):
        return [*torch.vmap(functools.partial(attention, causal=True))(q[None], k[None], v[None])]

    assert all(map(torch.equal, gradients(mapped, *tensors), gradients(case.attend, *tensors)))


@devices
def test_a_loss_on_the_log_sum_exp_alone(device):
    leaves, (_, lse_grads) = PLAIN.tensors(64, device)
    found = gradients(lambda **x: PLAIN.attend(**x)[1:], leaves, [lse_grads])
    assert_accurate_gradients(found, PLAIN, leaves, [torch.zeros_like(leaves["q"]), lse_grads])


@devices
@pytest.mark.parametrize("case", [Training(0, 5), Training(5, 0, sinks=True), Training(5, 5, batch=0)])
def test_empty_inputs_have_gradients_of_zero(device, case):
    leaves, grads = case.tensors(64, device)
    assert all(
        map(torch.equal, gradients(case.attend, leaves, grads), map(torch.zeros_like, leaves.values()))
    )


def test_what_has_no_gradient_says_so():
    q, k, v = Case(3, 3).inputs(64, "cpu")
    queries, *pages = paged(list(zip(q, k, v, strict=True)))
    with pytest.raises(InputError, match="paged_attention has no gradient"):
        paged_attention(queries.requires_grad_(), *pages).sum().backward()
    (first,) = torch.autograd.grad(attention(q.requires_grad_(), k, v).sum(), q, create_graph=True)
    with pytest.raises(InputError, match="no second derivative"):
        first.sum().backward()
    with pytest.raises(InputError, match="softmax_scale gets no gradient"):
        attention(q, k, v, softmax_scale=torch.tensor(0.1, requires_grad=True))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"cu_seqlens_k": None}, "need both cu_seqlens_q and cu_seqlens_k"),
        (lambda x: {"q": x["q"][None]}, r"q must be \[queries, heads, head_dim\]"),
        (lambda x: {"cu_seqlens_q": x["cu_seqlens_q"].long()}, "cu_seqlens_q must be torch.int32"),
        (lambda x: {"cu_seqlens_k": x["cu_seqlens_k"][1:]}, r"cu_seqlens_k must be torch.int32 \[4\]"),
        (
            lambda x: {"cu_seqlens_k": x["cu_seqlens_k"] * 2},
            "cu_seqlens_k must rise from 0 to at most the 15",
        ),
        (lambda x: {"sinks": torch.zeros(2)}, "sinks must be a float for each of the 6 heads"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {name: x[0] for name, x in PACKED.tensors(64, "cpu")[0].items()}
    arguments["cu_seqlens_q"], arguments["cu_seqlens_k"] = PACKED.starts("cpu")
    with pytest.raises(InputError, match=message):
        attention(**arguments | change(arguments))
