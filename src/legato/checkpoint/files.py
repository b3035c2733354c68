"""Reads a checkpoint's small files, and tells a broken file's cause."""

import json
from pathlib import Path
from typing import Any

from legato.errors import CheckpointError

_LFS_POINTER_START = b"version https://git-lfs"


def require_content(path: Path) -> None:
    """Refuse a file that is absent, unreadable, empty or only a stand-in for the real one."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER_START))
    except FileNotFoundError as error:
        raise CheckpointError(f"{path} is missing; the download may be unfinished") from error
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    if not start:
        raise CheckpointError(f"{path} is empty; the download may be unfinished")
    if start == _LFS_POINTER_START:
        raise CheckpointError(f"{path} is a Git LFS pointer; run `git lfs pull` in its folder")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    require_content(path)
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object, not a {type(value).__name__}")
    return value
