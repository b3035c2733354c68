"""The one way to describe a kernel: its source, and the constants that it is compiled with."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import ClassVar, Self

from legato.errors import InputError
from legato.jit.compiler import Cubin, compile_sources
from legato.jit.sources import included_by, read_sources
from legato.plan import abi
from legato.plan.cards import HOPPER, Architecture
from legato.plan.stage import Constants
from legato.weights.codec import Codec

_TILE_CONSTANTS = ("BLOCK_ROWS", "FRAGMENT_COLUMNS", "TILE_COLUMNS", "HEADER_BYTES")


@dataclass(frozen=True)
class Build:
    """A subclass has a field for each compile-time option of its kernel.

    The source sees `constants` and `declarations` in "generated.cuh", and two lists of includes: the
    headers of its ops in "generated/ops.cuh", and those of its codecs in "generated/codecs.cuh".
    "generated/architecture.cuh" says which instructions it may use.
    """

    entry: ClassVar[str]  # its path in the kernels folder
    folder: Path | None = field(default=None, kw_only=True)  # a changed copy of that folder
    architecture: Architecture = field(default=HOPPER, kw_only=True)

    def on(self, architecture: Architecture) -> Self:
        """The same kernel for those cards. A subclass changes whatever options do not suit them."""
        return self if architecture == self.architecture else replace(self, architecture=architecture)

    @property
    def shared_bytes(self) -> int:
        """Of dynamic shared memory."""
        return 0

    def constants(self) -> Constants:
        return {}

    def declarations(self) -> list[str]:
        return []

    def op_headers(self) -> Sequence[str]:
        return ()

    def held_codecs(self) -> Sequence[Codec]:
        """The kernel knows a matrix's codec by its index in these."""
        return ()

    def header(self) -> str:
        constants: Constants = {}
        for codec in self.held_codecs():
            constants |= {**abi_constants(*_TILE_CONSTANTS), **codec.constants}
        defined = (_constant(name, value) for name, value in (constants | self.constants()).items())
        lines = dict.fromkeys("\n".join(defined).splitlines())  # two constants may have one enum
        return _file([*lines, *self.declarations()])

    def sources(self) -> dict[str, str]:
        """The entry and all that it includes, by path. Nothing else can change the machine code."""
        codecs = self.held_codecs()
        structs = f"#define CODECS {', '.join(codec.struct for codec in codecs)}"
        macros = self.architecture.macros().items()
        sources = read_sources(self.folder) | {
            "generated.cuh": self.header(),
            "generated/architecture.cuh": _file([f"#define {name} {value}" for name, value in macros]),
            "generated/ops.cuh": _file(_includes(self.op_headers())),
            "generated/codecs.cuh": _file([*_includes([codec.include for codec in codecs]), structs]),
        }
        if self.entry not in sources:
            raise InputError(f"{self.folder or 'the packaged kernels folder'} has no {self.entry}")
        return included_by(self.entry, sources)

    def compile(self) -> Cubin:
        return compile_sources(self.entry, self.sources(), self.architecture.target)


def precompile(builds: Iterable[Build]) -> None:
    """Fill the cache, on several cores. A compile that fails here fails again, aloud, where it is needed."""
    with ThreadPoolExecutor(thread_name_prefix="legato-compile") as pool:
        for build in builds:
            pool.submit(build.compile)


def abi_constants(*names: str) -> Constants:
    return {name: getattr(abi, name) for name in names}


def enum_declaration(kind: type[Enum]) -> str:
    names = (f"{each.name} = {each.value}" if isinstance(each, int) else each.name for each in kind)
    return f"enum class {kind.__name__} : int {{ {', '.join(names)} }};"


def struct_declaration(name: str, constants: Constants) -> str:
    members = "".join(f"  static {_constant(*constant)}\n" for constant in constants.items())
    return f"struct {name} {{\n{members}}};"


def _constant(name: str, value: bool | int | float | Enum) -> str:
    if isinstance(value, Enum):
        return (
            f"{enum_declaration(type(value))}\nconstexpr auto {name} = {type(value).__name__}::{value.name};"
        )
    literal = f"{value:.9e}f" if isinstance(value, float) else str(value).lower()
    return f"constexpr {type(value).__name__} {name} = {literal};"


def _includes(paths: Sequence[str]) -> list[str]:
    return [f'#include "{path}"' for path in sorted(set(paths))]


def _file(lines: Sequence[str]) -> str:
    return "\n".join(["#pragma once", *lines, ""])
