"""The effects that ops declare to the checker are those of the kernel, and a wrong declaration is noticed.

Other tests compile all these builds too, but for the convolved draft and the SM with no logits.
"""

import copy
import re
from contextlib import closing
from itertools import islice
from typing import NamedTuple

import pytest
from draft_models import DRAFTED
from kernel.rig import SAMPLER, some_tokens
from mixed_layers import MIXED, checkpoint_of
from recurrent_models import hybrid
from tiny_models import write_config

from legato.backends.kernel_options import KernelOptions
from legato.backends.loader import open_backend
from legato.backends.placement import place_ranks
from legato.backends.protocol import Lookup, Row, SamplingMetadata, SequenceInput, Trained
from legato.checkpoint.checkpoint import open_checkpoint
from legato.emulator.effects import EffectsCheck
from legato.emulator.report import explain
from legato.errors import KernelError
from legato.model.graph import Epilogue
from legato.model.spec import Split
from legato.oracle.masks import random_masks
from legato.plan.abi import MAX_ROWS, SPAN_POSITIONS
from legato.plan.check.effects import KvAccess
from legato.plan.ops.attention import Attend, Merge
from legato.plan.ops.gemv import Gemv
from legato.plan.ops.join import Join
from legato.plan.ops.residual import AllReduce, Embed
from legato.plan.ops.route import Route
from legato.plan.ops.row_conv import RowConv
from legato.plan.ops.sample import Sample
from legato.plan.ops.sections import Advance
from legato.plan.ops.shortlist import Shortlist
from legato.plan.ops.store_kv import StoreKv
from legato.plan.stage import Stage, _Missing

PAGES = [3, 1, 4, 0, 2]
BEFORE_A_SPLIT = SPAN_POSITIONS - 1
SPECS = {"mixed": MIXED, **DRAFTED}


class Build(NamedTuple):
    model: str
    rows: int
    drafts: int = 0
    sms: int | None = None
    split: Split = Split()


BUILDS = {
    "dense": Build("llama", 1),
    "dense batch": Build("llama", 9),
    "widest batch": Build("llama", min(17, MAX_ROWS)),
    "experts": Build("olmoe", 1),
    "experts batch": Build("olmoe", 3),
    "experts with drafts": Build("olmoe", 2, drafts=2),
    "mixed layers": Build("mixed", 1),
    "mixed layers batch": Build("mixed", 2),
    "recurrent with drafts": Build("recurrent", 2, drafts=2),
    "norms after branches": Build("gemma4", 1, sms=2),
    "two ranks": Build("llama-biases", 1, sms=3, split=Split(2)),
    "partitioned experts": Build("olmoe", 1, sms=3, split=Split(4, by_experts=True)),
    "partitioned experts with drafts": Build("olmoe", 1, drafts=1, sms=3, split=Split(4, by_experts=True)),
    "a trained draft": Build("eagle3-normed", 1, drafts=3, sms=3),
    "a convolved draft": Build("dflash2", 1, drafts=3, sms=3),
    "a draft with clusters": Build("assistant", 1, drafts=3, sms=3),
    "an SM with no logits": Build("few tokens", 1, drafts=3, sms=3),
}


@pytest.fixture(scope="module")
def checkpoint(tiny_model, tmp_path_factory):
    def checkpoint(model):
        if model == "recurrent":
            return hybrid(tmp_path_factory.mktemp("hybrid"))
        if model not in (*SPECS, "few tokens"):
            return open_checkpoint(tiny_model(model))
        folder = write_config(SAMPLER | {"vocab_size": 16}, tmp_path_factory.mktemp("dummy"))
        dummy = open_checkpoint(folder, "dummy")
        return checkpoint_of(SPECS[model], dummy) if model in SPECS else dummy

    return checkpoint


def open_emulator(checkpoint, build, check_effects=True):
    options = KernelOptions(build.sms, check_effects=check_effects)
    pool_pages = len(PAGES) + build.rows
    return open_backend(place_ranks("emulator", build.split), checkpoint, pool_pages, 320, options)


def run_two_steps(backend, build):
    """The first row passes into a second split of its KV, and filters its logits in several rounds."""
    tokens = [5, 6] * (SPAN_POSITIONS // 2)
    backend.resize_slots(build.rows)
    backend.prefill(Row(0, PAGES), tokens[:BEFORE_A_SPLIT])
    vocab = backend.spec.vocab
    filtered = SamplingMetadata(
        vocab, 1.0, seed=1, top_k=5, logprobs=2, logit_bias={5: 9}, frequency_penalty=0.1
    )
    seqs = [SequenceInput(Row(BEFORE_A_SPLIT, PAGES), tokens, filtered, mask=random_masks(vocab))]
    for index, token in enumerate(some_tokens(backend, build.rows - 1)):
        row = Row(0, [len(PAGES) + index], slot=1 + index)
        seqs.append(SequenceInput(row, [token], SamplingMetadata(vocab)))
    if not build.drafts:
        return [*backend.decode_batch(seqs, 2)]
    drafting = Trained(build.drafts) if backend.spec.draft else Lookup(build.drafts, 1, 2)
    with closing(backend.speculate(seqs, drafting, build.drafts + 2)) as steps:
        return [*islice(steps, 2)]


@pytest.fixture(scope="module")
def launch(checkpoint):
    """`launch(name)` is a build's program and footprint. The launch raises if they do not agree."""
    done = {}

    def launch(name):
        if name not in done:
            build = BUILDS[name]
            backend = open_emulator(checkpoint(build.model), build)
            with closing(backend.group):
                assert len(run_two_steps(backend, build)) == 2
            done[name] = backend.executable.program, backend.executable.launcher.footprint
        return done[name]

    return launch


def faults(program, footprint):
    return [explain(fault, program, None) for fault in EffectsCheck(program).faults(footprint)]


def misdeclare(monkeypatch, op, change):
    effects = op.effects
    monkeypatch.setattr(op, "effects", lambda *arguments: [*map(change, effects(*arguments))])


@pytest.mark.parametrize("name", BUILDS)
def test_the_declared_effects_are_the_kernels_and_every_stage_has_some(launch, name):
    program, footprint = launch(name)
    assert faults(program, footprint) == []
    tasks = [task for queue in program.queues for task in queue]
    # After a draft's pass, ADVANCE only places rows.
    stages = {
        i for i, stage in enumerate(program.stages) if not (type(stage) is Advance and stage.node.section)
    }
    assert {tasks[touch.record].stage for touch in footprint.touches} >= stages
    kinds = {(touch.buffer, touch.writes) for touch in footprint.touches}
    shared = ["mail", "kv", *["inbox"] * (program.ranks > 1)]
    assert kinds >= {(buffer, writes) for buffer in shared for writes in (False, True)}


def test_the_sample_has_every_op_and_epilogue(launch):
    stages = [stage for name in BUILDS for stage in launch(name)[0].stages]
    assert {type(stage) for stage in stages} == set(all_ops()) - {_Missing}
    assert {stage.node.epilogue for stage in stages} == set(Epilogue)


def test_only_sample_may_read_a_mask(launch, monkeypatch):
    program, footprint = launch("dense")
    read = next(touch for touch in footprint.touches if touch.buffer == "masks")
    monkeypatch.setattr(footprint, "touches", [read._replace(record=0)])
    (fault,) = faults(program, footprint)
    assert fault.startswith("undeclared access: EMBED")


def all_ops(base=Stage):
    for op in base.__subclasses__():
        yield from all_ops(op) if op.__subclasses__() else [op]


def without(**fields):
    return lambda action: action._replace(**fields)


def each(field, change):
    return lambda action: action._replace(**{field: tuple(map(change, getattr(action, field)))})


def shortened(access):
    return access._replace(spans=tuple(span._replace(stop=span.stop - 1) for span in access.spans))


def not_optional(access):
    return access._replace(optional=())


def kv(field, change):
    return lambda action: action._replace(kv=action.kv._replace(**{field: change(getattr(action.kv, field))}))


def only_at_short_contexts(access):
    return access._replace(spans=tuple(span._replace(cases=span.cases & 1) for span in access.spans))


# Each has a build, the op that declares too little, the change to its actions, and the report.
# fmt: off
MISSING = {
    "a read": (
        "dense", Gemv, without(waits=()),
        r"QKV of layer 0 \[0:10\] on SM 0 in step 0 reads word 0 of mailbox residual 0$"),
    "a write": ("dense", Embed, without(posts=()), r"EMBED .* writes word 0 of mailbox residual 0$"),
    "one element read": (
        "experts", Route, each("waits", shortened), r"ROUTE .* reads word 30 of mailbox router"),
    "one element written": (
        "dense batch", Merge, each("posts", shortened), r"MERGE .* step 1 writes word 31 of mailbox attend"),
    "a read at some positions": (
        "dense", Attend, each("waits", only_at_short_contexts), r"ATTEND .* step 1 reads .* qkv"),
    "a counter's wait": ("dense batch", Gemv, without(waits=()), r"QKV .* reads .*\.counter"),
    "a signal": ("dense batch", Embed, without(posts=()), r"EMBED .* writes .*\.counter"),
    "a copy of KV": ("dense", Attend, kv("reads", lambda spans: ()), r"ATTEND .* reads .* in kv"),
    "an append": ("dense", Attend, kv("appends", lambda spans: ()), r"ATTEND .* writes .* in kv"),
    "one head of KV": (
        "experts with drafts", Attend, kv("reads", lambda spans: tuple(s for s in spans if s.start)),
        r"ATTEND .* reads .* in kv"),
    "an inbox's read": (
        "two ranks", AllReduce, without(waits=()),
        r"SUM_\w+ .* of rank 1 .* reads .* from rank 0 in the inbox of rank 1"),
    "an inbox's write": (
        "two ranks", Gemv, without(posts=()),
        r"OUT .* of rank 1 .* writes .* from rank 1 in the inbox of rank 0"),
    "a message": ("dense", Sample, without(posts=()), r"SAMPLE .* writes .* mailbox messages"),
    "an earlier row's keys": (
        "experts with drafts", Attend, each("waits", not_optional), r"ATTEND .* reads .* qkv"),
    "another routing's outputs": (
        "experts batch", Gemv, each("posts", not_optional), r"EXPERT_GATE_UP .* writes"),
    "a draft's context": (
        "a trained draft", StoreKv, without(kv=KvAccess()), r"STORE_KV .* context .* writes .* in kv"),
    "a tap": ("a trained draft", Join, each("waits", not_optional), r"FC_INPUT_\d .* reads .* layers"),
    "a convolution's second factors": (
        "a convolved draft", RowConv, each("waits", not_optional), r"MIXER_AFTER .* reads .* mixer_factors"),
    "a cluster's logit": (
        "a draft with clusters", Shortlist, each("waits", shortened), r"SHORTLIST .* reads .* centroids"),
    "an earlier pass's stream": (
        "a draft with clusters", Gemv, each("waits", not_optional), r"POST_PROJECTION .* reads .* residual"),
    "the wait for the step's KV": (
        "an SM with no logits", Sample, without(acquires=False), r"SAMPLE .* reads .*\.counter"),
}
# fmt: on


@pytest.mark.parametrize("effect", MISSING)
def test_a_missing_effect_is_reported(launch, monkeypatch, effect):
    name, op, change, report = MISSING[effect]
    program, footprint = launch(name)
    misdeclare(monkeypatch, op, change)
    found = faults(program, footprint)
    assert any(re.match(f"undeclared access: {report}", fault) for fault in found), found[:5]


@pytest.mark.parametrize(
    ("name", "label", "buffer", "value"),
    [
        ("dense", "DOWN", "mail", "`layers.0.gate_up`"),
        ("dense batch", "DOWN", "mail", "`layers.0.gate_up`"),
        ("dense", "SAMPLE", "mail", "`messages`"),
        ("two ranks", "SUM_OUT", "inbox", "`layers.0.out terms`"),
        ("an SM with no logits", "SAMPLE", "mail", "its counter"),
    ],
)
def test_a_declared_wait_that_the_kernel_skips_is_reported(launch, name, label, buffer, value):
    program, footprint = launch(name)
    labels = [program.stages[task.stage].label for queue in program.queues for task in queue]
    hasty = copy.copy(footprint)
    hasty.touches = [
        t for t in footprint.touches if (labels[t.record], t.buffer, t.writes) != (label, buffer, False)
    ]
    assert any(re.match(f"missing wait: {label} .* of {value}", fault) for fault in faults(program, hasty))


def test_sms_may_not_share_a_buffer_of_which_the_effects_do_not_speak(launch):
    program, footprint = launch("dense")
    logits = next(touch for touch in footprint.touches if touch.buffer == "logits" and touch.writes)
    last = logits._replace(block=3, record=program.queue_starts()[-1] - 1, writes=False)
    prying = copy.copy(footprint)
    prying.touches = [*footprint.touches, last]
    (fault,) = faults(program, prying)
    assert re.match(
        r"undeclared access: SAMPLE .* SM 3 .* reads byte 0 .* in logits, which SM 0 writes", fault
    )


def test_a_launch_raises_the_first_fault_only_if_asked_to(checkpoint, monkeypatch):
    misdeclare(monkeypatch, Attend, without(kv=KvAccess()))
    unchecked, checked = (
        open_emulator(checkpoint("llama"), BUILDS["dense"], asked) for asked in (False, True)
    )
    assert unchecked.logits(Row(0, PAGES), [5]).isfinite().all()
    with pytest.raises(KernelError, match=r"^undeclared access: ATTEND of layer 0 .* in kv$"):
        checked.logits(Row(0, PAGES), [5])
