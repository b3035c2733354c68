"""A wrong draft only slows a reply, so each kind's logits are held to those of its makers' code."""

from dataclasses import replace

import pytest
import torch
from trained_drafts.recordings import OWN_VOCAB, draft_logits, recording, tensors, write

from legato.backends.torch_backend import TorchBackend
from legato.checkpoint.checkpoint import open_checkpoint
from legato.checkpoint.draft_files import with_mtp, with_trained_draft
from legato.checkpoint.source import locate

TOLERANCE = 0.03
RECORDED = [
    *("mtp", "mtp-experts", "dflash", "dflash-sliding"),
    *("speculators-dflash", "speculators-dspark", "speculators-eagle3", "speculators-eagle3-norms"),
    *("dflash2", "speculators-dflash2", "assistant"),
]
SHORTLISTED = ["dflash2-best", "assistant-best"]


def as_deepspec(config, state, target):
    """It has no package to run, so this follows its source."""
    taps = [layer - 1 for layer in config["aux_hidden_state_layer_ids"]]
    own = {key: config[key] for key in ("block_size", "mask_token_id", "markov_rank", "markov_head_type")}
    own |= {"architectures": ["Qwen3DSparkModel"], "target_layer_ids": taps, "num_target_layers": 7}
    copies = {
        "embed_tokens.weight": target["model.embed_tokens.weight"],
        "lm_head.weight": target["lm_head.weight"],
    }
    return config["transformer_layer_config"] | own, state | copies


def as_deepspec_eagle3(config, state, target):
    """Its ids count as its DSpark's do. The recording's other switches stay."""
    taps = [layer - 1 for layer in config["eagle_aux_hidden_state_layer_ids"]]
    own = {key: config[key] for key in ("draft_vocab_size", "norm_before_residual", "norm_output", "fc_norm")}
    own |= {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": taps, "num_target_layers": 7}
    return config["transformer_layer_config"] | own, state


def as_specforge(config, state, target):
    """It names no taps, so the defaults apply."""
    own = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": OWN_VOCAB}
    renamed = {key.replace("layers.0.", "midlayer."): value for key, value in state.items()}
    return config["transformer_layer_config"] | own, renamed


RESPELLED = {
    "deepspec": ("speculators-dspark", as_deepspec),
    "deepspec-eagle3": ("speculators-eagle3-norms", as_deepspec_eagle3),
    "specforge": ("speculators-eagle3", as_specforge),
}


def opened(folder, name):
    """The checkpoint with its draft, and the recorded logits."""
    name, respell = RESPELLED.get(name, (name, None))
    logits, target, draft = recording(name)
    model = open_checkpoint(write(folder / "target", target["config"], tensors(target)))
    if draft is None:
        return with_mtp(model), logits
    files = draft["config"], tensors(draft, "draft")
    write(folder / "draft", *(respell(*files, tensors(target)) if respell else files))
    return with_trained_draft(model, locate(str(folder / "draft"))), logits


def with_a_moved_tap(checkpoint):
    first, *others = (draft := checkpoint.spec.draft).taps
    return replace(checkpoint, spec=replace(checkpoint.spec, draft=replace(draft, taps=(first - 1, *others))))


def assert_same_candidates(backend, wanted):
    """Of the first draft. The recording has NaN for the other tokens."""
    found, kept = draft_logits(backend, all_right=False)[0], ~wanted[0].isnan()
    assert torch.equal(found > -1e20, kept)
    assert (found - wanted[0])[kept].norm() < TOLERANCE * wanted[0, kept].norm()


def errors(checkpoint, wanted):
    backend = TorchBackend(checkpoint, "cpu", 2, 128)
    return (draft_logits(backend) - wanted).norm(dim=1) / wanted.norm(dim=1)


@pytest.mark.parametrize("name", [*RECORDED, *RESPELLED])
def test_logits_are_the_makers_and_a_moved_tap_shows(tmp_path, name):
    checkpoint, wanted = opened(tmp_path, name)
    assert errors(checkpoint, wanted).max() < TOLERANCE
    assert errors(with_a_moved_tap(checkpoint), wanted).max() > 2 * TOLERANCE


@pytest.mark.parametrize("name", SHORTLISTED)
def test_only_the_makers_candidates_may_be_drafted(tmp_path, name):
    checkpoint, wanted = opened(tmp_path, name)
    assert_same_candidates(TorchBackend(checkpoint, "cpu", 2, 128), wanted)


def test_copies_of_the_targets_tables_are_not_held_and_others_are(tmp_path):
    assert not [
        name
        for name in opened(tmp_path, "deepspec")[0].graph.weights
        if "lm_head" in name or "_tokens" in name
    ]
    _, target, draft = recording("speculators-dspark")
    config, state = as_deepspec(draft["config"], tensors(draft, "draft"), tensors(target))
    state["embed_tokens.weight"][131] = 1  # a trained mask token
    state["lm_head.weight"] *= 2
    model = open_checkpoint(tmp_path / "target")
    checkpoint = with_trained_draft(model, locate(str(write(tmp_path / "tuned", config, state))))
    for table in ("embed_tokens", "lm_head"):
        assert torch.equal(checkpoint.tensor(f"draft.{table}", torch.device("cpu")), state[f"{table}.weight"])
