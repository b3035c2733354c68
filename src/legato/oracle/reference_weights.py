"""A checkpoint's tensors under the keys of transformers' state dict."""

import json
from itertools import count, takewhile
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from legato.checkpoint.checkpoint import Checkpoint

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

# Older names of the experts' parts. These repeat checkpoint/families.py on purpose, as a second opinion.
_SYNONYMS = {
    "block_sparse_moe.": "mlp.",
    "router.layer.": "router.",
    "input_linear.weight": "experts.gate_up_proj",
    "output_linear.weight": "experts.down_proj",
    ".w1.": ".gate_proj.",
    ".w3.": ".up_proj.",
    ".w2.": ".down_proj.",
}
_FUSED_FROM = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class ReferenceWeights:
    """Reads a real model's files directly, so that a mistake in Legato's loader cannot hide itself."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self._checkpoint = checkpoint
        self._device = device
        files = {} if checkpoint.dummy else _files_by_key(checkpoint.folder)
        self._stored = {_plain(key): (path, key) for key, path in files.items()}

    def __getitem__(self, key: str) -> Tensor:
        """In its stored type. If a file holds it whole, it is a view that costs memory only where read."""
        keys = self._checkpoint.state_keys if self._checkpoint.dummy else self._stored
        if key not in keys:
            key = {HEAD: EMBEDDING, EMBEDDING: HEAD}.get(key, key)  # a tied pair is stored once
        if self._checkpoint.dummy:
            return self._checkpoint.state_tensor(key, self._device)  # each kind of device draws its own
        key = _plain(key)
        return self._mapped(key) if key in self._stored else self._fused(key)

    def _fused(self, key: str) -> Tensor:
        """[expert, rows, columns], from files that hold each expert apart."""
        block, _, kind = key.rpartition(".")
        parts = ([f"{block}.{expert}.{part}.weight" for part in _FUSED_FROM[kind]] for expert in count())
        experts = list(takewhile(lambda keys: keys[0] in self._stored, parts))
        rows = torch.cat([self._mapped(key).to(self._device) for keys in experts for key in keys])
        return rows.view(len(experts), -1, rows.shape[1])

    def _mapped(self, key: str) -> Tensor:
        path, stored_key = self._stored[key]
        with safe_open(path, framework="pt") as file:
            tensor: Tensor = file.get_tensor(stored_key)
        return tensor


def _plain(key: str) -> str:
    for old, new in _SYNONYMS.items():
        key = key.replace(old, new)
    return key


def _files_by_key(folder: Path) -> dict[str, Path]:
    single = folder / "model.safetensors"
    if single.exists():
        with safe_open(single, framework="pt") as file:
            return dict.fromkeys(file.keys(), single)
    index = json.loads((folder / "model.safetensors.index.json").read_bytes())
    return {key: folder / shard for key, shard in index["weight_map"].items()}
