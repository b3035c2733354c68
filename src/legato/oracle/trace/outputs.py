"""Writes a trace in the format that a file's suffix names."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from legato.errors import InputError
from legato.oracle.trace.page import render_page
from legato.oracle.trace.perfetto import render_events
from legato.oracle.trace.timeline import Trace


def check_output(path: Path) -> None:
    """Refuse now what `write_output` would refuse after the model has run. It leaves the path as it was."""
    _renderer(path)
    with _explaining(path):
        existed = os.path.lexists(path)
        path.open("ab").close()
        if not existed:
            path.unlink()


def write_output(trace: Trace, path: Path) -> None:
    content = _renderer(path)(trace)
    with _explaining(path):
        path.write_bytes(content)


def _renderer(path: Path) -> Callable[[Trace], bytes]:
    match path.suffix.lower():
        case ".html":
            return render_page
        case ".json":
            return render_events
        case ".png":
            try:
                from legato.oracle.trace.picture import render_picture
            except ImportError as error:
                raise InputError(
                    f"a .png needs matplotlib ({error}): pip install matplotlib, or Legato's plot extra"
                ) from error
            return render_picture
    raise InputError(f"cannot write {path}: the name must end in .html, .json or .png")


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
