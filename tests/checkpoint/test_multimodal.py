"""Multimodal checkpoints, as transformers saves them, against the logits of its whole model."""

import json

import pytest
import torch
from reference import relative_errors
from safetensors.torch import load_file, save_file
from tiny_models import NEWER, TINY, write_config
from transformers import AutoConfig, AutoModelForImageTextToText

from legato import LLM
from legato.checkpoint.checkpoint import open_checkpoint
from legato.checkpoint.transformers_model import transformers_model
from legato.oracle.reference_weights import ReferenceWeights

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN = {"vision_config": TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 16}}
SIGLIP = {"vision_config": TOWER | {"image_size": 32, "patch_size": 2}}
GEMMA = {"vision_config": TOWER | {"num_key_value_heads": 1}, "audio_config": TOWER}
PIXTRAL = {"vision_config": TOWER | {"model_type": "pixtral"}}
_UNIFIED = {"model_type": "gemma4_unified_text", "enable_moe_block": False}
_PATCHES = {"patch_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16}
CASES = [
    ("qwen3_5", NEWER["qwen3.5"], QWEN),
    ("qwen3_5_moe", NEWER["qwen3.5-moe"], QWEN),
    ("gemma3", NEWER["gemma3"] | {"final_logit_softcapping": None}, SIGLIP),
    ("gemma4", NEWER["gemma4"], GEMMA),
    ("gemma4_unified", NEWER["gemma4-moe"] | _UNIFIED, {"vision_config": _PATCHES, "audio_config": {}}),
    ("mistral3", NEWER["ministral3"], PIXTRAL),
    ("mistral3", TINY["mistral"], PIXTRAL),  # its class ties the head by default, and the files differ
]
TOKENS = list(range(20, 70))


@pytest.mark.parametrize(("outer", "text", "towers"), CASES, ids=[case[1]["model_type"] for case in CASES])
def test_its_text_model_is_loaded_and_the_rest_is_left_unread(tmp_path, outer, text, towers):
    plain = open_checkpoint(write_config(text, tmp_path / "text"), "dummy")
    settings = json.loads(json.dumps({"text_config": text, **towers}))  # transformers edits them
    if plain.spec.tied_head:
        settings["tie_word_embeddings"] = True
    config = AutoConfig.for_model(outer, **settings, eos_token_id=[5, 6])
    model = AutoModelForImageTextToText.from_config(config, experts_implementation="eager").bfloat16().eval()
    source = transformers_model(plain, "cpu")
    model.model.language_model.load_state_dict(source.model.state_dict())
    if not plain.spec.tied_head:
        model.lm_head = source.lm_head
    model.save_pretrained(tmp_path)
    keep_only_text(tmp_path)

    nested = open_checkpoint(tmp_path)
    assert (nested.spec, nested.end_tokens) == (plain.spec, {2, 5, 6})
    oracles, state = ReferenceWeights(nested, torch.device("cpu")), source.state_dict()
    assert all(torch.equal(oracles[key].bfloat16(), state[key]) for key in nested.state_keys)
    llm = LLM(tmp_path, device="cpu", max_model_len=64)
    logits = llm.logits(TOKENS)
    with torch.no_grad():
        exact = model.float()(torch.tensor([TOKENS])).logits[0]
    assert relative_errors(logits, exact).median() < 0.02
    llm.update_weights(model.state_dict())
    assert torch.equal(llm.logits(TOKENS), logits)


def keep_only_text(folder):
    """The other tensors go to a shard that is absent, but for one of a type that no weight may have."""
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    first, *unread = (key for key in tensors if "language_model" not in key and "lm_head" not in key)
    kept = {key: own for key, own in tensors.items() if key not in unread} | {first: torch.zeros(2).long()}
    save_file(kept, folder / "text.safetensors")
    shards = dict.fromkeys(kept, "text.safetensors") | dict.fromkeys([*unread, "mtp.fc.weight"], "absent")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
