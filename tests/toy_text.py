"""Toy tokenizers, and a backend that says what a test tells it to, for testing all that surrounds a model."""

import json
import threading
import time
from dataclasses import replace

import torch
from tiny_models import TINY, write_config
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer
from transformers import PreTrainedTokenizerFast

from legato.backends.protocol import Backend, Lookup, PrefillOutput, SampledToken, StepOutput, Trained
from legato.backends.sampling.lookup import LookupDrafts
from legato.distributed.group import Group
from legato.plan.abi import PAGE_POSITIONS

SPECIAL = ["<unk>", "<s>", "</s>", "<end>"]
BOS, EOS, END_OF_TURN = 1, 2, 3
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for message in messages %}"
    "{% if message.role == 'narrator' %}{{ raise_exception('no narrators') }}{% endif %}"
    "{{ message.role }}: {{ message.content }}"
    "{% for call in message.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}<end>"
    "{% endfor %}{% if add_generation_prompt %}{{ speaker | default('assistant') }}:{% endif %}"
)
_CORPUS = ["Hello world the cat", "aa ab ba abab a€ €€"]


def _trained(kind):
    """Both kinds spell an unknown character with one token for each byte, and put BOS before a text."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=kind == "sentencepiece"))
    if kind == "byte-level":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
        tokenizer.train_from_iterator(_CORPUS, trainer)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        tokenizer.decoder = decoders.Sequence(steps)
        names = SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)]
        trainer = BpeTrainer(special_tokens=names, show_progress=False)
        tokenizer.train_from_iterator(" ".join(_CORPUS).split(), trainer)
        saved = json.loads(tokenizer.to_str())
        del saved["added_tokens"][len(SPECIAL) :]  # the bytes were special only to get into the vocabulary
        tokenizer = Tokenizer.from_str(json.dumps(saved))
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


def write_tokenizer(folder, kind="byte-level", template=TEMPLATE):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=_trained(kind), bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained(folder)


def write_model(folder, kind="byte-level", template=TEMPLATE, generation=None, **config):
    """A folder for dummy weights, whose vocabulary is padded far beyond its tokenizer's."""
    write_config(TINY["llama"] | config, folder)
    if kind:
        write_tokenizer(folder, kind, template)
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


class ScriptedBackend(Backend):
    """Its KV is the tokens themselves, so a reply goes wrong if the engine mishandles a page.

    Like the kernel, it runs on for a step after it is asked to stop. Clear `gate` to hold it before its next
    prefill or step, and wait for `held` to know that it is there.
    """

    name = "scripted"
    device = torch.device("cpu")

    def __init__(self, max_rows=16):
        self.group = Group()
        self.max_rows = max_rows
        self.next_token = scripted_token
        self.step_seconds = 0
        self.busy = False
        self.gate, self.held = threading.Event(), threading.Event()
        self.gate.set()
        self.prefills = []  # the tokens of each input
        self.passes = []  # how many each input of each call had
        self.replays = []
        self.launches = []  # the members, steps and seconds of each
        self.speculations = []  # the drafting of each such launch, and the runs of each of its passes
        self.prepared, self.prepared_to_speculate = 0, False
        self.followed = []  # how many inputs each launch awaited that was queued behind a prefill
        self._slots = {}
        self._unasked = None  # the samples of a queued prefill

    def say(self, script):
        """Answer with these tokens, whatever the prompt. A Pick is given as it is, an exception is raised,
        and a function is called for its token. After them, the answers are the usual ones.
        """
        script = iter(script)

        def next_token(history):
            token = next(script, None)
            if isinstance(token, BaseException):
                raise token
            return scripted_token(history) if token is None else token() if callable(token) else token

        self.next_token = next_token

    def prepare(self, rows, speculative=False):
        self.prepared, self.prepared_to_speculate = rows, speculative

    def prefill_batch(self, inputs, should_stop=None):
        assert not self.busy
        assert not self._unasked
        self._pass_gate()
        self.passes.append([len(each.token_ids) for each in inputs])
        return [self._prefill(*each) for each in inputs]

    def queue_prefill(self, inputs):
        queued = super().queue_prefill(inputs)
        self._unasked = queued.samples()

        def samples():
            assert self._unasked is not None
            self._unasked = None
            return queued.samples()

        return queued._replace(samples=samples, can_be_followed=True)

    def replay(self, row, token_ids, next_token=0):
        assert not self._unasked
        self.replays.append(list(token_ids))
        self._write(row, token_ids)

    def decode_batch(self, seqs, steps, should_stop=None, seconds=None):
        assert not self.busy
        assert 1 <= len(seqs) <= self.max_rows
        seqs = self._follow_prefill(seqs)
        self.launches.append((seqs, steps, seconds))
        histories = self._begin(seqs, steps)
        inputs = [seq.token_ids[-1] for seq in seqs]
        self.busy = True
        try:
            for _ in range(steps):
                stopping = should_stop and should_stop()
                self._pass_gate()
                samples = [self._step(*each) for each in zip(seqs, histories, inputs, strict=True)]
                yield samples
                inputs = [sampled.token for sampled in samples]
                pairs = zip(samples, seqs, strict=True)
                if stopping or any(
                    sampled.fault or sampled.token in each.sampling.stop_tokens for sampled, each in pairs
                ):
                    return
        finally:
            self.busy = False

    def speculate(self, seqs, drafting, tokens, should_stop=None, seconds=None):
        assert not self.busy
        seqs, trained = self._follow_prefill(seqs), isinstance(drafting, Trained)
        looks_up = trained or isinstance(drafting, Lookup)
        assert len(seqs) * (1 + (drafting.drafts if looks_up else max(map(len, drafting)))) <= self.max_rows
        self.speculations.append((drafting, passes := []))
        pairs = zip(self._begin(seqs, tokens), seqs, strict=True)
        texts = [[*history, seq.token_ids[-1]] for history, seq in pairs]
        assert not looks_up or texts == [[*seq.token_ids] for seq in seqs]
        sources = [LookupDrafts(seq, drafting.lookup if trained else drafting) for seq in seqs if looks_up]
        self.busy = True
        try:
            while True:
                stopping, runs = not looks_up or (should_stop and should_stop()), []
                self._pass_gate()
                for index, (seq, text) in enumerate(zip(seqs, texts, strict=True)):
                    left = seq.row.position + tokens + 1 - len(text)
                    gained = text[seq.row.position + 1 :]
                    drafts = sources[index].draft(gained, left - 1) if looks_up else drafting[index]
                    if trained and gained and not drafts:
                        drafts = self.trained_drafts(text, drafting.drafts)
                    runs.append(run := self._check(seq, text, drafts[: left - 1]))
                    last = run.samples[-1]
                    stopping = (
                        stopping
                        or len(run.samples) == left
                        or last.fault
                        or last.token in seq.sampling.stop_tokens
                    )
                passes.append(runs)
                yield runs
                if stopping:
                    return
        finally:
            self.busy = False

    def text_before(self, row):
        """What the KV holds."""
        return [self._slots[_slot(row, at)] for at in range(row.position)]

    def batch_logits(self, rows, token_ids):
        for row, tokens in zip(rows, token_ids, strict=True):
            self._write(row, tokens)
        return torch.zeros(len(rows), len(token_ids[0]), TINY["llama"]["vocab_size"])

    def _prefill(self, row, token_ids, sample, scoring, next_token):
        """A prompt token's logprob is minus its position."""
        self.prefills.append(list(token_ids))
        self._write(row, token_ids)
        following = enumerate(scoring.next_token_ids if scoring else (), row.position + 1)
        scores = [SampledToken(token, -float(at), ranks=(1,)) for at, token in following]
        return PrefillOutput(
            sample and self._step(sample, self.text_before(sample.row), token_ids[-1]), scores
        )

    def _follow_prefill(self, seqs):
        """With their awaited tokens."""
        samples = self._unasked
        awaited = [seq.awaited for seq in seqs if seq.awaited]
        self.followed += [len(awaited)] * (samples is not None)
        if awaited:
            awaited[0].collect()
        assert not self._unasked

        def known(seq):
            token = max(0, samples[seq.awaited.sample].token)
            return replace(seq, token_ids=[*seq.token_ids[:-1], token], awaited=None)

        return [known(seq) if seq.awaited else seq for seq in seqs]

    def _write(self, row, token_ids):
        for position, token in enumerate(token_ids, row.position):
            self._slots[_slot(row, position)] = token

    def _begin(self, seqs, steps):
        # The kernel may have run all its steps by the time the host reads the first.
        ahead = [_slot(each.row, each.row.position + step) for each in seqs for step in range(steps)]
        assert len(set(ahead)) == len(ahead) > 0
        self._slots |= dict.fromkeys(ahead, -1)
        return [self.text_before(each.row) for each in seqs]

    def _check(self, seq, text, drafts):
        samples = []
        for draft in [*drafts, None]:
            samples.append(sampled := self._step(seq, text[:-1], text[-1]))
            text.append(sampled.token)
            if sampled.token != draft or draft in seq.sampling.stop_tokens:
                return StepOutput(samples, len(drafts))
        raise AssertionError("the last pick follows no draft")

    def _pass_gate(self):
        if not self.gate.is_set():
            self.held.set()
            assert self.gate.wait(30)
            self.held.clear()
        if self.step_seconds:
            time.sleep(self.step_seconds)

    def _step(self, seq, history, token):
        self._slots[_slot(seq.row, len(history))] = token
        history.append(token)
        if seq.mask:
            seq.mask(history[seq.row.position + 1 :])
        sampled = self.next_token(history)
        if isinstance(sampled, SampledToken):
            return sampled
        return (
            SampledToken(sampled)
            if seq.sampling.logprobs is None
            else SampledToken(sampled, -1.0, ((sampled, -1.0),), ranks=(1,))
        )


def scripted_token(history):
    return 4 + hash(tuple(history)) % 200


def scripted_reply(prompt_token_ids, count):
    """What a ScriptedBackend answers to a prompt that runs alone."""
    history = list(prompt_token_ids)
    for _ in range(count):
        history.append(scripted_token(history))
    return history[len(prompt_token_ids) :]


def _slot(row, position):
    return row.pages[position // PAGE_POSITIONS], position % PAGE_POSITIONS
