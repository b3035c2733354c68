import sys
from dataclasses import dataclass

import pytest

from legato.errors import DeviceError, InputError, KernelError
from legato.jit import bindings
from legato.jit.build import Build

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed on Linux only")

ENTRY = "decode/fill.cu"
SOURCES = {
    ENTRY: '#include "ptx/value.cuh"\nextern "C" __global__ void fill(int* out) { *out = value(); }',
    "ptx/value.cuh": '#include "generated.cuh"\n__device__ consteval int value() { return VALUE; }',
}
SPILLING = """
extern "C" __global__ void light(int* out) { *out = 1; }

extern "C" __global__ void __launch_bounds__(1024, 2) heavy(volatile int* data) {
  int held[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) held[i] = data[i];
#pragma unroll
  for (int i = 0; i < 64; ++i) data[i] = held[63 - i];
}
"""


@dataclass(frozen=True)
class Fill(Build):
    entry = ENTRY
    value: int | None = 3

    def constants(self):
        return {"VALUE": self.value} if self.value else {}


def test_the_second_compile_comes_from_the_cache(kernels, capsys):
    first, second = (Fill(folder=kernels(SOURCES)).compile() for _ in range(2))
    assert first.image.startswith(b"\x7fELF")
    assert "sm_90a" in first.log
    assert (first.cached, second.cached) == (False, True)
    assert (second.image, second.log) == (first.image, first.log)
    assert second.compile_seconds == first.compile_seconds <= first.seconds
    assert (second.spill_bytes, second.stack_bytes) == (0, 0)
    assert capsys.readouterr() == ("", "")


def test_a_changed_header_compiles_again(kernels):
    first = Fill(folder=kernels(SOURCES)).compile()
    regenerated = Fill(4, folder=kernels(SOURCES)).compile()
    edited = Fill(folder=kernels({"ptx/value.cuh": "#define value() 5"})).compile()
    assert len({first.image, regenerated.image, edited.image}) == 3


def test_a_header_that_it_does_not_include_may_change(kernels):
    Fill(folder=kernels(SOURCES)).compile()
    assert Fill(folder=kernels({"ptx/other.cuh": "anything"})).compile().cached


def test_resources_are_those_of_the_worst_kernel(kernels):
    cubin = Fill(None, folder=kernels({ENTRY: SPILLING})).compile()
    assert cubin.registers == 32
    assert cubin.spill_bytes > 0
    assert cubin.stack_bytes > 0


def test_a_compile_error_names_its_line(kernels):
    with pytest.raises(KernelError, match=r"ptx/value\.cuh\(2\).*VALUE"):
        Fill(None, folder=kernels(SOURCES)).compile()


def test_a_missing_entry_is_named(kernels):
    with pytest.raises(InputError, match=r"has no decode/fill\.cu"):
        Fill(None, folder=kernels({})).compile()


def test_a_terminal_sees_progress(kernels, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    Fill(folder=kernels(SOURCES)).compile()
    assert "Compiling" in capsys.readouterr().err


def test_each_compiler_gets_its_own_flags_and_cache_entries(kernels, monkeypatch):
    nvrtc, flags = bindings.nvrtc(), []
    compile_program = nvrtc.nvrtcCompileProgram
    monkeypatch.setattr(nvrtc, "nvrtcCompileProgram", lambda *a: flags.append(a[2]) or compile_program(*a))
    for version in [(12, 6), (12, 8), (12, 9), (13, 0)]:
        monkeypatch.setattr("legato.jit.compiler.nvrtc_version", lambda version=version: version)
        assert not Fill(folder=kernels(SOURCES)).compile().cached
    assert [b"--no-cache" in each for each in flags] == [False, False, True, True]


@pytest.mark.parametrize(
    ("cuda", "package"), [("12.8", "nvidia-cuda-nvrtc-cu12"), ("13.0", "nvidia-cuda-nvrtc")]
)
def test_a_missing_nvrtc_says_what_to_install(kernels, monkeypatch, cuda, package):
    def fail_to_load():
        raise RuntimeError("Failure finding libnvrtc.so")

    monkeypatch.setattr(bindings.nvrtc(), "nvrtcVersion", fail_to_load)
    monkeypatch.setattr("torch.version.cuda", cuda)
    bindings.nvrtc.cache_clear()
    with pytest.raises(DeviceError, match=f"pip install {package}$"):
        Fill(folder=kernels(SOURCES)).compile()


def test_the_spinner_leaves_stdout_to_the_caller(kernels, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # rich then takes stderr for a terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("legato.jit.compiler._run_nvrtc", lambda *_: print("a token") or (b"image", "log"))
    Fill(folder=kernels(SOURCES)).compile()
    printed = capsys.readouterr()
    assert printed.out == "a token\n"
    assert "Compiling" in printed.err
