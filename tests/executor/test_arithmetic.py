"""A row of prefill has the same bits wherever it lies, at sizes where threads and vectors cut it."""

import os
import subprocess
import sys

import pytest
import torch

from legato.executor import gemm
from legato.executor.arithmetic import gated
from legato.executor.gemm import linear_in_float32
from legato.model.spec import Activation


def random_rows(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0])).bfloat16()


@pytest.mark.usefixtures("torch_threads")
@pytest.mark.parametrize("activation", Activation)
def test_equal_rows_are_activated_alike(activation):
    row = random_rows(1, 2 * 333).float() * 3
    outputs = gated(row.repeat(301, 1), activation)
    assert torch.equal(outputs, gated(row.repeat(2, 1), activation)[:1].expand_as(outputs))


def test_equal_rows_are_multiplied_alike_by_a_blas_that_treats_edges_differently():
    """As MKL does with AVX2 and two threads. It reads its settings once, hence the process."""
    program = """
import torch
from legato.executor.gemm import linear_in_float32
torch.set_num_threads(2)
matrix, row = torch.randn(233, 4512).bfloat16().split(232)
outputs = linear_in_float32(row.repeat(70, 1), matrix)
assert (outputs == linear_in_float32(row.repeat(2, 1), matrix)[0]).all()
"""
    settings = {"MKL_ENABLE_INSTRUCTIONS": "AVX2", "MKL_DYNAMIC": "false"}
    subprocess.run([sys.executable, "-c", program], env=os.environ | settings, check=True)


def test_a_decode_steps_logits_tell_apart_what_only_float32_can():
    matrix = torch.zeros(3001, 192, dtype=torch.bfloat16)
    matrix[:, :2], matrix[-1, 2] = torch.tensor([24, 2**-5]), 2**-18
    logits = linear_in_float32(torch.ones(1, 192, dtype=torch.bfloat16), matrix)[0]
    assert (logits[:-1] == 24 + 2**-5).all()
    assert logits[-1].item() == 24 + 2**-5 + 2**-18


@pytest.mark.usefixtures("torch_threads")
@pytest.mark.parametrize("row_first", [False, True])
@pytest.mark.parametrize("biased", [False, True])
def test_a_decode_steps_product_is_rounded_once_wherever_its_row_lies(monkeypatch, row_first, biased):
    monkeypatch.setattr(gemm, "_row_goes_first", lambda: row_first)
    matrix, (row,), bias = random_rows(333, 576), random_rows(1, 576), random_rows(2, 333)[0] * 20
    shifted = [torch.cat((row[:offset], row))[offset:] for offset in (0, 1, 8, 24)]
    first, *others = (gemm.gemv(matrix, each, bias if biased else None) for each in shifted)
    exact = matrix.double() @ row.double() + bias * biased
    torch.testing.assert_close(first.double(), exact, rtol=2**-8, atol=1e-4)
    assert all(torch.equal(other, first) for other in others)
