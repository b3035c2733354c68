"""A checkpoint's tensors under transformers' own names."""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from legato.checkpoint.checkpoint import Checkpoint

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class ReferenceWeights:
    """Reads a real model's files directly, so that a mistake in Legato's loader cannot hide itself."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self._read: Callable[[str], Tensor]
        if checkpoint.dummy:
            names = {checkpoint.stored_name(name): name for name in checkpoint.spec.tensor_shapes()}
            self._keys = set(names)
            # Each kind of device draws its own random numbers.
            self._read = lambda key: checkpoint.tensor(names[key], device)
        else:
            files = _files_by_key(checkpoint.folder)
            self._keys = set(files)
            self._read = lambda key: _mapped(files[key], key)

    def __getitem__(self, key: str) -> Tensor:
        """In its stored type. A real model's is a view of its file, which costs memory only where read."""
        if key not in self._keys:
            key = {HEAD: EMBEDDING, EMBEDDING: HEAD}.get(key, key)  # a tied pair is stored once
        return self._read(key)


def _files_by_key(folder: Path) -> dict[str, Path]:
    single = folder / "model.safetensors"
    if single.exists():
        with safe_open(single, framework="pt") as file:
            return dict.fromkeys(file.keys(), single)
    index = json.loads((folder / "model.safetensors.index.json").read_bytes())
    return {key: folder / shard for key, shard in index["weight_map"].items()}


def _mapped(path: Path, key: str) -> Tensor:
    with safe_open(path, framework="pt") as file:
        tensor: Tensor = file.get_tensor(key)
    return tensor
