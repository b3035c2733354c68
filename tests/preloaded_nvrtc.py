"""A pytest plugin: the bindings settle on the NVRTC in LD_PRELOAD, before torch loads its own."""

from cuda.bindings import nvrtc

VERSION = "{1}.{2}".format(*nvrtc.nvrtcVersion())


def pytest_report_header():
    return f"NVRTC {VERSION}"
