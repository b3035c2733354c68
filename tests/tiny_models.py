"""Tiny models of every family, with shapes chosen to be awkward."""

import copy
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from legato.checkpoint.checkpoint import open_checkpoint


def _config(model_type, *, hidden, mlp, heads, kv_heads, vocab, layers=2, tied=False, **rest):
    return {
        "model_type": model_type,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10_000.0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | rest


# fmt: off
TINY = {
    # The plainest: GQA 3, a tied head, an odd vocabulary.
    "llama": _config("llama", hidden=192, mlp=520, heads=3, kv_heads=1, vocab=1003, tied=True),
    # No GQA, every bias, and widths that are multiples of nothing useful.
    "llama-biases": _config(
        "llama", hidden=202, mlp=333, heads=2, kv_heads=2, head_dim=64, vocab=515, layers=3,
        attention_bias=True, mlp_bias=True, rope_scaling={"rope_type": "linear", "factor": 4.0},
    ),
    # GQA 8, and an MLP that is wider than 2,048.
    "llama3": _config(
        "llama", hidden=136, mlp=2101, heads=8, kv_heads=1, head_dim=64, vocab=777, tied=True,
        max_position_embeddings=8192, rope_theta=500_000.0,
        rope_scaling={
            "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 256,
        },
    ),
    # GQA 5 over two KV heads, and a short window in every layer.
    "mistral": _config(
        "mistral", hidden=168, mlp=301, heads=10, kv_heads=2, head_dim=64, vocab=640, sliding_window=40,
    ),
    # GQA 7, biases on q, k and v alone, and a long window in the second layer.
    "qwen2": _config(
        "qwen2", hidden=448, mlp=250, heads=7, kv_heads=1, vocab=601, tied=True, rope_theta=1_000_000.0,
        use_sliding_window=True, sliding_window=300, max_window_layers=1,
    ),
    # Normed heads of 128, YaRN, and a window in the middle layer.
    "qwen3": _config(
        "qwen3", hidden=160, mlp=417, heads=4, kv_heads=2, head_dim=128, vocab=911, layers=3, tied=True,
        rms_norm_eps=1e-6, use_sliding_window=True, sliding_window=70,
        layer_types=["full_attention", "sliding_attention", "full_attention"],
        rope_scaling={"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024},
    ),
    # A hidden size over 1,024, and biases under the head norms.
    "qwen3-wide": _config(
        "qwen3", hidden=1096, mlp=135, heads=3, kv_heads=1, head_dim=128, vocab=259, attention_bias=True,
    ),
}
# fmt: on


def write_config(config: dict, folder: Path) -> Path:
    """A folder with this config.json, which is all that dummy weights need."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def save_model(config: dict, folder: Path) -> Path:
    """Have transformers save a model of this config, with Legato's dummy weights in bf16."""
    checkpoint = open_checkpoint(write_config(config, folder), load_format="dummy")
    model = AutoModelForCausalLM.from_config(copy.deepcopy(checkpoint.config), dtype=torch.bfloat16)
    names = {checkpoint.stored_name(name): name for name in checkpoint.spec.tensor_shapes()}
    for key, parameter in model.named_parameters():
        parameter.data = checkpoint.tensor(names[key], torch.device("cpu"))
    model.save_pretrained(folder)
    return folder


def save_tiny(name: str, folder: Path) -> Path:
    return save_model(TINY[name], Path(folder))
