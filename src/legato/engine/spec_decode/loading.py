"""From a `speculative_config` to the decoder that follows it."""

import logging
import os

from legato.backends.choice import BackendChoice
from legato.backends.kernel_options import KernelOptions
from legato.backends.loader import open_backend
from legato.backends.protocol import Backend
from legato.backends.quantization import choose_quantization
from legato.checkpoint.checkpoint import Checkpoint, OpenOptions, open_checkpoint
from legato.checkpoint.draft_files import has_mtp, method_of, with_mtp, with_trained_draft
from legato.checkpoint.quantized import AT_LOAD
from legato.checkpoint.source import Source, locate
from legato.config import ModelConfig
from legato.engine.cache.manager import CacheManager
from legato.engine.decoder import Decoder
from legato.engine.memory import Footprint
from legato.engine.prefill_budget import PrefillBudget
from legato.engine.prompts.tokenizer import Tokenizer, open_tokenizer
from legato.engine.spec_decode.config import SpeculativeConfig
from legato.engine.spec_decode.costs import Costs
from legato.engine.spec_decode.draft_model import DraftModelDecoder
from legato.engine.spec_decode.drafter import Drafter
from legato.engine.spec_decode.length_policy import DraftLengthPolicy
from legato.engine.spec_decode.ngram import NgramDecoder
from legato.engine.spec_decode.stopwatch import stopwatch_for
from legato.engine.spec_decode.trained import TrainedDecoder
from legato.errors import CheckpointError, InputError, checks
from legato.model.draft_spec import BlockDraftSpec
from legato.model.graph import DRAFT_PREFIX

ON_BY_DEFAULT = False

_BLOCK_METHODS = {"dflash", "dspark"}  # DeepSeek publishes DFlash drafts in DSpark's format

_log = logging.getLogger("legato")


def default_config(choice: BackendChoice, checkpoint: Checkpoint) -> SpeculativeConfig | None:
    """For an engine with no `speculative_config`. Only the kernel on a GPU gains from drafts."""
    if not ON_BY_DEFAULT or choice.name != "cuda":
        return None
    mtp = SpeculativeConfig("mtp")
    try:
        if has_mtp(checkpoint) and _with_trained(mtp, None, choice, checkpoint):
            return mtp
    except (CheckpointError, InputError) as error:
        _log.warning(f"drafting from n-grams, and not with the model's MTP: {error}")
    return SpeculativeConfig()


def open_drafts(
    config: SpeculativeConfig,
    engine: ModelConfig,
    choice: BackendChoice,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer | None,
) -> tuple[Checkpoint, Checkpoint | None]:
    """The model, with any trained draft in it; and any draft model, which runs beside rank 0."""
    if config.draft_model is None:
        return _with_trained(config, None, choice, checkpoint) if config.method == "mtp" else checkpoint, None
    source = locate(os.fspath(config.draft_model), cache_dir=engine.download_dir)
    method = method_of(source) or "draft_model"
    if config.method not in (None, method) and {config.method, method} != _BLOCK_METHODS:
        raise CheckpointError(f"{source.name} is for the method {method!r}, not {config.method!r}")
    if method == "draft_model":
        return checkpoint, _open_draft_model(config, engine, choice.unsplit(), tokenizer)
    return _with_trained(config, source, choice, checkpoint), None


def _with_trained(
    config: SpeculativeConfig, source: Source | None, choice: BackendChoice, target: Checkpoint
) -> Checkpoint:
    """With no `source`, it is the model's own MTP."""
    if choice.split.ranks > 1:
        raise InputError("a trained draft needs the model on one GPU: use n-grams with tensor_parallel_size")
    if config.quantization is not None:
        checks.one_of("a trained draft's quantization", config.quantization, ("none", *AT_LOAD))
    both = with_trained_draft(target, source, config.drafts) if source else with_mtp(target, config.drafts)
    if scheme := AT_LOAD.get(config.quantization or _default_quantization(choice, both)):
        both = both.with_draft_in(scheme)
    if refusal := choice.refusal(both):
        raise CheckpointError(f"{source.name if source else 'MTP'} cannot draft on the {choice}: {refusal}")
    return both


def _default_quantization(choice: BackendChoice, both: Checkpoint) -> str:
    """A block draft's layers and head are a fifth of a dense model's round, so they are worth narrowing.

    Beside experts they count for little, and so do a small model's, whose weights stay in bf16.
    """
    is_stored_so = any(name.startswith(DRAFT_PREFIX) for name in both.schemes)
    pays = choice.name == "cuda" and isinstance(both.spec.draft, BlockDraftSpec) and not both.spec.experts
    return "fp8" if pays and both.quantization != "none" and not is_stored_so else "none"


def _open_draft_model(
    config: SpeculativeConfig, engine: ModelConfig, choice: BackendChoice, tokenizer: Tokenizer | None
) -> Checkpoint:
    """Checked against the target's backend and tokenizer."""
    assert config.draft_model
    options = OpenOptions(download_dir=engine.download_dir, fp8_kv=engine.kv_cache_dtype == "fp8")
    draft = open_checkpoint(config.draft_model, engine.load_format, options)
    if refusal := choice.refusal(draft):
        raise CheckpointError(f"{draft.name} cannot draft on the {choice}: {refusal}")
    own_tokenizer = open_tokenizer(draft)
    if tokenizer and own_tokenizer:
        if strays := _strays(tokenizer, own_tokenizer):
            token, text = min(strays)
            raise CheckpointError(
                f"{draft.name} cannot draft for this model, as their tokenizers differ: "
                f"only one has {text!r} as token {token}"
            )
    elif tokenizer or own_tokenizer:
        _log.warning(f"only one of the model and {draft.name} has a tokenizer, so they are not compared")
    return choose_quantization(choice, draft, config.quantization)


def open_decoder(
    config: SpeculativeConfig,
    backend: Backend,
    target: Footprint,
    draft: Checkpoint | None,
    choice: BackendChoice,
    cache: CacheManager,
    max_model_len: int,
    options: KernelOptions,
) -> Decoder:
    """It loads the draft model."""
    if choice.name == "torch":
        effect = "the draft only adds time" if draft or target.spec.draft else "it gains nothing"
        _log.warning(f"the torch backend checks drafts one at a time: speculation works, but {effect}")
    if backend.max_rows == 1:
        _log.warning("speculation is off: on so few SMs, a pass has no room for a draft")
    costs = Costs(target, stopwatch_for(choice))
    if trained := target.spec.draft:
        return TrainedDecoder(backend, trained.drafts, config.lookup(target.spec), costs, config.adaptive)
    if draft is None:
        return NgramDecoder(backend, config.lookup(target.spec), costs, config.adaptive)
    most, positions = config.most_drafts(target.spec), min(max_model_len, draft.spec.max_positions)
    policy = DraftLengthPolicy(costs, Costs(Footprint.of(choice, draft)), config.adaptive)
    if not policy.choose(seqs=1, positions=0, max_drafts=most):
        _log.warning(f"{draft.name} is too slow beside the model for its drafts to pay: expect none")
    if positions < max_model_len:
        _log.warning(f"drafts stop at {positions:,} tokens, where the context of {draft.name} ends")
    own_backend = open_backend(choice, draft, cache.kv.pages.size, positions, options)
    drafter = Drafter(own_backend, cache, draft.spec.vocab, positions)
    return DraftModelDecoder(backend, drafter, most, policy, PrefillBudget.of(target.spec, backend.device))


def _strays(*tokenizers: Tokenizer) -> list[tuple[int, str]]:
    """The ordinary tokens on which two differ. Fine-tunes and new generations add and rename special ones."""
    special = {token for each in tokenizers for token in each.inner.get_added_vocab().values()}
    fewer, more = sorted((each.inner.get_vocab() for each in tokenizers), key=len)
    differing = ((token, text) for text, token in fewer.items() if more.get(text) != token)
    return [(token, text) for token, text in differing if token not in special]
