"""Compiles the decode kernel for the host, against the twins of kernels/ptx."""

import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from legato.errors import DeviceError, KernelError
from legato.jit.build import Build
from legato.jit.cache import cached_file

_FOLDER = Path(__file__).parent
_COMPILERS = ("c++", "g++", "clang++")
_COMMON_FLAGS = (
    "-std=c++20",
    "-I.",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-ffp-contract=off",  # the same bits on every host
)
_RUNTIME_FLAGS = (*_COMMON_FLAGS, "-O3")
_KERNEL_FLAGS = (
    *_COMMON_FLAGS,
    "-O1",
    "-gdwarf-4",  # addr2line can name the wrong file in version 5
    "-g1",
    "-fno-exceptions",
    "-fno-finite-loops",
    "-Wno-narrowing",
    "-Werror=return-type",
    # Only the instrumentation is used: runtime/hooks.cpp stands in for the sanitizers' libraries.
    "-fsanitize=thread,bounds,integer-divide-by-zero",
    "-fsanitize-coverage=trace-pc",
)
# These passes of g++ take a fifth of a build, and gain little where every access is a call.
_GCC_FLAGS = (
    "-fno-tree-pta",
    "-fno-tree-dominator-opts",
    "-fno-tree-loop-optimize",
    "-fno-tree-bit-ccp",
    "-fno-tree-dse",
    "-fno-dse",
    "-fno-move-loop-invariants",
    "-fno-forward-propagate",
    "-fno-cprop-registers",
    "-fno-if-conversion",
    "-fno-if-conversion2",
)
_CLANG_FLAGS = (
    "-fsanitize-coverage=no-prune",  # or an empty loop has no hook, and never ends
    "-fno-sanitize=bounds",  # it also refuses a pointer that leaves its array only midway through a sum
)
_SHARED_STRUCT = re.compile(r"^struct Shared \{$(.*?)^\};", re.MULTILINE | re.DOTALL)
_MEMBER = re.compile(r"^  (?!static|using)\w[^=/{;]*?(\w+)(?:\[[^\]]*\])*;", re.MULTILINE)


def build_library(kernel: Build) -> Path:
    """A shared library that holds the runtime and the kernel."""
    compiler = find_compiler()
    own = _own_sources()
    sources = {path: text for path, text in kernel.sources().items() if not path.startswith("ptx/")}
    sources |= own | {"shared_fields.h": _shared_fields(sources)}
    flags = (*_KERNEL_FLAGS, *(_CLANG_FLAGS if is_clang(compiler) else _GCC_FLAGS))

    def build() -> bytes:
        runtime = _runtime_object(compiler, own)
        compile_kernel = [*flags, "-c", "entry.cpp", "-o", "kernel.o"]
        link = ["-shared", "kernel.o", str(runtime), "-ldl", "-o", "output"]
        return _run(compiler, sources, [compile_kernel, link], KernelError, "the kernel")

    return cached_file(_key(compiler, (*_RUNTIME_FLAGS, *flags), sources), ".so", build)


def find_compiler() -> tuple[str, ...]:
    """The command in $CXX, or else the first usual name on the PATH."""
    try:
        chosen = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise DeviceError(f"CXX is not a command: {error}") from error
    if chosen:
        if not shutil.which(chosen[0]):
            raise DeviceError(
                f"the emulator needs a C++ compiler, but CXX names {chosen[0]}, which is missing"
            )
        return tuple(chosen)
    for name in _COMPILERS:
        if path := shutil.which(name):
            return (path,)
    raise DeviceError("the emulator needs a C++ compiler: install g++ or clang++, or name one in CXX")


def is_clang(compiler: tuple[str, ...]) -> bool:
    return "clang" in _version(compiler)


def _own_sources() -> dict[str, str]:
    paths = (path for path in sorted(_FOLDER.rglob("[!.]*")) if path.suffix in (".h", ".cuh", ".cpp"))
    return {path.relative_to(_FOLDER).as_posix(): path.read_text(encoding="utf-8") for path in paths}


def _shared_fields(sources: Mapping[str, str]) -> str:
    """Lists the members of `Shared`, so that a report can say `shared.full[3]` in place of an offset."""
    struct = _SHARED_STRUCT.search(sources.get("decode/runtime/shared.cuh", ""))
    return "".join(f"FIELD({name})\n" for name in _MEMBER.findall(struct[1] if struct else ""))


def _runtime_object(compiler: tuple[str, ...], own: Mapping[str, str]) -> Path:
    def build() -> bytes:
        # One translation unit parses the standard headers once, and inlines the hot paths across files.
        unit = "".join(f'#include "{path}"\n' for path in own if re.fullmatch(r"runtime/.*\.cpp", path))
        command = [*_RUNTIME_FLAGS, "-c", "runtime.cpp", "-o", "output"]
        return _run(compiler, {**own, "runtime.cpp": unit}, [command], DeviceError, "the emulator's runtime")

    return cached_file(_key(compiler, _RUNTIME_FLAGS, own), ".o", build)


def _key(compiler: tuple[str, ...], flags: Sequence[str], sources: Mapping[str, str]) -> list[str]:
    files = (part for source in sources.items() for part in source)
    return [*compiler, _version(compiler), platform.platform(), *flags, *files]


@functools.cache
def _version(compiler: tuple[str, ...]) -> str:
    return subprocess.run([*compiler, "--version"], capture_output=True, text=True).stdout


def _run(
    compiler: Sequence[str],
    sources: Mapping[str, str],
    commands: Sequence[Sequence[str]],
    error: type[Exception],
    subject: str,
) -> bytes:
    """Run the compiler on `sources` once for each of `commands`, and return the file named `output`."""
    with tempfile.TemporaryDirectory(prefix="legato-") as name:
        folder = Path(name)
        for path, text in sources.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text, encoding="utf-8")
        for command in commands:
            result = subprocess.run([*compiler, *command], cwd=folder, capture_output=True, text=True)
            if result.returncode:
                raise error(f"{compiler[0]} cannot compile {subject} for the CPU:\n{result.stderr.strip()}")
        return (folder / "output").read_bytes()
