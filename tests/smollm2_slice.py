"""Saves a few layers and part of the vocabulary of SmolLM2: trained weights for a machine with no network.

python tests/smollm2_slice.py FOLDER
LEGATO_TEST_SMOLLM2=FOLDER pytest tests/gpu
"""

import argparse
import json
from pathlib import Path

from safetensors.torch import load_file, save_file

from legato.checkpoint.checkpoint import open_checkpoint

LAYERS = 4
VOCAB = 8195  # odd, and with LAYERS just under 40 MB


def save_slice(source: Path, folder: Path) -> None:
    """The slice has no tokenizer, which would make ids beyond its vocabulary."""
    tensors = {
        key: tensor
        for key, tensor in load_file(source / "model.safetensors").items()
        if not key.startswith("model.layers.") or int(key.split(".")[2]) < LAYERS
    }
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"][:VOCAB].clone()
    config = json.loads((source / "config.json").read_text())
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config |= {"num_hidden_layers": LAYERS, "vocab_size": VOCAB}
    (folder / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Save a slice of SmolLM2-135M-Instruct.")
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    save_slice(open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct").folder, folder)
