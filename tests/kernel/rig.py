"""The models and machines of the kernel's tests. Each shape, width and SM count costs a compile."""

import random

from tiny_models import TINY

POOL_PAGES = 32
MAX_POSITIONS = 1536

# Every family runs on its device's usual number of SMs. These run on another too.
OTHER_SMS = {"llama-biases": 1, "qwen3": 7, "qwen3-moe": 3, "olmoe": 7}

# Between them: normed inputs of one chunk and two, and experts too wide to hold in registers.
BATCH_SIZES = {"llama": (2, 8, 9, 16), "olmoe": (2, 8, 9, 16), "qwen3-wide": (3,), "mixtral": (3,)}

# Little but a head. On the emulator's four SMs, a lane has more tokens than it loads at once.
VOCAB = 2203
SAMPLER = TINY["llama"] | {
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "vocab_size": VOCAB,
    "tie_word_embeddings": False,
}

VARIANTS = [{"trace": True}, {"jitter": True}, {"keep_activations": True}]


def some_tokens(backend, count, seed=0):
    return random.Random(seed).choices(range(backend.spec.vocab), k=count)
