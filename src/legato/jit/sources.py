"""The CUDA sources, as text."""

from pathlib import Path

from legato.errors import InputError

PACKAGED_KERNELS = Path(__file__).parents[1] / "kernels"
GENERATED = "generated.cuh"  # the header that Python supplies for each build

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


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read the kernel source {path}: {error}") from error
