"""Project the time per token of a model split over several GPUs, from one rank's shard on this one.

The rank runs its real kernel, and its posts loop back into its own inbox in place of its peers'. So the
measured time has every exchange but no link, and no waiting for a slower rank. The link's latency is assumed.
"""

import argparse
import gc
import json
import statistics
from pathlib import Path

import torch

from legato.backends.choice import BackendChoice, choose_backend
from legato.backends.kernel_options import KernelOptions
from legato.backends.loader import open_rank
from legato.backends.protocol import Row, SamplingMetadata, SequenceInput
from legato.bench.hardware import hardware
from legato.bench.passes import step_seconds
from legato.bench.workload import SHORT_PROMPT
from legato.checkpoint.checkpoint import open_checkpoint
from legato.distributed.group import Group, SharedWords
from legato.engine.cache.pages import pages_for
from legato.model.spec import Split

SHAPES = Path(__file__).parent / "shapes"
TOKENS = 128


class Loopback(Group):
    """Rank 0, which hears its own words from every other rank."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def collect(self, value, kind=None):
        return [value] * self.size

    gather = collect

    def shared_words(self, count: int, device: torch.device) -> SharedWords:
        own = torch.zeros(count, dtype=torch.int32, device=device)
        sections = own.view(2, self.size, -1)[0]
        return SharedWords(own, [section.data_ptr() for section in sections])

    def _send(self, rpc) -> None:
        pass


def project(
    choice: BackendChoice, model: Path, quantization: str, link_seconds: float, tokens: int = TOKENS
) -> dict[str, object]:
    checkpoint = open_checkpoint(model, "dummy").with_quantization(quantization)
    positions = SHORT_PROMPT + tokens
    pages = range(pages_for(positions))
    backend = open_rank(
        choice, checkpoint, len(pages), positions, KernelOptions(), Loopback(choice.split.ranks)
    )
    backend.prefill(Row(0, pages), range(SHORT_PROMPT - 1))
    seq = SequenceInput(Row(SHORT_PROMPT - 1, pages), [1], SamplingMetadata(backend.graph.spec.vocab_shard))
    measured = statistics.median(step_seconds(backend, [seq], tokens) for _ in range(5))
    exchanges = 1 + sum(node.writes_residual for node in backend.graph.nodes.values())  # and the vote
    return {
        "model": model.name,
        "ranks": choice.split.ranks,
        "quantization": quantization,
        "hardware": hardware(backend.device),
        "measured_seconds": measured,
        "exchanges": exchanges,
        "assumed_link_seconds": link_seconds,
        "projected_seconds": measured + exchanges * link_seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=sorted(folder.name for folder in SHAPES.iterdir()))
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--quantization", action="append", help="may repeat; by default lossless and none")
    parser.add_argument("--link-microseconds", type=float, default=2.0, help="what each exchange adds")
    options = parser.parse_args()
    gpu = choose_backend("auto")
    if gpu.name != "cuda":
        parser.error(f"it times the kernel, but {gpu.reason}")
    choice = BackendChoice(gpu.name, gpu.device, gpu.reason, Split(options.ranks))
    for model in options.models:
        for quantization in options.quantization or ("lossless", "none"):
            figures = project(choice, SHAPES / model, quantization, options.link_microseconds / 1e6)
            print(json.dumps(figures), flush=True)
            gc.collect()


if __name__ == "__main__":
    main()
