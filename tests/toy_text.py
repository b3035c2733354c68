"""Toy tokenizers, and a backend that says what a test tells it to, for testing all that surrounds a model."""

import json

import torch
from tiny_models import TINY, write_config
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer
from transformers import PreTrainedTokenizerFast

from legato.plan.abi import PAGE_POSITIONS

SPECIAL = ["<unk>", "<s>", "</s>", "<end>"]
BOS, EOS, END_OF_TURN = 1, 2, 3
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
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


def write_model(folder, kind="byte-level", template=TEMPLATE, generation=None, **config):
    """A folder for dummy weights, whose vocabulary is padded far beyond its tokenizer's."""
    write_config(TINY["llama"] | config, folder)
    if kind:
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=_trained(kind), bos_token="<s>", eos_token="</s>", chat_template=template
        )
        tokenizer.save_pretrained(folder)
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


class ScriptedBackend:
    """Its KV is the tokens themselves, so a reply goes wrong if the engine mishandles a page."""

    def __init__(self):
        self.next_token = lambda history: 4 + hash(tuple(history)) % 200
        self.busy = False
        self.prefills = []
        self.draws = []
        self._slots = {}

    def say(self, token_ids):
        """Answer with these tokens, whatever the prompt. An exception among them is raised."""
        script = iter(token_ids)

        def next_token(history):
            if isinstance(token := next(script), BaseException):
                raise token
            return token

        self.next_token = next_token

    def prefill(self, row, token_ids):
        assert not self.busy
        self.prefills.append(list(token_ids))
        for position, token in enumerate(token_ids, row.position):
            self._slots[_slot(row, position)] = token

    def decode(self, row, token, steps, draw):
        assert not self.busy
        self.busy = True
        self.draws.append(draw)
        try:
            for position in range(row.position, row.position + steps):
                self._slots[_slot(row, position)] = token
                token = self.next_token([self._slots[_slot(row, at)] for at in range(position + 1)])
                yield token
                if token in draw.stop_tokens:
                    return
        finally:
            self.busy = False

    def logits(self, row, token_ids):
        self.prefill(row, token_ids)
        return torch.zeros(len(token_ids), TINY["llama"]["vocab_size"])


def _slot(row, position):
    return row.pages[position // PAGE_POSITIONS], position % PAGE_POSITIONS
