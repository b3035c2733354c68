"""What compute-sanitizer watches: prefill, teacher forcing and sampling, up to the last slot of the pool."""

import sys

from legato.backends.kernel_options import KernelOptions
from legato.backends.protocol import Draw, Row
from legato.backends.select import choose_backend, open_backend
from legato.checkpoint.checkpoint import open_checkpoint
from legato.plan.abi import PAGE_POSITIONS

PAGES = range(9)
END = len(PAGES) * PAGE_POSITIONS
# Too long for a CUDA graph, which cannot be captured without torch's memory pools.
FIRST_CHUNK = END - 40

if __name__ == "__main__":
    checkpoint = open_checkpoint(sys.argv[1])
    options = KernelOptions(num_sms=4, deadline_seconds=120)
    backend = open_backend(choose_backend("cuda"), checkpoint, len(PAGES), END, options)
    vocab = checkpoint.spec.vocab
    tokens = [vocab - 1 - position % vocab for position in range(END)]

    assert backend.logits(Row(0, PAGES), tokens[:3]).isfinite().all()
    backend.prefill(Row(0, PAGES), tokens[:FIRST_CHUNK])
    backend.prefill(Row(FIRST_CHUNK, PAGES), tokens[FIRST_CHUNK : END - 3])
    made = list(
        backend.decode(Row(END - 3, PAGES), tokens[END - 3], 3, Draw(vocab, 1.0, stop_tokens=[vocab]))
    )
    print(f"the {backend.name} backend made {len(made)} tokens")
