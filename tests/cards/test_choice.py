"""The table of cards, LEGATO_AS_CARD, and what fits each card's shared memory."""

import pytest
from plan.shapes import BUILDS, shape
from tiny_models import TINY, write_config

from legato import InputError
from legato.backends.choice import BackendChoice, choose_backend
from legato.checkpoint.checkpoint import open_checkpoint
from legato.distributed.messages import decode, encode
from legato.jit.probe import GpuReport
from legato.plan.cards import CARDS, HOPPER
from legato.plan.layout import WeightLayout
from legato.plan.planner import plan
from legato.plan.program import Machine
from legato.weights.tiled import TiledWeights

H100 = GpuReport("H100", (9, 0), 132)


@pytest.mark.parametrize(("name", "sms", "kb"), [("a100", 108, 163), ("RTX4090", 128, 99), ("l40s", 132, 99)])
def test_a_stand_in_has_the_cards_limits_in_its_own_machine_code(monkeypatch, name, sms, kb):
    monkeypatch.setenv("LEGATO_AS_CARD", name)
    monkeypatch.setattr("legato.backends.choice.probe_gpu", lambda _: H100)
    choice = choose_backend("cuda:0")
    architecture = choice.card.architecture
    assert (choice.card.sms, architecture.shared_bytes, architecture.target) == (
        sms,
        kb * 1024,
        HOPPER.target,
    )
    assert architecture.macros()["HAS_TMA"] == 0
    assert f"H100 standing in for {name.lower()}" in choice.reason
    assert decode(encode(choice), BackendChoice) == choice  # as the other ranks get it
    assert name.lower() in choose_backend("emulator").reason


@pytest.mark.parametrize(
    ("real", "name", "complaint"),
    [
        ((9, 0), "4090", "must be one of a100, "),
        ((8, 9), "a100", "lacks its instructions or its shared memory"),
        ((8, 0), "rtx4090", "lacks"),
        ((10, 0), "h100", "lacks"),
    ],
)
def test_an_impossible_stand_in_is_refused(monkeypatch, real, name, complaint):
    monkeypatch.setenv("LEGATO_AS_CARD", name)
    with pytest.raises(InputError, match=complaint):
        GpuReport("X", real, 100).as_card()


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_the_checker_proves_a_program_for_each_card(card):
    width, speculative = BUILDS[[*CARDS].index(card.name) % len(BUILDS)]
    machine = Machine.of(card.architecture, card.sms)
    shared = plan(shape(windows=(None,)), machine, width=width, speculative=speculative).shared
    assert 0 <= card.architecture.shared_bytes - shared.total_bytes < machine.slot_bytes


@pytest.mark.parametrize(
    ("name", "changes", "quantization", "reason"),
    [
        ("rtx4090", {"intermediate_size": 17_408}, "int4", None),
        ("rtx4090", {"intermediate_size": 30_720}, None, None),
        (
            "rtx4090",
            {"intermediate_size": 30_720},
            "nvfp4",
            "99 KB of shared memory, and there an activation",
        ),
        ("a100", {"intermediate_size": 30_720}, "nvfp4", None),
        ("rtx4090", {"head_dim": 512}, None, None),
    ],
)
def test_a_shape_that_shared_memory_cannot_hold_falls_back(tmp_path, name, changes, quantization, reason):
    checkpoint = open_checkpoint(write_config(TINY["llama"] | changes, tmp_path), "dummy")
    choice = BackendChoice("cuda", "cuda:0", "", card=CARDS[name]).for_model(checkpoint, quantization)
    assert choice.name == ("torch" if reason else "cuda")
    assert (reason or "") in choice.reason


def test_the_largest_matrices_load_while_there_is_room(tmp_path, monkeypatch):
    config = TINY["llama"] | {"num_hidden_layers": 4, "tie_word_embeddings": False, "vocab_size": 3000}
    checkpoint = open_checkpoint(write_config(config, tmp_path), "dummy").with_quantization("lossless")
    write, peaks = TiledWeights._write_matrix, []

    def measured(weights, name, matrix, *rest):
        write(weights, name, matrix, *rest)
        peaks.append(weights.nbytes + 2 * matrix.elements)

    monkeypatch.setattr(TiledWeights, "_write_matrix", measured)
    weights = TiledWeights(checkpoint, layout := WeightLayout(checkpoint.graph), "cpu")
    assert max(peaks) - weights.nbytes == 2 * layout.matrices["layers.0.gate_up"].elements
