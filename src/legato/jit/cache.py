"""Build products, kept on disk from run to run.

An entry is `<hash of its key>/<hash of its contents><suffix>`. It appears by an atomic rename and is
checked against its name on each use, so a damaged one is rebuilt and concurrent writers need no lock.
"""

import atexit
import functools
import hashlib
import json
import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

_log = logging.getLogger("legato")


def cache_folder() -> Path:
    if folder := os.environ.get("LEGATO_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(folder)))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "legato"


def cached_file(key_parts: Iterable[str], suffix: str, build: Callable[[], bytes]) -> Path:
    """A file that holds `build()`. `key_parts` is all that it depends on: sources, flags, compiler."""
    key = _digest(json.dumps([suffix, *key_parts]).encode())
    root = cache_folder()
    if entry := _intact_entry(root / key, suffix):
        return entry
    contents = build()
    try:
        return _store(root / key, suffix, contents)
    except OSError as error:
        _log.warning(
            f"cannot write to the cache in {root} ({error.strerror}), so every run will compile again; "
            "set LEGATO_CACHE_DIR to a writable folder"
        )
        return _store(_scratch_folder() / key, suffix, contents)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _intact_entry(folder: Path, suffix: str) -> Path | None:
    with suppress(OSError):
        for path in folder.iterdir():
            with suppress(OSError):  # another writer's draft may be renamed meanwhile
                if path.name == _digest(path.read_bytes()) + suffix:
                    return path
    return None


def _store(folder: Path, suffix: str, contents: bytes) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"{uuid.uuid4().hex}.draft"
    try:
        draft.write_bytes(contents)
        return draft.replace(folder / (_digest(contents) + suffix))
    finally:
        draft.unlink(missing_ok=True)


@functools.cache
def _scratch_folder() -> Path:
    """Stands in for an unwritable cache until this process ends."""
    folder = Path(tempfile.mkdtemp(prefix="legato-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
