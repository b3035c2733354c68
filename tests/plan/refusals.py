"""Helpers for tests that break one stage of a program and read the checker's complaint."""

import pytest

from legato.errors import KernelError
from legato.plan.check.checker import check


def stage(op, layer):
    return lambda task: (task.op, task.layer) == (op, layer)


def assert_refused(program, message):
    with pytest.raises(KernelError, match=message):
        check(program)
