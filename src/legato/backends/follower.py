"""The program of a follower that rank 0 has started: FOLDER RANK SIZE PARENT."""

import os
import shutil
import sys
import threading
import time
from functools import partial
from pathlib import Path
from typing import NoReturn

_WATCH_SECONDS = 0.5
_ORPHANING_SECONDS = 2  # a process closes its sockets a moment before its children lose their parent


def main() -> NoReturn:
    folder, (rank, size, parent) = Path(sys.argv[1]), map(int, sys.argv[2:])
    threading.Thread(target=_end_with_parent, args=[parent, folder], daemon=True).start()

    # These take seconds, in which rank 0 may die.
    from legato.backends.loader import SplitModel
    from legato.distributed.children import open_file_store
    from legato.distributed.process_group import ProcessGroup
    from legato.distributed.processes import serve_rpcs

    processes = ProcessGroup(rank, [0] * size, partial(open_file_store, folder))
    processes.watch(lambda _: _end_on_failure(parent, folder))
    processes.connect()
    serve_rpcs(processes, SplitModel)
    os._exit(0)  # rank 0 is waiting, and tearing down torch takes a second


def _end_with_parent(parent: int, folder: Path) -> NoReturn:
    """It needs no connection, so it covers the start, and a parent whose forks keep its sockets open."""
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    _end_on_failure(parent, folder)


def _end_on_failure(parent: int, folder: Path) -> NoReturn:
    """The driver ends a kernel with its process. Rank 0 removes the folder, unless it has died."""
    deadline = time.monotonic() + _ORPHANING_SECONDS
    while os.getppid() == parent and time.monotonic() < deadline:
        time.sleep(0.02)
    if os.getppid() != parent:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main()
