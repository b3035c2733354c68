"""The self-check's trial: a tiny model's prompt and a few steps, by the kernels and by torch.

jit/self_check.py runs it, as `python -m legato.backends.trial DEVICE [KERNELS]`.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from legato.backends.choice import BackendChoice
from legato.backends.kernel_options import KernelOptions
from legato.backends.loader import open_rank
from legato.backends.protocol import Row
from legato.checkpoint.checkpoint import Checkpoint, open_checkpoint
from legato.distributed.group import Group
from legato.errors import DeviceError, KernelError
from legato.jit.self_check import VERDICT

# A dense layer and one of experts. Every token takes every expert, so that no near-tie can flip a route.
_CONFIG = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 2,
    "mlp_only_layers": [0],
    "hidden_size": 256,
    "intermediate_size": 1088,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "vocab_size": 256,
    "max_position_embeddings": 128,
}
_PAGES = [1, 0]
_PROMPT, _STEPS = range(70), range(100, 103)  # their tokens
_TOLERANCE = 0.05  # of a step's logits, relative to their norm


def find_fault(device: str, kernels: Path | None = None) -> str | None:
    """`device` is a GPU, or "emulator"."""
    with tempfile.TemporaryDirectory(prefix="legato-") as folder:
        Path(folder, "config.json").write_text(json.dumps(_CONFIG))
        checkpoint = open_checkpoint(folder, "dummy").with_quantization("lossless")
    is_emulated = device == "emulator"
    choice = BackendChoice(
        "emulator" if is_emulated else "cuda", "cpu" if is_emulated else device, "on trial"
    )
    expected = _logits(BackendChoice("torch", choice.device, "the reference"), checkpoint, None)
    try:
        found = _logits(choice, checkpoint, kernels)
    except KernelError as error:
        return str(error)
    except (DeviceError, torch.AcceleratorError) as error:  # a kernel has faulted, or cannot be launched
        if re.search("out.of.memory", str(error), re.IGNORECASE):
            raise
        return str(error).partition("\n")[0]
    worst = float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    if worst <= _TOLERANCE:  # which a NaN is not
        return None
    return f"their logits differ from torch's by {worst:.1%}, and {_TOLERANCE:.0%} is allowed"


def _logits(choice: BackendChoice, checkpoint: Checkpoint, kernels: Path | None) -> Tensor:
    backend = open_rank(choice, checkpoint, len(_PAGES), 128, KernelOptions(kernels=kernels), Group())
    backend.prefill(Row(0, _PAGES), list(_PROMPT))
    return backend.logits(Row(len(_PROMPT), _PAGES), list(_STEPS)).float().cpu()


if __name__ == "__main__":
    print(VERDICT + (find_fault(sys.argv[1], *map(Path, sys.argv[2:])) or ""), flush=True)
