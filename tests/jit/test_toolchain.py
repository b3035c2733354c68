"""Legato works with CUDA 12 and 13. `make nvrtc` runs this file with each one's bindings and compiler."""

import os
import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from legato.backends.megakernel.build import DecodeBuild
from legato.bench.ceiling import ReadBuild
from legato.checkpoint.checkpoint import open_checkpoint
from legato.executor.build import PrefillBuild
from legato.jit.bindings import nvrtc_version
from legato.model.build import build_graph
from legato.ops import attention_variant, gemm_variant, moe_variant
from legato.ops.attention_backward_variant import best_passes
from legato.ops.attention_chunk import chunk_build
from legato.plan.planner import plan_unchecked
from legato.plan.program import Machine
from legato.weights.codecs import BF16
from legato.weights.codecs.lossless import LOSSLESS

ROOT = Path(__file__).parents[2]
NVRTC = os.environ.get("LEGATO_TEST_NVRTC")


def shape():
    return open_checkpoint(ROOT / "benchmarks" / "shapes" / "Llama-3.2-1B", "dummy").spec


def decode():
    program = plan_unchecked(shape(), Machine(132))
    return DecodeBuild(program, (BF16, LOSSLESS)).compile()


KINDS = {
    "decode": decode,
    "prefill": lambda: PrefillBuild(build_graph(shape()), (BF16, LOSSLESS)).compile(),
    "attention": lambda: attention_variant.best_variant(128, True).compile(),
    "backward": lambda: best_passes(128)[0].compile(),
    "wide heads": lambda: chunk_build(512, 2, 3, False).compile(),
    "moe": lambda: moe_variant.Variant().compile(),
    "gemm": lambda: gemm_variant.VARIANTS[-1].compile(),
    "read": lambda: ReadBuild().compile(),
}


@pytest.mark.skipif(not NVRTC, reason="for `make nvrtc`; other tests have the installed compiler's builds")
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_kernel_compiles_cleanly(kind):
    assert "{}.{}".format(*nvrtc_version()) == NVRTC
    cubin = KINDS[kind]()
    assert (cubin.spill_bytes, cubin.stack_bytes, cubin.serialises_wgmma) == (0, 0, False), cubin.log


@pytest.mark.parametrize("version", ["12.9.4", "13.0.3"])  # the oldest that torch's two builds accept
def test_the_bindings_of_either_build_of_torch_will_do(version):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (cuda,) = (each for each in map(Requirement, listed) if re.match("cuda|nvidia", each.name))
    assert version in cuda.specifier


def test_the_bindings_have_every_name_that_we_use():
    modules = [pytest.importorskip(f"cuda.bindings.{name}") for name in ("driver", "nvrtc")]
    source = "".join(file.read_text() for file in (ROOT / "src").rglob("*.py"))
    names = set(re.findall(r"\.((?:cu[A-Z]|cuuint|CU[a-z]|nvrtc[A-Z])\w+)(?:\.((?:CU|NVRTC)_\w+))?", source))
    assert {("cuLaunchKernelEx", ""), ("nvrtcResult", "NVRTC_SUCCESS")} < names
    for name, member in names:
        (found,) = (getattr(module, name) for module in modules if hasattr(module, name))
        assert not member or hasattr(found, member)
