"""What started this process. It imports no torch."""

import os

_TORCHRUN_MARK = "TORCHELASTIC_RUN_ID"


def under_torchrun() -> bool:
    return _TORCHRUN_MARK in os.environ


def outside_torchrun() -> dict[str, str]:
    """The environment for a child that is to start its own ranks."""
    return {name: value for name, value in os.environ.items() if name != _TORCHRUN_MARK}
