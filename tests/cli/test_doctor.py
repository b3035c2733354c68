import json
import re
from importlib.metadata import version

from legato import __version__
from legato.jit.probe import GpuReport


def test_doctor_names_the_card_and_why_it_goes_unused(legato, monkeypatch):
    report = GpuReport("H100", (9, 0), 132, 85 * 10**9, "12.4", None, "the driver is too old")
    for module in ("legato.jit.probe", "legato.backends.choice"):
        monkeypatch.setattr(f"{module}.probe_gpu", lambda index=None: report)
    rows = dict(re.split(" {2,}", line) for line in legato("doctor").stdout.splitlines())
    assert rows["card"] == "H100 (compute capability 9.0, 132 SMs, 85 GB)"
    assert (rows["driver"], rows["NVRTC"]) == ("for CUDA 12.4", "not found")
    assert (rows["backend"], rows["why"]) == ("torch on cpu", "the driver is too old")


def test_doctor_reports_on_this_machine_in_json(legato):
    report = json.loads(legato("doctor", "--json").stdout)
    assert (report["backend"]["name"] == "cuda") == (report["gpu"]["kernel_refusal"] is None)
    assert report["versions"]["torch"] == version("torch")


def test_version(legato):
    assert legato("--version").stdout == f"legato {__version__}\n"
