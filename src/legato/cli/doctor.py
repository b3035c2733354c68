"""legato doctor."""

import json
import platform
from dataclasses import asdict
from importlib.metadata import version

from legato import __version__
from legato.cli import options


def doctor(as_json: options.Json = False) -> None:
    """Show the GPU, and which backend will run and why."""
    from legato.backends.choice import choose_backend
    from legato.jit.probe import probe_gpu

    gpu, choice = probe_gpu(), choose_backend("auto")
    versions = {"legato": __version__, "python": platform.python_version()}
    versions |= {name: version(name) for name in ("torch", "transformers")}
    if as_json:
        print(json.dumps({"versions": versions, "gpu": asdict(gpu), "backend": choice.to_dict()}))
        return
    card = gpu.card
    if card and gpu.capability and gpu.memory_bytes:
        major, minor = gpu.capability
        card += f" (compute capability {major}.{minor}, {gpu.sms} SMs, {gpu.memory_bytes / 1e9:.0f} GB)"
    rows = {
        **versions,
        "card": card,
        "driver": gpu.driver and f"for CUDA {gpu.driver}",
        "NVRTC": gpu.nvrtc,
        "backend": f"{choice.name} on {choice.device}",
        "why": choice.reason,
    }
    for label, value in rows.items():
        print(f"{label:<14}{value or 'not found'}")
