"""Checks the decode loop's sampling, feedback and stopping against its own teacher-forced logits."""

from dataclasses import replace

from legato.backends.protocol import Draw
from legato.ops.sampling import sample
from legato.oracle.report import Outcome, Status
from legato.oracle.subject import Subject
from legato.oracle.tolerance import differing_bits

_TEMPERATURE = 1.7  # hot enough for the noise to matter, even to a confident model
_SEED = 0xFEDC_BA98_7654_3210  # needs all 64 bits


def check_sampling(subject: Subject, run: range) -> Outcome:
    vocab = subject.backend.program.spec.vocab
    draws = {"greedy": Draw(vocab), "sampled": Draw(max(1, vocab // 3), _TEMPERATURE, _SEED)}
    for name, draw in draws.items():
        if complaint := _complaint(subject, run, draw):
            return Outcome(Status.FAILED, f"{name}: {complaint}")
    return Outcome(Status.PASSED, f"{len(run)} greedy and {len(run)} sampled tokens follow from the logits")


def _complaint(subject: Subject, run: range, draw: Draw) -> str | None:
    tokens, last_logits = subject.generate(run, draw)
    if len(tokens) != len(run):
        return f"{len(tokens)} tokens came, not {len(run)}"
    if strays := [token for token in tokens if not 0 <= token < draw.vocab_limit]:
        return f"token {strays[0]} was picked, though the limit is {draw.vocab_limit}"
    logits = subject.logits_of(run.start, [subject.token_ids[run.start], *tokens[:-1]])
    for position, token, row in zip(run, tokens, logits, strict=True):
        if token != (wanted := sample(row, draw, position)):
            return f"position {position} gave token {token}, but its logits give {wanted}"
    if last_logits is not None and differing_bits(last_logits, logits[-1]):
        return "the last logits differ from those of the same tokens fed by the host"

    # The host stops reading at a stop token anyway. Only the logits show whether the kernel ran on.
    stopped, last_logits = subject.generate(run, replace(draw, stop_tokens=tokens[:1]))
    if stopped != tokens[:1] or (last_logits is not None and differing_bits(last_logits, logits[0])):
        return f"decoding did not end at the stop token {tokens[0]}"
    return None
