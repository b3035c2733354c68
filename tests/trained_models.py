"""Trained models come from the Hub, or from a folder that the environment names."""

import os
from pathlib import Path

import pytest

from legato.checkpoint.checkpoint import open_checkpoint
from legato.errors import CheckpointError


def trained_model(hub_id, variable):
    """Its folder. The test skips if no Hub answers, except in CI, which must have one."""
    if folder := os.environ.get(variable):
        return Path(folder)
    try:
        return open_checkpoint(hub_id).folder
    except CheckpointError as error:
        # By name, as the Hub's client changes its HTTP library between versions.
        kinds = {kind.__name__ for kind in type(error.__cause__).__mro__}
        if os.environ.get("CI") or not kinds & {"OfflineModeIsEnabled", "TransportError"}:
            raise
        pytest.skip(f"needs {hub_id}, and the Hub is out of reach: set {variable} to a folder that has it")
