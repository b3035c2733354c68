"""Four-bit checkpoints give exactly their weights, or are refused with the culprit's name."""

import json
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from four_bit_models import KINDS, awq, gptq, int4, save_folded, save_four_bit
from fp8_models import compressed_tensors, edited, save_fp8
from held_weights import assert_holds_matrices
from reference import assert_within_tolerance, reference_logits, relative_errors
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny_models import write_config

from legato import LLM
from legato.backends.choice import BackendChoice
from legato.backends.quantization import weight_bytes
from legato.checkpoint import slicing
from legato.checkpoint.checkpoint import OpenOptions, open_checkpoint
from legato.checkpoint.declared import declared_quantization
from legato.checkpoint.four_bit import INT4, MXFP4, NVFP4, Format, FourBit
from legato.checkpoint.fp8 import Scaling
from legato.checkpoint.nibbles import NibblesEntry, take_packed
from legato.checkpoint.tensor_files import read_header
from legato.errors import CheckpointError, InputError
from legato.model.spec import Split
from legato.oracle import reference_nibbles
from legato.oracle.reference import Question, Reference
from legato.oracle.reference_weights import ReferenceWeights
from legato.oracle.verify import verify
from legato.plan.layout import WeightLayout
from legato.weights.codecs.e2m1 import LARGEST_E8M0
from legato.weights.tiled import TiledWeights

CPU = torch.device("cpu")
MAKERS = sorted(Path(__file__).with_name("makers").glob("*.safetensors"))
DOWN = "model.layers.1.mlp.down_proj"
PROJECTIONS = {"q", "k", "v", "out", "gate", "up", "down"}
HALF = FourBit(Format.INT4, 128, True, torch.float16)
_QWEN3_5_RULES = (
    "lm_head",
    "model.language_model.embed_tokens",
    "-:.*attn.*",
    "-:.*shared_expert.*",
    "-:.*mtp.*",
)
_QWEN3_5_GPTQ = gptq(dynamic={pattern: {} for pattern in _QWEN3_5_RULES}, modules_to_not_convert=[])


@pytest.fixture(scope="module")
def saved(tiny_model, tmp_path_factory):
    """`saved(name, kind)` is a four-bit folder, and one with its exact weights."""

    @cache
    def save(name, kind):
        root = tmp_path_factory.mktemp(name)
        return save_four_bit(
            tiny_model(name), root / "own", kind, exact_folder=root / "exact"
        ), root / "exact"

    return save


def roles(checkpoint):
    return {name.rpartition(".")[2] for name in checkpoint.schemes}


def assert_same(found, expected, is_nvfp4):
    """NVFP4's last factor rounds a weight to float32, and libraries differ in when they apply it."""
    torch.testing.assert_close(found.float(), expected.float(), rtol=3e-7 * is_nvfp4, atol=0)


def assert_exact(folder, exact_folder):
    """By the loader, and by the reference of `verify`."""
    checkpoint, exact = open_checkpoint(folder), ReferenceWeights(open_checkpoint(exact_folder), CPU)
    second_opinion, is_nvfp4 = ReferenceWeights(checkpoint, CPU), checkpoint.quantization == "nvfp4"
    for key in checkpoint.state_keys:
        assert_same(checkpoint.state_tensor(key, CPU, torch.float32), expected := exact[key], is_nvfp4)
        assert_same(second_opinion[key], expected, is_nvfp4)
    return checkpoint


@pytest.mark.parametrize("path", MAKERS, ids=lambda path: path.stem)
def test_what_its_makers_packed_gives_what_they_unpack(path):
    with safe_open(path, "pt") as file:
        block, expected = json.loads(file.metadata()["quantization_config"]), file.get_tensor("expected")
    modules = take_packed(
        "", read_header(path), declared_quantization({"quantization_config": block}).packings
    )
    (rows,) = modules["m.weight"].sized("", expected.shape).at(0, expected.shape).slices(CPU)
    tensors = {key.removeprefix("m."): tensor for key, tensor in load_file(path).items()}
    for found in (rows.dequantize(), reference_nibbles.dequantized(tensors, 64, block)):
        assert_same(found.to(expected.dtype), expected, "nvfp4" in path.stem)  # some unpack only to bf16


@pytest.mark.parametrize("kind", KINDS)
def test_each_layout_gives_its_exact_weights(kind, saved, monkeypatch):
    monkeypatch.setattr(slicing, "SLICE_ELEMENTS", 20_000)  # so that runs of rows end within words
    checkpoint, kind = assert_exact(*saved("llama-biases", kind)), KINDS[kind]
    assert (checkpoint.quantization, roles(checkpoint)) == (kind.format, PROJECTIONS)
    held = FourBit(Format.INT4, min(kind.group or 128, 128), kind.symmetric, kind.dtype)
    assert {*checkpoint.schemes.values()} == {{"int4": held, "nvfp4": NVFP4, "mxfp4": MXFP4}[kind.format]}
    assert max(run.codes.numel() for run in checkpoint.quantized_slices("layers.1.down", CPU)) <= 20_000


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("olmoe", "GPTQ with zeros"),
        ("granite-moe", "NVFP4"),  # each tensor holds all the experts
        ("granite-moe", "int4 with zeros"),
        ("qwen3.5", "int4"),
        ("gemma4", "MXFP4"),
        ("gemma4-moe", "ModelOpt NVFP4"),
        ("gpt-oss", "GPTQ"),
        ("phi3", "AWQ"),  # up's rows start within a word
    ],
)
def test_each_family_finds_its_rows(name, kind, saved):
    assert {"q", "out"} <= roles(assert_exact(*saved(name, kind)))


@pytest.mark.parametrize("kind", ["AWQ", "NVFP4"])
def test_logits_are_those_of_the_dequantised_model(kind, saved):
    (folder, exact), token_ids = saved("llama-biases", kind), list(range(5, 300, 37))
    assert_within_tolerance(LLM(folder, device="cpu", max_model_len=64).logits(token_ids), exact, token_ids)


def test_verify_passes_unless_the_zeros_are_misread(saved, monkeypatch):
    folder, brief = (
        saved("llama-biases", "GPTQ with zeros")[0],
        {"device": "cpu", "steps": 3, "positions": [4]},
    )
    report = verify(folder, **brief)
    assert (report.passed, report.quantization) == (True, "int4")
    zeros = NibblesEntry._zeros
    monkeypatch.setattr(NibblesEntry, "_zeros", lambda *given: zeros(*given) - 1)
    (outcome,) = verify(folder, fail_fast=True, **brief).failures.values()
    assert (outcome.departure.layer, outcome.departure.ops) == (0, ("QKV",))


@pytest.mark.parametrize(
    ("name", "kind", "renames"),
    [
        ("mixtral", "AWQ", {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}),
        ("gemma4-moe", "ModelOpt NVFP4", {".experts.": ".moe.experts."}),
    ],
)
def test_experts_may_have_a_quantisers_names(name, kind, renames, saved, tmp_path):
    def change(key, tensor):
        for old, new in renames.items():
            key = key.replace(old, new)
        return key, tensor

    source, exact = saved(name, kind)
    assert_exact(_rewritten(source, tmp_path / "own", change), exact)


@pytest.mark.parametrize(("kind", "ranks"), [("NVFP4", 2), ("AWQ", 4)])
def test_tiles_hold_the_files_weights_in_the_bytes_that_were_planned(kind, ranks, saved, caplog):
    whole, split = open_checkpoint(saved("mixtral", kind)[0]), Split(ranks)
    shard = whole.of_rank(split, ranks - 1)
    weights = TiledWeights(shard, layout := WeightLayout(shard.graph), CPU)
    assert_holds_matrices(weights, shard, layout)
    assert {name.rpartition(".")[2] for name, own in weights.packed.items() if own.codec.bits > 4} == {
        "embedding",
        "head",
        "router",
    }
    assert weights.nbytes == weight_bytes(BackendChoice("emulator", "cpu", "", split), whole)
    assert "dequantised" not in caplog.text


def test_the_files_say_what_is_quantised_but_routers_and_embeddings_are_held_wide(tiny_model, tmp_path):
    options = {"exact_folder": tmp_path / "exact", "kept": r".*\.0\.self_attn.*"}
    folder = save_four_bit(tiny_model("olmoe"), tmp_path / "own", "int4", **options)
    held = assert_exact(folder, tmp_path / "exact").schemes.keys()
    assert {"head", "layers.1.q"} <= held
    assert not {"embedding", "layers.0.q", "layers.1.router"} & held


def test_fp8_may_stand_beside_four_bits(tiny_model, tmp_path):
    half = save_four_bit(tiny_model("llama"), tmp_path / "half", "NVFP4", kept=r"(?!.*mlp).*")
    fp8 = save_fp8(tiny_model("llama"), tmp_path / "fp8", "channel")
    tensors = load_file(half / "model.safetensors")
    tensors |= {key: each for key, each in load_file(fp8 / "model.safetensors").items() if "attn" in key}
    save_file(tensors, half / "model.safetensors")
    groups = {
        "mlp": KINDS["NVFP4"].declaration["config_groups"]["group_0"],
        "attention": compressed_tensors("channel")["config_groups"]["group_0"] | {"targets": ["re:.*attn"]},
    }
    block = compressed_tensors("channel", "mixed-precision") | {"config_groups": groups}
    for load_format in ("auto", "dummy"):
        mixed = open_checkpoint(half, load_format, OpenOptions(hf_overrides={"quantization_config": block}))
        found = mixed.quantization, mixed.schemes["layers.0.q"], mixed.schemes["layers.0.up"]
        assert found == ("nvfp4", Scaling.ROWS, NVFP4)


@pytest.mark.parametrize(("kind", "groups"), [("AWQ", (128, 32)), ("NVFP4", (16, 16))])
def test_a_cut_within_a_group_gives_both_ranks_its_scale(kind, groups, saved):
    """The MLP's 1,061 columns become 4 x 288."""
    checkpoint = open_checkpoint(saved("mixtral", kind)[0])
    shards = [checkpoint.of_rank(Split(4), rank) for rank in range(4)]
    for role, axis, group in zip(("up", "down"), (0, 1), groups, strict=True):
        name = f"layers.1.experts.3.{role}"
        assert {shard.schemes[name].group for shard in shards} == {group}
        runs = [[*shard.quantized_slices(name, CPU)] for shard in shards]
        joined = torch.cat([torch.cat([run.dequantize() for run in own]) for own in runs], axis)
        whole = torch.cat([run.dequantize() for run in checkpoint.quantized_slices(name, CPU)])
        assert torch.equal(joined.narrow(axis, 0, 1061), whole)
        assert joined.count_nonzero() == whole.count_nonzero()


def _last_is(value, dtype=None):
    def change(tensor):
        changed = tensor.clone()
        changed.view(-1).view(dtype or tensor.dtype)[-1] = value
        return changed

    return change


@pytest.mark.parametrize(
    ("kind", "suffix", "change", "cause"),
    [
        ("AWQ", "qzeros", None, "lacks {}"),
        (
            "AWQ",
            "scales",
            lambda scales: scales[1:],
            r"{} with shape \(2, 202\), but \(3, 202\) .* AWQ in groups",
        ),
        ("AWQ", "qweight", lambda words: words.T.contiguous(), "{} with shape"),
        ("AWQ", "qweight", lambda words: words.short(), "{} as I16, but I32"),
        ("AWQ", "weight", lambda _: torch.ones(202, 333), "{} twice"),
        ("AWQ", "g_idx", lambda _: torch.zeros(333).int(), "{} as I32"),
        ("GPTQ", "g_idx", lambda groups: groups[1:], "{} with shape"),
        ("int4", "weight_zero_point", lambda _: torch.ones(26, 11).int(), "{} as I32"),
        ("int4 with zeros", "weight_zero_point", None, "lacks {}"),
        ("NVFP4", "weight_global_scale", None, "lacks {}"),
        ("NVFP4", "weight_global_scale", lambda _: torch.ones(2), "{} with shape"),
        ("NVFP4", "weight_scale", lambda scales: scales.float(), "{} as F32, but F8_E4M3"),
        ("undeclared NVFP4", "pre_quant_scale", lambda _: torch.ones(333), "does not explain: {}"),
    ],
)
def test_headers_are_refused_by_name(kind, suffix, change, cause, saved, tmp_path):
    folder = edited(saved("llama-biases", kind)[0], tmp_path, {f"{DOWN}.{suffix}": change})
    with pytest.raises(CheckpointError, match=cause.format(f"{DOWN}.{suffix}")):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("kind", "suffix", "change", "cause"),
    [
        ("AWQ", "scales", _last_is(torch.inf), "not finite"),
        ("GPTQ", "qzeros", lambda words: words ^ 1, "checkpoint_format is wrong"),
        ("GPTQ", "qzeros", lambda words: words ^ 0xF, "checkpoint_format is wrong"),  # some 7 and some 8
        (
            "GPTQ with zeros",
            "qzeros",
            lambda words: words | 0xF0,
            "has a zero of 0.* use a symmetric release",
        ),
        ("GPTQ", "g_idx", _last_is(0), "permutes the columns"),
        ("int4", "weight_shape", _last_is(336), r"is \(202, 336\), but config.json calls for \(202, 333\)"),
        ("NVFP4", "weight_scale", _last_is(0x7F, torch.uint8), "NaN"),
        ("NVFP4", "weight_scale", _last_is(0x90, torch.uint8), "negative"),
        ("NVFP4", "weight_global_scale", _last_is(0), "not a positive number"),
        ("ModelOpt NVFP4", "weight_scale_2", _last_is(torch.nan), "not a positive number"),
        ("MXFP4", "weight_scale", _last_is(LARGEST_E8M0 + 1), "vast"),
    ],
)
def test_values_are_refused_by_name_as_they_load(kind, suffix, change, cause, saved, tmp_path):
    checkpoint = open_checkpoint(
        edited(saved("llama-biases", kind)[0], tmp_path, {f"{DOWN}.{suffix}": change})
    )
    with pytest.raises(CheckpointError, match=f"{DOWN}.{suffix} in .*{cause}"):
        checkpoint.tensor("layers.1.down", CPU)


def _packed_by(version):
    block = gptq(sym=False, group_size=64, meta={"quantizer": ["optimum:2.0.0", f"gptqmodel:{version}"]})
    return OpenOptions(hf_overrides={"quantization_config": block})


def test_gptqmodels_zeros_of_0_borrow_from_their_neighbours(saved, tmp_path):
    """It packs the zeros, and then subtracts from each word."""
    zeros, word = [5, 0, 0, 1, 9, 15, 0, 7], 0x70F91005 - 0x11111111
    changes = {f"{DOWN}.qzeros": lambda words: torch.full_like(words, word)}
    folder = edited(saved("llama-biases", "GPTQ with zeros")[0], tmp_path, changes)
    checkpoint = open_checkpoint(folder, options=_packed_by("5.6.12"))
    (rows,) = checkpoint.quantized_slices("layers.1.down", CPU, range(2, 16))
    assert rows.extra[:, -1].tolist() == zeros[2:] + zeros
    assert torch.equal(ReferenceWeights(checkpoint, CPU)[f"{DOWN}.weight"][2:16], rows.dequantize())
    with pytest.raises(CheckpointError, match="has a zero of 0"):
        open_checkpoint(folder, options=_packed_by("7.10.0")).tensor("layers.1.down", CPU)


def test_a_zero_of_0_that_ends_its_word_is_in_no_doubt(saved, tmp_path):
    changes = {f"{DOWN}.qzeros": lambda words: words | -1 << 28}
    checkpoint = open_checkpoint(edited(saved("llama-biases", "GPTQ with zeros")[0], tmp_path, changes))
    (rows,) = checkpoint.quantized_slices("layers.1.down", CPU)
    assert torch.equal(rows.extra.any(1), torch.arange(202) % 8 < 7)


def _rewritten(source, folder, change, config=lambda settings: settings):
    """A copy in which a function has changed each key and tensor."""
    tensors = dict(change(*pair) for pair in load_file(source / "model.safetensors").items())
    save_file(tensors, shutil.copytree(source, folder) / "model.safetensors")
    return write_config(config(json.loads((source / "config.json").read_text())), folder)


@pytest.mark.parametrize("is_declared_outside", [True, False])
def test_qwens_multimodal_gptq_stores_its_symmetric_zero_as_8(is_declared_outside, saved, tmp_path):
    def change(key, tensor):
        tensor = tensor + 0x11111111 if key.endswith("qzeros") else tensor
        return key.replace("model.", "model.language_model."), tensor

    def config(text):
        outer = {"model_type": "qwen3_5", "text_config": text}
        del text["quantization_config"], text["architectures"]
        (outer if is_declared_outside else text)["quantization_config"] = _QWEN3_5_GPTQ
        return outer

    source, exact = saved("qwen3.5", "GPTQ")
    assert_exact(_rewritten(source, tmp_path / "own", change, config), exact)


def test_awq_without_zero_point_has_zeros_of_8(saved, tmp_path):
    source = saved("llama-biases", "AWQ")[0]
    options = OpenOptions(hf_overrides={"quantization_config": awq(zero_point=False)})
    with pytest.raises(CheckpointError, match=f"{DOWN}.qzeros in .* zero_point"):
        open_checkpoint(source, options=options).tensor("layers.1.down", CPU)
    folder = edited(source, tmp_path, {f"{DOWN}.qzeros": lambda words: torch.full_like(words, ~0x77777777)})
    checkpoint, key = open_checkpoint(folder, options=options), f"{DOWN}.weight"
    assert checkpoint.schemes["layers.1.down"] == HALF
    assert torch.equal(
        checkpoint.state_tensor(key, CPU, torch.float32), ReferenceWeights(checkpoint, CPU)[key]
    )


@pytest.mark.parametrize(
    ("name", "kind", "dtype"),
    [
        ("llama-biases", "AWQ", torch.float16),
        ("gemma3", "GPTQ", torch.float16),
        ("qwen3.5", "int4 in float32", torch.float32),
    ],
)
def test_a_release_in_another_type_is_within_tolerance_of_its_own_values(
    name, kind, dtype, tiny_model, tmp_path
):
    exact, token_ids = tmp_path / "exact", list(range(5, 300, 9))
    folder = save_four_bit(tiny_model(name), tmp_path / "own", kind, exact_folder=exact, dtype=dtype)
    assert_within_tolerance(LLM(folder, device="cpu", max_model_len=64).logits(token_ids), exact, token_ids)


def test_verify_holds_awqs_folded_float16_to_the_files_unrounded_values(tiny_model, tmp_path, caplog):
    folded, exact = save_folded(tiny_model("llama-biases"), tmp_path / "folded"), tmp_path / "exact"
    folder = save_four_bit(folded, tmp_path / "own", "AWQ", exact_folder=exact, dtype=torch.float16)
    checkpoint, token_ids = open_checkpoint(folder), list(range(5, 300, 37))
    assert "Rounding the float16 weights" in caplog.text
    stored = load_file(folder / "model.safetensors")
    plain = {key: own for key, own in stored.items() if key.endswith((".weight", ".bias"))}
    assert all((own.bfloat16().half() != own).float().mean() > 0.7 for own in plain.values())

    rounded = edited(exact, tmp_path / "rounded", dict.fromkeys(plain, lambda own: own.bfloat16().float()))
    (answers,) = Reference(checkpoint, CPU, token_ids).answer([Question(range(len(token_ids)))])
    to_files, to_rounded = (
        relative_errors(answers.exact.logits, reference_logits(each, token_ids, torch.float32))
        for each in (exact, rounded)
    )
    assert to_files.max() < 1e-5 < 1e-3 < to_rounded.min()
    report = verify(folder, device="cpu", steps=8, positions=[16])
    assert report.passed, report.failures


def test_float32_scales_beside_zeros_keep_20_bits(saved, tmp_path, caplog):
    def change(key, tensor):
        return key, tensor.float() * 1.0123 if key.endswith("scales") else tensor

    checkpoint = open_checkpoint(_rewritten(saved("llama-biases", "AWQ")[0], tmp_path / "own", change))
    assert "from 24 bits to 20" in caplog.text
    expected = ReferenceWeights(checkpoint, CPU)[key := f"{DOWN}.weight"]
    torch.testing.assert_close(
        checkpoint.state_tensor(key, CPU, torch.float32), expected, rtol=1.1e-6, atol=0
    )
    layout = WeightLayout(checkpoint.graph)
    assert_holds_matrices(TiledWeights(checkpoint, layout, CPU), checkpoint, layout)


def test_the_needless_biases_of_gptq_must_be_zero(saved, tmp_path):
    source = saved("llama", "GPTQ")[0]
    assert open_checkpoint(edited(source, tmp_path, {f"{DOWN}.bias": lambda _: torch.zeros(192)})).schemes
    with pytest.raises(CheckpointError, match=f"does not explain: {DOWN}.bias"):
        open_checkpoint(edited(source, tmp_path, {f"{DOWN}.bias": lambda _: torch.ones(192)}))


@pytest.mark.parametrize(
    ("kind", "declaration", "cause"),
    [
        (None, awq(), "stores no quantised tensor"),
        ("AWQ", None, "qweight as I32.* quantization_config"),
        ("AWQ", gptq(), "qweight with shape .* GPTQ"),
        ("GPTQ", gptq(group_size=64), "scales with shape .* in groups of 64"),
        ("MXFP4", int4(group_size=32), "weight_packed as U8"),
    ],
)
def test_a_declaration_must_fit_the_files(kind, declaration, cause, saved, tiny_model, tmp_path):
    source = saved("llama-biases", kind)[0] if kind else tiny_model("llama")
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": declaration}
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(write_config(config, shutil.copytree(source, tmp_path / "model")))


@pytest.mark.parametrize(
    ("kind", "fitting", "unfitting"),
    [("AWQ", "awq_marlin", "modelopt_fp4"), ("ModelOpt NVFP4", "modelopt", "gptq")],
)
def test_vllms_names_mean_the_weights_as_stored(kind, fitting, unfitting, saved, tiny_model):
    checkpoint = open_checkpoint(saved("llama-biases", kind)[0])
    view = checkpoint.with_quantization(fitting)
    assert (view.quantization, view.schemes) == (checkpoint.quantization, checkpoint.schemes)
    with pytest.raises(InputError, match=f"'{unfitting}' .* is stored in {checkpoint.quantization}"):
        checkpoint.with_quantization(unfitting)
    with pytest.raises(InputError, match=f"'{fitting}' .* is not quantised"):
        LLM(tiny_model("llama"), device="cpu", quantization=fitting)


def test_another_format_rounds_again_with_a_notice(saved, caplog):
    folder = saved("llama-biases", "NVFP4")[0]
    stored, again = open_checkpoint(folder), LLM(folder, device="cpu", quantization="int4")._checkpoint
    assert "rounded a second time" in caplog.text
    expected = INT4.quantize(stored.tensor("layers.1.down", CPU)).dequantize()
    assert torch.equal(again.state_tensor(f"{DOWN}.weight", CPU, torch.float32), expected)
    assert torch.equal(ReferenceWeights(again, CPU)[f"{DOWN}.weight"], expected)
    wide = stored.with_quantization("lossless")
    assert not wide.schemes
    assert torch.equal(wide.tensor("layers.1.down", CPU), stored.tensor("layers.1.down", CPU))
