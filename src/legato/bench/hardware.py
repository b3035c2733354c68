"""What a benchmark ran on."""

import platform
import re
from contextlib import suppress
from pathlib import Path

import torch
import transformers

import legato
from legato.jit.probe import probe_gpu


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.machine()
    with suppress(OSError):
        if model := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            name = model[1]
    return f"{name}, threads: {torch.get_num_threads()}"


def versions(device: torch.device) -> dict[str, str]:
    found = {package.__name__: str(package.__version__) for package in (legato, torch, transformers)}
    if device.type == "cuda":
        gpu = probe_gpu(device.index)
        found |= {name: text for name, text in (("driver CUDA", gpu.driver), ("NVRTC", gpu.nvrtc)) if text}
    return found
