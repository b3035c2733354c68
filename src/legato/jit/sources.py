"""The CUDA sources, as text."""

import re
from pathlib import Path

from legato.errors import InputError

PACKAGED_KERNELS = Path(__file__).parents[1] / "kernels"

_INCLUDE = re.compile(r'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)
_SUFFIXES = (".cu", ".cuh")
_LANDMARKS = ("decode", "ptx")  # the folders that every copy of the kernels has


def read_sources(kernels: Path | None = None) -> dict[str, str]:
    """Every source in the packaged `kernels` folder, or in a changed copy, by the path that includes it."""
    root = PACKAGED_KERNELS if kernels is None else Path(kernels)
    for folder in _LANDMARKS:
        if not (root / folder).is_dir():
            raise InputError(f"{root} has no {folder}/ folder, so it is not a copy of {PACKAGED_KERNELS}")
    # Editors leave hidden lock and backup files beside the ones being changed.
    paths = (path for path in root.rglob("[!.]*") if path.suffix in _SUFFIXES)
    return {path.relative_to(root).as_posix(): _read(path) for path in sorted(paths)}


def included_by(entry: str, sources: dict[str, str]) -> dict[str, str]:
    """`entry`, and all that it reaches. What is missing is left for the compiler to report."""
    paths = [entry]
    for path in paths:
        paths += (new for new in _INCLUDE.findall(sources[path]) if new in sources and new not in paths)
    return {path: sources[path] for path in sorted(paths)}


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read the kernel source {path}: {error}") from error
