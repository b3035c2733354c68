"""Each card's kernels, compiled for its own architecture. `make matrix` has them all, and CI a sample."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
from four_bit_tiles import FOUR_BIT

from legato.backends.megakernel.build import DecodeBuild, fitted
from legato.checkpoint.checkpoint import OpenOptions, open_checkpoint
from legato.executor.build import PrefillBuild
from legato.jit.bindings import nvrtc_version
from legato.ops import attention_variant, gemm_variant, moe_variant
from legato.ops.attention_chunk import chunk_build
from legato.plan.cards import CARDS
from legato.plan.planner import plan_unchecked
from legato.plan.program import Machine
from legato.weights.codecs import BF16
from legato.weights.codecs.fp8 import FP8_BLOCKS
from legato.weights.codecs.lossless import LOSSLESS

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"
SM_REGISTERS = 65_536
# Hopper's builds may not spill. Some of other cards do, and so much for each thread all but fits L1.
MOST_STACK_BYTES = 128
INT4 = FOUR_BIT["int4_128"]


def model(name, fp8_kv=False):
    return open_checkpoint(SHAPES / name, "dummy", OpenOptions(fp8_kv=fp8_kv))


def decode(name, codec, width=1, speculative=False, fp8_kv=False):
    def build(card):
        machine = fitted(Machine.of(card.architecture, card.sms), (BF16, codec))
        program = plan_unchecked(model(name, fp8_kv).spec, machine, width=width, speculative=speculative)
        return DecodeBuild(program, (BF16, codec))

    return build


def fixed(build):
    return lambda card: build.on(card.architecture)


KERNELS = {
    "decode": decode("Qwen3-8B", LOSSLESS),
    "decode-int4": decode("Qwen3-8B", INT4),
    "decode-fp8": decode("Qwen3-8B", FP8_BLOCKS, fp8_kv=True),
    "decode-drafts": decode("Qwen3-8B", LOSSLESS, 8, speculative=True),
    "decode-batch": decode("Qwen3-8B", LOSSLESS, 16),
    "decode-experts": decode("Qwen3-30B-A3B", INT4),
    "decode-recurrent": decode("Qwen3.6-27B", INT4),
    "decode-wide-heads": decode("gemma-4-E4B", LOSSLESS),
    "prefill": lambda card: PrefillBuild(model("Qwen3.5-0.8B", True).graph).on(card.architecture),
    "gemm-few": fixed(gemm_variant.VARIANTS[0]),
    "gemm": fixed(replace(gemm_variant.VARIANTS[-1], codec=LOSSLESS)),
    "gemm-int4": fixed(replace(gemm_variant.VARIANTS[-1], codec=INT4)),
    "attention-64": fixed(chunk_build(64, 8, 4, False)),
    "attention-128": fixed(chunk_build(128, 8, 4, False)),
    "attention-256-fp8": fixed(chunk_build(256, 8, 4, True)),
    "attention-512": fixed(chunk_build(512, 2, 8, False)),
    "attention-op": fixed(attention_variant.best_variant(128, paged=False)),
    "experts": fixed(moe_variant.Variant((BF16, LOSSLESS))),
    "experts-op": fixed(moe_variant.Variant()),
}
ONE_OF_EACH = {card.architecture: name for name, card in reversed(CARDS.items())}.values()
ALL = [(card, kernel) for card in ONE_OF_EACH for kernel in KERNELS]
SAMPLE = [("a100", "gemm-few"), ("rtx5090", "gemm-few")]


@pytest.mark.parametrize(("name", "kernel"), ALL if "LEGATO_TEST_MATRIX" in os.environ else SAMPLE)
def test_it_compiles_within_the_cards_limits(name, kernel):
    card = CARDS[name]
    if nvrtc_version() < card.architecture.oldest_nvrtc:
        pytest.skip(f"this NVRTC lacks {card.architecture.target}")
    build = KERNELS[kernel](card)
    cubin, threads = build.compile(), build.constants()["THREADS"]
    print(f"{cubin.registers} registers, {cubin.stack_bytes} B of stack, {build.shared_bytes} B shared")
    assert f"for '{card.architecture.target}'" in cubin.log
    assert cubin.registers * threads <= SM_REGISTERS
    assert build.shared_bytes <= card.architecture.shared_bytes
    assert "warning" not in cubin.log
    assert "setmaxnreg ignored" not in cubin.log
    assert cubin.stack_bytes <= (0 if card.architecture.has_wgmma else MOST_STACK_BYTES)
