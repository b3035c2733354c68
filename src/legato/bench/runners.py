"""Legato and what a user would run instead, each as a Runner."""

import time

import torch
from transformers import GenerationConfig
from transformers.generation.streamers import BaseStreamer

from legato.bench.graph import StaticDecoder, compiled_layer
from legato.bench.timing import Runner
from legato.checkpoint.checkpoint import Checkpoint
from legato.engine.llm import LLM
from legato.engine.params import SamplingParams
from legato.errors import LegatoError
from legato.oracle.transformers_model import transformers_model


def legato_runner(llm: LLM) -> Runner:
    def run(prompt: list[int], new_tokens: int) -> tuple[float, float]:
        params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
        arrivals = [time.perf_counter() for _ in llm.stream({"prompt_token_ids": prompt}, params)]
        return _first_and_last(arrivals, new_tokens)

    return run


def transformers_runner(checkpoint: Checkpoint, device: torch.device) -> Runner:
    """`generate` in bf16, as it comes."""
    model = transformers_model(checkpoint, device)
    # The default is greedy, with no end token.
    model.generation_config = GenerationConfig()  # type: ignore[no-untyped-call]

    def run(prompt: list[int], new_tokens: int) -> tuple[float, float]:
        ids, clock = torch.tensor([prompt], device=device), _Clock()
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, streamer=clock)
        return _first_and_last(clock.arrivals[1:], new_tokens)  # a streamer gets the prompt first

    return run


def graph_runner(checkpoint: Checkpoint, device: torch.device, positions: int) -> Runner:
    """Compiled layers, replayed as one CUDA graph a token. The host waits only for the last token.

    The prompt is fed token by token, so the time to the first token means nothing.
    """
    decoder = StaticDecoder(checkpoint, device, positions, compiled_layer())
    for _ in range(2):  # compiling and tuning must end before the capture
        decoder.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        decoder.step()

    def run(prompt: list[int], new_tokens: int) -> tuple[float, float]:
        decoder.position.zero_()
        for token in prompt:
            decoder.token.fill_(token)
            graph.replay()
        torch.cuda.synchronize()
        first = time.perf_counter()
        for _ in range(new_tokens - 1):
            graph.replay()
        torch.cuda.synchronize()
        return first, time.perf_counter()

    return run


class _Clock(BaseStreamer):
    def __init__(self) -> None:
        self.arrivals: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.arrivals.append(time.perf_counter())

    def end(self) -> None:
        """The last token has been put already."""


def _first_and_last(arrivals: list[float], new_tokens: int) -> tuple[float, float]:
    if len(arrivals) != new_tokens:
        raise LegatoError(f"a timed run made {len(arrivals)} tokens in place of {new_tokens}")
    return arrivals[0], arrivals[-1]
