"""What stands in for the instructions that a card lacks. With LEGATO_AS_CARD, all of tests/ops runs on it."""

import ctypes
import os
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from ops import test_attention_chunk, test_gemm
from ops.attention_cases import Case as AttentionCase
from ops.attention_cases import assert_accurate as assert_attention_accurate
from ops.gemm_cases import Case as GemmCase
from ops.host_hopper import FLAGS, stand_in_for
from ops.moe_cases import CASES, assert_accurate

from legato.jit.sources import PACKAGED_KERNELS
from legato.model.spec import Activation
from legato.ops import moe_variant
from legato.ops.attention_kernel import Window, attend_plain
from legato.ops.gemm_variant import VARIANTS
from legato.ops.moe_kernel import mix_rows
from legato.plan.cards import CARDS, SM_86


@pytest.fixture(autouse=True)
def _as_rtx3090(monkeypatch):
    stand_in_for(CARDS["rtx3090"], monkeypatch)


def test_the_gemm():
    for case in GemmCase(130, 272, 160, bias=True), GemmCase(9, 144, 96, activation=Activation.SILU):
        test_gemm.check_variants(case, VARIANTS[-1:], "cpu")


@pytest.mark.parametrize(("head_dim", "group"), [(128, 3), (512, 2)])
def test_attention_has_the_same_right_bits_in_any_chunk(monkeypatch, head_dim, group):
    shape = test_attention_chunk.Shape(head_dim, group, window=1.2)
    test_attention_chunk.test_a_position_has_the_same_right_bits_in_any_chunk(shape, "cpu", monkeypatch)


def test_the_attention_op():
    q, k, v = AttentionCase(70, 150, batch=2).inputs(64, "cpu")
    lse = torch.empty(len(q), q.shape[2], q.shape[1])
    assert_attention_accurate(attend_plain(q, k, v, 64**-0.5, Window(-1, 0), lse), lse, q, k, v, causal=True)


def test_the_experts_op():
    arguments = replace(CASES[2], tokens=90, experts=2).arguments("cpu")
    assert_accurate(mix_rows(*arguments, moe_variant.Variant()), *arguments)


E4M3_BY_HAND = """
constexpr int THREADS = 32, SHARED_BYTES = 0;
#include "%s"
#include "common/e4m3.cuh"
void call_kernel(void**) {}
extern "C" void convert(const float* values, u16* codes, u32* pairs, int count) {
  for (int i = 0; i < count; ++i) {
    codes[i] = pack_e4m3(values[2 * i], values[2 * i + 1]);
  }
  for (u32 i = 0; i < 64; ++i) {
    widen_e4m3(0x03020100 + i * 0x04040404, pairs[2 * i], pairs[2 * i + 1]);
  }
}
"""


def test_e4m3_by_hand_agrees_with_torch_on_every_code_and_beside_every_tie(tmp_path):
    files = {
        "unit.cpp": E4M3_BY_HAND % (Path(__file__).parents[1] / "ops" / "host_hopper.h"),
        "generated/architecture.cuh": "".join(f"#define {k} {v}\n" for k, v in SM_86.macros().items()),
        "ptx/half.cuh": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    compiler = shlex.split(os.environ.get("CXX", "g++"))
    command = [*compiler, *FLAGS, f"-I{PACKAGED_KERNELS}", "unit.cpp", "-o", "unit.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    every_bf16 = torch.arange(1 << 16, dtype=torch.int32) << 16
    values = torch.cat([every_bf16, every_bf16 + 1, every_bf16 - 1]).view(torch.float32)
    codes, widened = torch.empty_like(values, dtype=torch.float8_e4m3fn), torch.empty(256).half()
    addresses = (ctypes.c_void_p(each.data_ptr()) for each in (values, codes, widened))
    ctypes.CDLL(str(tmp_path / "unit.so")).convert(*addresses, len(values) // 2)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(codes.float(), values.clamp(-448, 448).to(codes.dtype).float(), **exactly)
    torch.testing.assert_close(widened, torch.arange(256).byte().view(codes.dtype).half(), **exactly)
