"""What compute-sanitizer watches: prefill, teacher forcing and sampling, up to the last slot of the pool."""

import sys

from legato.backends.choice import choose_backend
from legato.backends.kernel_options import KernelOptions
from legato.backends.loader import open_backend
from legato.backends.protocol import Row, SamplingMetadata, SequenceInput
from legato.checkpoint.checkpoint import open_checkpoint
from legato.plan.abi import PAGE_POSITIONS

PAGES = range(1, 10)  # page 0 is a second row's
END = len(PAGES) * PAGE_POSITIONS
FIRST_CHUNK = END - 40

if __name__ == "__main__":
    checkpoint = open_checkpoint(sys.argv[1])
    options = KernelOptions(num_sms=4, deadline_seconds=120)
    backend = open_backend(choose_backend("cuda"), checkpoint, 1 + len(PAGES), END, options)
    # An observer turns off CUDA graphs, which need torch's memory pools.
    backend.executor.route_observer = lambda *heard: None
    vocab = checkpoint.spec.vocab
    tokens = [vocab - 1 - position % vocab for position in range(END)]

    assert backend.logits(Row(0, PAGES), tokens[:3]).isfinite().all()
    backend.prefill(Row(0, PAGES), tokens[:FIRST_CHUNK])
    backend.prefill(Row(FIRST_CHUNK, PAGES), tokens[FIRST_CHUNK : END - 3])
    sampling = SamplingMetadata(
        vocab, 1.0, stop_tokens=[vocab], top_k=5, top_p=0.9, presence_penalty=0.5, logprobs=2
    )
    seqs = [SequenceInput(row, tokens[:2], sampling) for row in (Row(END - 3, PAGES), Row(0, [0]))]
    assert len(list(backend.decode_batch(seqs, 3))) == 3
    made = list(backend.decode(Row(END - 3, PAGES), tokens[END - 3], 3, sampling))
    print(f"the {backend.name} backend made {len(made)} tokens")
